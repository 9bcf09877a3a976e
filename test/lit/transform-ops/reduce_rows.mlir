// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: scf.forall (%{{.*}}) in (5) {
// CHECK: gpu.thread_id x upper_bound 64
// CHECK: vector.load {{.*}} vector<2xf32>
// CHECK-COUNT-3: gpu.shuffle xor
// CHECK-NOT: gpu.shuffle
func.func @main(%x: tensor<37x64xf32>) -> tensor<37xf32> {
  %zero = arith.constant dense<0.0> : tensor<37xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<37x64xf32>) outs(%zero : tensor<37xf32>)
    dimensions = [1]
  return %sums : tensor<37xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.normalize"(%kernel) {form = "rows"} : (!transform.any_op) -> ()
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %kernel
      : (!transform.any_op) -> !transform.any_op
    %tile, %blocks = transform.structured.tile_using_forall %op tile_sizes [8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.reduce_rows"(%blocks) {threads = 64, lanes = 8, width = 2}
      : (!transform.any_op) -> ()
    transform.yield
  }
}
