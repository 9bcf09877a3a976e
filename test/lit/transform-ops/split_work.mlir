// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --mlirpipe-cpu-lower --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: llvm.func @elementwise
// CHECK-SAME: mlirpipe.phases = array<i64: 7>
func.func @main(%x: tensor<800xf32>) -> tensor<800xf32> {
  %0 = arith.negf %x : tensor<800xf32>
  return %0 : tensor<800xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    %op = transform.structured.match ops {["linalg.generic"]} in %kernel
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.split_work"(%kernel) {chunks = 7} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    // expected-error@+1 {{mlirpipe.split_work needs a function, and at least one chunk}}
    "mlirpipe.split_work"(%root) {chunks = 0} : (!transform.any_op) -> ()
    transform.yield
  }
}
