// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --mlirpipe-gpu-schedule \
// RUN:   --split-input-file | FileCheck %s

// CHECK-LABEL: func @matmul(
// CHECK: gpu.launch
// CHECK: #gpu.address_space<workgroup>
// CHECK: barrier
func.func @main(%x: tensor<128x64xf32>, %w: tensor<64x128xf32>) -> tensor<128x128xf32> {
  %zero = arith.constant dense<0.0> : tensor<128x128xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<128x64xf32>, tensor<64x128xf32>)
    outs(%zero : tensor<128x128xf32>) -> tensor<128x128xf32>
  return %0 : tensor<128x128xf32>
}

// -----

// CHECK-LABEL: func @softmax(
// CHECK: gpu.launch
// CHECK: {{shuffle|shfl}}
func.func @rows(%x: tensor<8x64xf32>) -> tensor<8x64xf32> {
  %0 = linalg.softmax dimension(1) ins(%x : tensor<8x64xf32>) outs(%x : tensor<8x64xf32>) -> tensor<8x64xf32>
  return %0 : tensor<8x64xf32>
}
