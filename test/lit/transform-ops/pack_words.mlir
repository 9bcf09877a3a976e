// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   | FileCheck %s

// Weights that are known to be int4 go eight to a word, and with `dots`, the 28 inputs of a row
// are copied to make four whole words' worth.
// CHECK-LABEL: func @matmul
// CHECK-DAG: outs(%{{.*}} : tensor<1x4x32xi32>) {{.*}}mlirpipe.stage = "result.packed0"
// CHECK-DAG: outs(%{{.*}} : tensor<5x32xi8>) {{.*}}mlirpipe.stage = "result.packed1"
func.func @main(%x: tensor<5x28xi8>,
    %w: tensor<28x20xi8> {mlirpipe.constant, mlirpipe.bounds = array<i64: -8, 7>}) -> tensor<5x20xi32> {
  %zero = arith.constant dense<0> : tensor<5x20xi32>
  %0 = linalg.matmul ins(%x, %w : tensor<5x28xi8>, tensor<28x20xi8>)
    outs(%zero : tensor<5x20xi32>) -> tensor<5x20xi32>
  return %0 : tensor<5x20xi32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel, sym_name = "matmul"} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack_words"(%kernel) {dots = true} : (!transform.any_op) -> ()
    transform.yield
  }
}
