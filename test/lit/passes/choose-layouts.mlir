// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-choose-layouts | FileCheck %s

// The 16 channels between the convolutions go last. The result keeps its layout.
// CHECK-LABEL: func @main
// CHECK: "reduction"]} {{.*}} outs(%{{.*}} : tensor<6x6x16xf32>)
// CHECK-NOT: tensor<{{(1x)?}}16x6x6xf32>
// CHECK: return %{{.*}} : tensor<1x5x4x4xf32>
func.func @main(%x: tensor<1x3x8x8xf32>, %v: tensor<16x3x3x3xf32> {mlirpipe.constant},
    %w: tensor<5x16x3x3xf32> {mlirpipe.constant}) -> tensor<1x5x4x4xf32> {
  %first = arith.constant dense<0.0> : tensor<1x16x6x6xf32>
  %second = arith.constant dense<0.0> : tensor<1x5x4x4xf32>
  %0 = linalg.conv_2d_nchw_fchw ins(%x, %v : tensor<1x3x8x8xf32>, tensor<16x3x3x3xf32>)
    outs(%first : tensor<1x16x6x6xf32>) -> tensor<1x16x6x6xf32>
  %1 = linalg.conv_2d_nchw_fchw ins(%0, %w : tensor<1x16x6x6xf32>, tensor<5x16x3x3xf32>)
    outs(%second : tensor<1x5x4x4xf32>) -> tensor<1x5x4x4xf32>
  return %1 : tensor<1x5x4x4xf32>
}

// The same convolution, but named in mlirpipe.skip, keeps its channels first.
// CHECK-LABEL: func @skipped
// CHECK: "reduction"]} {{.*}} outs(%{{.*}} : tensor<16x6x6xf32>)
func.func @skipped(%x: tensor<1x3x8x8xf32>, %v: tensor<16x3x3x3xf32> {mlirpipe.constant})
    -> tensor<1x16x6x6xf32>
    attributes {mlirpipe.skip = ["layout of convolution 16x6x6xf32, K=27"]} {
  %zeros = arith.constant dense<0.0> : tensor<1x16x6x6xf32>
  %0 = linalg.conv_2d_nchw_fchw ins(%x, %v : tensor<1x3x8x8xf32>, tensor<16x3x3x3xf32>)
    outs(%zeros : tensor<1x16x6x6xf32>) -> tensor<1x16x6x6xf32>
  return %0 : tensor<1x16x6x6xf32>
}
