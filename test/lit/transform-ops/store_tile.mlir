// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// A tile of 256 is two rounds of 64 threads.
// CHECK: %[[RESULT:.*]] = memref.alloc() : memref<1024xf32>
// CHECK: scf.forall (%{{.*}}) in (4) {
// CHECK: gpu.thread_id x upper_bound 64
// CHECK: scf.for
// CHECK: vector.load {{.*}} vector<2xf32>
// CHECK-NOT: linalg.
// CHECK: bufferization.to_tensor %[[RESULT]]
func.func @main(%x: tensor<8x128xf32>) -> tensor<8x128xf32> {
  %0 = math.exp %x : tensor<8x128xf32>
  return %0 : tensor<8x128xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.normalize"(%kernel) {form = "flat"} : (!transform.any_op) -> ()
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %kernel
      : (!transform.any_op) -> !transform.any_op
    %tile, %blocks = transform.structured.tile_using_forall %op tile_sizes [256]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.store_tile"(%blocks) {threads = 64, width = 2} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<96x128xf32>, %w: tensor<128x64xf32>) -> tensor<96x64xf32> {
  %zero = arith.constant dense<0.0> : tensor<96x64xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<96x128xf32>, tensor<128x64xf32>)
    outs(%zero : tensor<96x64xf32>) -> tensor<96x64xf32>
  return %0 : tensor<96x64xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.normalize"(%kernel) {form = "matmul"} : (!transform.any_op) -> ()
    %op = transform.structured.match attributes {mlirpipe.stage = "product"} in %kernel
      : (!transform.any_op) -> !transform.any_op
    %tile, %blocks = transform.structured.tile_using_forall %op tile_sizes [32, 16]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %step, %k = transform.structured.tile_using_for %tile tile_sizes [0, 0, 8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.stage_operands"(%step) {threads = 64} : (!transform.any_op) -> ()
    %loop = "mlirpipe.multiply_tiles"(%step) : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{an earlier step gave the block 64 threads, not 128}}
    "mlirpipe.store_tile"(%blocks) {threads = 128} : (!transform.any_op) -> ()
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
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %blocks = transform.structured.tile_using_forall %op tile_sizes [50]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    // expected-error@+1 {{needs a block of 32, 64, ... or 1024 threads}}
    "mlirpipe.store_tile"(%blocks) {threads = 4096} : (!transform.any_op) -> ()
    transform.yield
  }
}
