// RUN: mlirpipe-opt %s %plugin --add-to-double=scopes=second | FileCheck %s

// CHECK: %[[FIRST:.*]] = arith.mulf
// CHECK: arith.addf %[[FIRST]], %[[FIRST]]
func.func @quadruple(%x: f32) -> f32 {
  %two = arith.constant 2.0 : f32
  %0 = arith.mulf %x, %two : f32 loc("first")
  %1 = arith.mulf %0, %two : f32 loc("second")
  return %1 : f32
}
