// A function that a schedule of upstream's transforms has vectorised only needs lowering.
// RUN: mlirpipe-opt %s --transform-interpreter --emit=llvm | FileCheck %s

// CHECK: define {{.*}}@main
// CHECK: fadd <8 x float>
func.func @main(%x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %0 = linalg.map {arith.addf} ins(%x, %y : tensor<8xf32>, tensor<8xf32>) outs(%y : tensor<8xf32>)
  return %0 : tensor<8xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match ops{["linalg.map"]} in %root
      : (!transform.any_op) -> !transform.any_op
    transform.structured.vectorize %op : !transform.any_op
    transform.yield
  }
}
