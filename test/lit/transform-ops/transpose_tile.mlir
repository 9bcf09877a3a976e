// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: scf.forall (%{{.*}}) in (4, 3) {
// CHECK: gpu.thread_id x upper_bound 64
// CHECK: memref<1056xf32, #gpu.address_space<workgroup>>
// CHECK: vector.load {{.*}} vector<2xf32>
// CHECK: gpu.barrier
// CHECK: vector.store {{.*}} vector<2xf32>
func.func @main(%x: tensor<96x128xf32>) -> tensor<128x96xf32> {
  %empty = tensor.empty() : tensor<128x96xf32>
  %0 = linalg.transpose ins(%x : tensor<96x128xf32>) outs(%empty : tensor<128x96xf32>)
    permutation = [1, 0]
  return %0 : tensor<128x96xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.normalize"(%kernel) {form = "whole"} : (!transform.any_op) -> ()
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %kernel
      : (!transform.any_op) -> !transform.any_op
    %tile, %blocks = transform.structured.tile_using_forall %op tile_sizes [32, 32]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.transpose_tile"(%blocks) {threads = 64, width = 2} : (!transform.any_op) -> ()
    transform.yield
  }
}
