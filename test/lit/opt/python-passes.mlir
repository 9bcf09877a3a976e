// RUN: mlirpipe-opt %s %plugin -tag='key=first sizes=1,2' --tag-functions -double-by-adding \
// RUN:   | FileCheck %s --check-prefix=FLAGS
// RUN: mlirpipe-opt %s %plugin \
// RUN:   --pass-pipeline='builtin.module(builtin.module(func.func(tag{key=deep},canonicalize)))' \
// RUN:   | FileCheck %s --check-prefix=NESTED

// FLAGS: module attributes {test.first = array<i64: 1, 2>}
// FLAGS-LABEL: func @outer(
// FLAGS-SAME: %[[X:.*]]: f32) -> f32 attributes {test.function}
// FLAGS-NEXT: %[[SUM:.*]] = arith.addf %[[X]], %[[X]]
// FLAGS-NEXT: return %[[SUM]]
// NESTED-LABEL: func @outer
// NESTED-NOT: test.deep
// NESTED: arith.mulf
func.func @outer(%x: f32) -> f32 {
  %two = arith.constant 2.0 : f32
  %0 = arith.mulf %x, %two : f32
  return %0 : f32
}

// FLAGS: func @inner() {
// NESTED: func @inner() attributes {test.deep = array<i64>}
// NESTED-NEXT: return
module {
  func.func @inner() {
    %unused = arith.constant 1 : i32
    return
  }
}
