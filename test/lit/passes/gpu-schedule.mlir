// DEFINE: %{opt} = mlirpipe-opt %s --split-input-file --mlirpipe-fuse --mlirpipe-outline-kernels
// RUN: %{opt} --mlirpipe-gpu-schedule='arch=sm_86 tf32-matmul' \
// RUN:   | FileCheck %s --check-prefixes=CHECK,SM86 --implicit-check-not=cublas
// RUN: %{opt} --mlirpipe-gpu-schedule='tf32-conv cublas=always' \
// RUN:   | FileCheck %s --check-prefixes=CHECK,OTHER

// SM86: mlirpipe.target = "sm_86"
// CHECK: func @matmul({{.*}}mlirpipe.scheduled
// SM86: nvgpu.mma.sync{{.*}}tf32Enabled
// OTHER: call @matmul_cublas
func.func @main(%x: tensor<32x16xf32>, %w: tensor<16x32xf32>) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %0 : tensor<32x32xf32>
}

// -----

// CHECK-LABEL: func @convolution(
// SM86-NOT: nvgpu.mma.sync
// SM86: llvm.intr.fma
// OTHER: nvgpu.mma.sync{{.*}}tf32Enabled
func.func @main(%x: tensor<1x6x6x8xf32>, %w: tensor<3x3x8x16xf32>) -> tensor<1x4x4x16xf32> {
  %zero = arith.constant dense<0.0> : tensor<1x4x4x16xf32>
  %0 = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<1x6x6x8xf32>, tensor<3x3x8x16xf32>)
    outs(%zero : tensor<1x4x4x16xf32>) -> tensor<1x4x4x16xf32>
  return %0 : tensor<1x4x4x16xf32>
}

// -----

// The option overrides the module's target. 32,512 columns keep sm_86 busy with a thread for each,
// while the larger sm_90 has to share each among eight.
// SM86: mlirpipe.target = "sm_86"
// OTHER: mlirpipe.target = "sm_90"
// CHECK: func @reduction(
// SM86: scf.forall (%{{.*}}) in (127)
// OTHER: scf.forall (%{{.*}}) in (1016)
// CHECK: mapping = [#gpu.block<x>]
module attributes {mlirpipe.target = "sm_90"} {
  func.func @main(%x: tensor<64x32512xf32>) -> tensor<32512xf32> {
    %zero = arith.constant dense<0.0> : tensor<32512xf32>
    %0 = linalg.reduce { arith.addf } ins(%x : tensor<64x32512xf32>) outs(%zero : tensor<32512xf32>)
      dimensions = [0]
    return %0 : tensor<32512xf32>
  }
}
