// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-fold-batch-norm | FileCheck %s

// CHECK-LABEL: func @constant_scale
// CHECK: %[[SCALED:.*]] = linalg.generic {{.*}} ins(%arg1, %arg2 :
// CHECK: linalg.matmul {{.*}} ins(%arg0, %[[SCALED]] :
// CHECK-NOT: arith.mulf
func.func @constant_scale(%x: tensor<8x16xf32>, %w: tensor<16x32xf32> {mlirpipe.constant},
    %scale: tensor<32xf32> {mlirpipe.constant}) -> tensor<8x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<8x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<8x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<8x32xf32>) -> tensor<8x32xf32>
  %1 = linalg.broadcast ins(%scale : tensor<32xf32>) outs(%zero : tensor<8x32xf32>) dimensions = [0]
  %2 = arith.mulf %0, %1 : tensor<8x32xf32>
  return %2 : tensor<8x32xf32>
}

// CHECK-LABEL: func @exact_scale
// CHECK: linalg.matmul {{.*}}ins(%arg0, %arg1 :
func.func @exact_scale(%x: tensor<8x8xf32>, %w: tensor<8x8xf32> {mlirpipe.constant}, %k: tensor<8xf32> {mlirpipe.constant, mlirpipe.exact}) -> tensor<8x8xf32> {
  %zero = arith.constant dense<0.0> : tensor<8x8xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<8x8xf32>, tensor<8x8xf32>) outs(%zero : tensor<8x8xf32>) -> tensor<8x8xf32>
  %1 = linalg.broadcast ins(%k : tensor<8xf32>) outs(%zero : tensor<8x8xf32>) dimensions = [0]
  %2 = arith.mulf %0, %1 : tensor<8x8xf32>
  return %2 : tensor<8x8xf32>
}

// CHECK-LABEL: func @varying_scale
// CHECK: %[[PRODUCT:.*]] = linalg.matmul {{.*}}ins(%arg0, %arg1 :
// CHECK: linalg.generic {{.*}} ins(%[[PRODUCT]], %arg2 :
func.func @varying_scale(%x: tensor<8x16xf32>, %w: tensor<16x32xf32> {mlirpipe.constant},
    %scale: tensor<32xf32>) -> tensor<8x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<8x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<8x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<8x32xf32>) -> tensor<8x32xf32>
  %1 = linalg.broadcast ins(%scale : tensor<32xf32>) outs(%zero : tensor<8x32xf32>) dimensions = [0]
  %2 = arith.mulf %0, %1 : tensor<8x32xf32>
  return %2 : tensor<8x32xf32>
}
