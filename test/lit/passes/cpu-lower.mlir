// RUN: mlirpipe-opt %s --mlirpipe-cpu-lower --split-input-file --verify-diagnostics | FileCheck %s

// The operand, the result, the status word and scratch memory; a phase, and the start and the
// end of its iterations.
// CHECK-LABEL: llvm.func @unscheduled(
// CHECK-COUNT-4: !llvm.ptr {llvm.noalias},
// CHECK-SAME: i64, %{{.*}}: i64, %{{.*}}: i64) -> i64
// CHECK: llvm.cond_br
// CHECK: llvm.fadd
func.func @unscheduled(%x: tensor<4xf32>) -> tensor<4xf32> attributes {mlirpipe.kernel} {
  %empty = tensor.empty() : tensor<4xf32>
  %0 = linalg.map {arith.addf} ins(%x, %x : tensor<4xf32>, tensor<4xf32>) outs(%empty : tensor<4xf32>)
  return %0 : tensor<4xf32>
}

// -----

func.func @left_over(%x: f32) {
  // expected-error@+1 {{'gpu.printf' could not be lowered for the CPU}}
  gpu.printf "%f", %x : f32
  return
}
