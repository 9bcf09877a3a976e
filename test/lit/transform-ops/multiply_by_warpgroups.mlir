// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// Each operand has three slots.
// CHECK-COUNT-2: mlirpipe.tensor_map = {box = "[64, 64]"
// CHECK: gpu.launch
// CHECK-COUNT-2: memref.view {{.*}} to memref<24576xi8, #gpu.address_space<workgroup>>
// CHECK: wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
// CHECK: cp.async.bulk.tensor.2d
// CHECK: mlirpipe.persistent
// CHECK-NOT: linalg.
func.func @main(%x: tensor<96x128xf16>, %w: tensor<128x64xf16>) -> tensor<96x64xf32> {
  %zero = arith.constant dense<0.0> : tensor<96x64xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<96x128xf16>, tensor<128x64xf16>)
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
    %tile, %blocks = transform.structured.tile_using_forall %op tile_sizes [64, 64]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %step, %k = transform.structured.tile_using_for %tile tile_sizes [0, 0, 64]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.multiply_by_warpgroups"(%step) {stages = 3} : (!transform.any_op) -> ()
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
    // expected-error@+1 {{TMA needs aligned, strided views of f16 or bf16}}
    "mlirpipe.multiply_by_warpgroups"(%step) {stages = 3} : (!transform.any_op) -> ()
    transform.yield
  }
}
