// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// 20 elements are two full tiles and a ragged one, which gets code of its own.
// CHECK: scf.forall
// CHECK-DAG: math.exp {{.*}} : vector<8xf32>
// CHECK-DAG: math.exp {{.*}} : vector<4xf32>
func.func @main(%x: tensor<20xf32>) -> tensor<20xf32> {
  %0 = math.exp %x : tensor<20xf32>
  return %0 : tensor<20xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %lanes = transform.tune.knob<"lanes"> = 8 from options = [4, 8] -> !transform.param<i64>
    "mlirpipe.vectorize"(%tile, %lanes) {knobs = ["lanes"]}
      : (!transform.any_op, !transform.param<i64>) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<100000xf32>) -> tensor<100000xf32> {
  %0 = math.exp %x : tensor<100000xf32>
  return %0 : tensor<100000xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{too large for registers: tile it first}}
    "mlirpipe.vectorize"(%op) {lanes = 8} : (!transform.any_op) -> ()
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
    // expected-error@+1 {{it is not a linalg op with one tensor result}}
    "mlirpipe.vectorize"(%kernel) {lanes = 8} : (!transform.any_op) -> ()
    transform.yield
  }
}
