// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func @convolution
// Two by two tiles, each of 6x6 points with 32 channels together.
// CHECK-DAG: tensor<2x2x1x6x6x32xf32>) {{.*}}mlirpipe.stage = "winograd.input"
// CHECK-DAG: mlirpipe.stage = "winograd.product"
// CHECK: mlirpipe.stage = "result"
func.func @main(%x: tensor<1x10x10x32xf32>, %w: tensor<3x3x32x32xf32> {mlirpipe.constant}) -> tensor<1x8x8x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<1x8x8x32xf32>
  %0 = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<1x10x10x32xf32>, tensor<3x3x32x32xf32>)
    outs(%zero : tensor<1x8x8x32xf32>) -> tensor<1x8x8x32xf32>
  return %0 : tensor<1x8x8x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.winograd"(%kernel) {size = 4, width = 32} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<32x16xf32>, %w: tensor<16x32xf32>) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %0 : tensor<32x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{this kernel has no Winograd form of size 2}}
    "mlirpipe.winograd"(%kernel) {size = 2} : (!transform.any_op) -> ()
    transform.yield
  }
}
