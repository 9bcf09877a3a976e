// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   | FileCheck %s

// The input is widened before it is padded, and the padded copy is stored narrow all the same.
// CHECK-LABEL: func @convolution
// CHECK: outs(%{{.*}} : tensor<10x4xbf16>) {{.*}}mlirpipe.stage = "stage0"
func.func @main(%x: tensor<1x8x4xbf16>, %w: tensor<3x4x16xbf16> {mlirpipe.constant}) -> tensor<1x8x16xf32> {
  %wide = arith.extf %x : tensor<1x8x4xbf16> to tensor<1x8x4xf32>
  %filter = arith.extf %w : tensor<3x4x16xbf16> to tensor<3x4x16xf32>
  %filler = arith.constant 0.0 : f32
  %padded = tensor.pad %wide low[0, 1, 0] high[0, 1, 0] {
  ^bb0(%n: index, %i: index, %c: index):
    tensor.yield %filler : f32
  } : tensor<1x8x4xf32> to tensor<1x10x4xf32>
  %zero = arith.constant dense<0.0> : tensor<1x8x16xf32>
  %0 = linalg.conv_1d_nwc_wcf ins(%padded, %filter : tensor<1x10x4xf32>, tensor<3x4x16xf32>)
    outs(%zero : tensor<1x8x16xf32>) -> tensor<1x8x16xf32>
  return %0 : tensor<1x8x16xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel, sym_name = "convolution"} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pad_in_bf16"(%kernel) : (!transform.any_op) -> ()
    transform.yield
  }
}
