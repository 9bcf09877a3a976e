// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --mlirpipe-merge-kernels \
// RUN:   --transform-interpreter --split-input-file --verify-diagnostics | FileCheck %s

// The three layers share a kernel, until the second is selected.
// CHECK: func.func @[[SECOND:reduction_0_0]]({{.*}}selected
// CHECK: func.func @[[OTHERS:reduction_0]](
// CHECK-NOT: selected
// CHECK: call @[[OTHERS]](
// CHECK: call @[[SECOND]](
// CHECK: call @[[OTHERS]](
!rows = tensor<8x16xf32>
!sums = tensor<8xf32>
func.func @main(%a: !rows, %b: !rows, %c: !rows) -> (!sums, !sums, !sums) {
  %zeros = arith.constant dense<0.0> : !sums
  %0 = linalg.reduce {arith.addf} ins(%a : !rows) outs(%zeros : !sums) dimensions = [1] loc("layers.0.sum")
  %1 = linalg.reduce {arith.addf} ins(%b : !rows) outs(%zeros : !sums) dimensions = [1] loc("layers.1.sum")
  %2 = linalg.reduce {arith.addf} ins(%c : !rows) outs(%zeros : !sums) dimensions = [1] loc("layers.2.sum")
  return %0, %1, %2 : !sums, !sums, !sums
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernels = "mlirpipe.only_in"(%root) {patterns = ["layers.1"]} : (!transform.any_op) -> !transform.any_op
    transform.annotate %kernels "selected" : !transform.any_op
    transform.yield
  }
}

// -----

// Any other op is kept if its own location is selected.
func.func @main(%a: tensor<8xf32>, %b: tensor<9xf32>) -> (tensor<8xf32>, tensor<9xf32>) {
  %0 = math.exp %a : tensor<8xf32> loc("first")
  %1 = math.exp %b : tensor<9xf32> loc("second")
  return %0, %1 : tensor<8xf32>, tensor<9xf32>
}

// CHECK-LABEL: func.func @elementwise_0
// CHECK-NOT: selected
// CHECK-LABEL: func.func @elementwise_1
// CHECK: linalg.generic {{.*}}selected
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %all = transform.structured.match ops{["linalg.generic"]} in %root : (!transform.any_op) -> !transform.any_op
    %some = "mlirpipe.only_in"(%all) {patterns = ["sec*"]} : (!transform.any_op) -> !transform.any_op
    transform.annotate %some "selected" : !transform.any_op
    transform.yield
  }
}
