// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: func private @matmul_cublas(
// CHECK-SAME: mlirpipe.shape = array<i64: 1, 32, 16>, mlirpipe.strides = array<i64: 0, 16, 1>
// CHECK-SAME: flops = 32768
// CHECK-LABEL: func @matmul(
// CHECK: call @{{.*}}cublas
// CHECK: gpu.launch
// CHECK: math.tanh
func.func @main(%x: tensor<32x16xf32>, %w: tensor<16x32xf32>) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  %1 = math.tanh %0 : tensor<32x32xf32>
  return %1 : tensor<32x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.call_cublas"(%kernel) : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {
  %0 = math.exp %x : tensor<100xf32>
  return %0 : tensor<100xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{cuBLAS needs a matmul of two strided matrices}}
    "mlirpipe.call_cublas"(%kernel) : (!transform.any_op) -> ()
    transform.yield
  }
}
