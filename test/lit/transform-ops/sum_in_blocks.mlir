// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// 16 steps are eight blocks of two, and those are four blocks of two.
// CHECK-COUNT-3: :8 = scf.for
// CHECK: llvm.intr.fma
// CHECK-COUNT-16: arith.addf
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
    "mlirpipe.sum_in_blocks"(%loop) {steps = 2, fan_in = 2} : (!transform.any_op) -> ()
    transform.yield
  }
}
