// RUN: mlirpipe-opt %s --mlirpipe-apply-schedule='file="%S/../Inputs/schedules.mlir"' \
// RUN:   --mlirpipe-apply-schedule='file="%S/../Inputs/schedules.mlir" entry-point=generalize' \
// RUN:   | FileCheck %s

// CHECK-LABEL: func @matmul
// CHECK: scf.for
// CHECK: linalg.generic {{.*}} outs(%{{.*}} : tensor<4x8xf32>)
// CHECK-NOT: transform.
func.func @matmul(%a: tensor<8x8xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = linalg.matmul ins(%a, %a : tensor<8x8xf32>, tensor<8x8xf32>)
    outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}
