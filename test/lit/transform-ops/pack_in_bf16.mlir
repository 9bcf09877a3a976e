// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   | FileCheck %s

// Two steps of K share a word.
// CHECK-LABEL: func @matmul
// CHECK: outs(%{{.*}} : tensor<14x20xi32>) {{.*}}mlirpipe.stage = "result.operand0"
// CHECK-COUNT-2: arith.truncf %{{.*}} : f32 to bf16
func.func @main(%x: tensor<5x28xf32>, %w: tensor<28x20xf32> {mlirpipe.constant}) -> tensor<5x20xf32> {
  %zero = arith.constant dense<0.0> : tensor<5x20xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<5x28xf32>, tensor<28x20xf32>)
    outs(%zero : tensor<5x20xf32>) -> tensor<5x20xf32>
  return %0 : tensor<5x20xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel, sym_name = "matmul"} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack_in_bf16"(%kernel) : (!transform.any_op) -> ()
    transform.yield
  }
}
