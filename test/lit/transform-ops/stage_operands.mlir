// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// The right tile is laid out against its order in memory, so it is copied by single elements.
// CHECK: scf.forall
// CHECK: memref.alloc() {{.*}} : memref<256xf32, #gpu.address_space<workgroup>>
// CHECK: memref.alloc() {{.*}} : memref<128xf32, #gpu.address_space<workgroup>>
// CHECK: scf.for
// CHECK: scf.execute_region
// CHECK: gpu.thread_id x upper_bound 64
// CHECK: nvgpu.device_async_copy {{.*}}, 4 {bypassL1}
// CHECK: nvgpu.device_async_copy {{.*}}, 1 :
// CHECK: nvvm.cp.async.wait.group 0
// CHECK-NEXT: gpu.barrier
// CHECK: mlirpipe.staged = array<i64: 32, 8, 1, 4>
// CHECK: mlirpipe.staged = array<i64: 16, 8, 1, 2>
// CHECK: linalg.matmul
// CHECK-NEXT: gpu.barrier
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
    "mlirpipe.stage_operands"(%step) {threads = 64, k_major = [true, true], spacing = [4, 2]}
      : (!transform.any_op) -> ()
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
    %tile, %blocks = transform.structured.tile_using_forall %op tile_sizes [48, 16]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %step, %k = transform.structured.tile_using_for %tile tile_sizes [0, 0, 8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    // expected-error@+1 {{a tile's side must be a power of two}}
    "mlirpipe.stage_operands"(%step) {threads = 64} : (!transform.any_op) -> ()
    transform.yield
  }
}
