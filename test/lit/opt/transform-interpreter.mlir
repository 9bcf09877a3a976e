// RUN: mlirpipe-opt %s --transform-preload-library='transform-library-paths=%S/../Inputs/schedules.mlir' \
// RUN:   --transform-interpreter | FileCheck %s

// CHECK-LABEL: func @matmul
// CHECK: scf.for
// CHECK: linalg.matmul {{.*}} -> tensor<4x8xf32>
func.func @matmul(%a: tensor<8x8xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = linalg.matmul ins(%a, %a : tensor<8x8xf32>, tensor<8x8xf32>)
    outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}
