// RUN: mlirpipe-opt %s --mlirpipe-apply-schedule='file="%S/../Inputs/schedules.mlir"' \
// RUN:   --mlirpipe-apply-schedule='file="%S/../Inputs/schedules.mlir" entry-point=generalize' \
// RUN:   | FileCheck %s
// RUN: mlirpipe-opt %s --mlirpipe-apply-schedule='text="module attributes {transform.with_named_sequence} { transform.named_sequence @__transform_main(%%r: !transform.any_op {transform.readonly}) { transform.yield } }"' \
// RUN:   2>&1 | FileCheck %s --check-prefix=IDLE

// IDLE: warning: the schedule {{.*}} changed no kernel; their linalg ops are: linalg.matmul

// CHECK-LABEL: func @matmul
// CHECK: scf.for
// CHECK: linalg.generic {{.*}} outs(%{{.*}} : tensor<4x8xf32>)
// CHECK-NOT: transform.
func.func @matmul(%a: tensor<8x8xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = linalg.matmul ins(%a, %a : tensor<8x8xf32>, tensor<8x8xf32>)
    outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}
