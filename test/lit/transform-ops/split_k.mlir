// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// Four chunks of 8 steps, and 3 steps left over.
// CHECK: mlirpipe.stage = "result.chunks0"
// CHECK: -> tensor<4x4x16xf32>
// CHECK: tensor.extract_slice %{{.*}}[0, 32] [4, 3]
func.func @f(%x: tensor<4x35xf32>, %w: tensor<35x16xf32>) -> tensor<4x16xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x16xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<4x35xf32>, tensor<35x16xf32>)
    outs(%zero : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %0 : tensor<4x16xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.split_k"(%kernel) {size = 8} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @f(%x: tensor<4x35xf32>, %w: tensor<35x16xf32>) -> tensor<4x16xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x16xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<4x35xf32>, tensor<35x16xf32>)
    outs(%zero : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %0 : tensor<4x16xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{the kernel has no stage 'other'}}
    "mlirpipe.split_k"(%kernel) {size = 8, stage = "other"} : (!transform.any_op) -> ()
    transform.yield
  }
}
