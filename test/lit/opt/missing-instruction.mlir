// LLVM would end the process at an instruction that the target lacks.
// RUN: not mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --emit=asm 2>&1 | FileCheck %s

// CHECK: llvm.x86.tdpbusd needs a target with amx-tile, amx-int8
func.func @main(%x: tensor<16x64xi8>, %w: tensor<64x16xi8> {mlirpipe.constant}) -> tensor<16x16xi32> {
  %zero = arith.constant dense<0> : tensor<16x16xi32>
  %0 = linalg.matmul ins(%x, %w : tensor<16x64xi8>, tensor<64x16xi8>)
    outs(%zero : tensor<16x16xi32>) -> tensor<16x16xi32>
  return %0 : tensor<16x16xi32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel, sym_name = "matmul"} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack_words"(%kernel) {dots = true} : (!transform.any_op) -> ()
    "mlirpipe.hoist_constants"(%kernel) : (!transform.any_op) -> ()
    %tile = transform.structured.match attributes {mlirpipe.stage = "result"} in %kernel
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.multiply_words"(%tile) {instruction = "amx-int8", lanes = 16} : (!transform.any_op) -> ()
    transform.yield
  }
}
