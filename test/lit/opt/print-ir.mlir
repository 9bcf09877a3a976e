// RUN: mlirpipe-opt %s %plugin --tag-and-clean --tag-functions --mlir-print-ir-after-all \
// RUN:   --mlir-print-ir-before=tag-functions --mlir-timing -o %t 2>&1 | FileCheck %s

// The stages inside a composite pass are printed and timed too.
// CHECK-NOT: IR Dump Before
// CHECK: IR Dump After Tag: tag //
// CHECK-COUNT-2: arith.addi
// CHECK: IR Dump After CSEPass: cse //
// CHECK: arith.addi
// CHECK-NOT: arith.addi
// CHECK: IR Dump After TagAndClean: tag-and-clean //
// CHECK: IR Dump Before tag_functions: tag-functions //
// CHECK-NEXT: func.func @f(%{{.*}}: i32) -> (i32, i32) {
// CHECK: IR Dump After tag_functions: tag-functions //
// CHECK-NEXT: func.func @f({{.*}} attributes {test.function}

// CHECK: Execution time report
// CHECK: %)  Parser
// CHECK-NEXT: %)  tag-and-clean
// CHECK-NEXT: %)    tag
// CHECK-NEXT: %)    cse
// CHECK-NEXT: %)  tag-functions
// CHECK-NEXT: %)  Output
// CHECK-NEXT: (100.0%)  Total
func.func @f(%x: i32) -> (i32, i32) {
  %0 = arith.addi %x, %x : i32
  %1 = arith.addi %x, %x : i32
  return %0, %1 : i32, i32
}
