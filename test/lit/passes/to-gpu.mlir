// RUN: mlirpipe-opt %s --mlirpipe-to-gpu='arch=sm_90 tf32' -o %t && FileCheck %s < %t
// RUN: mlirpipe-opt %t --emit=ptx | FileCheck %s --check-prefix=PTX
// RUN: mlirpipe-opt %s --mlirpipe-to-gpu=cublas=always | FileCheck %s --check-prefix=CUBLAS
// RUN: not mlirpipe-opt %s --mlirpipe-to-gpu=arch=sm_1 2>&1 | FileCheck %s --check-prefix=ERROR

// CHECK-LABEL: func.func @matmul_0
// CHECK: gpu.launch_func @[[MODULE:.+]]::@matmul_0_launch0
// CHECK-SAME: dynamic_shared_memory_size
// CHECK: gpu.module @[[MODULE]] [#nvvm.target<chip = "sm_90">]
// CHECK: nvgpu.device_async_copy
// CHECK: nvgpu.ldmatrix
// CHECK: nvgpu.mma.sync
// CHECK-LABEL: func.func @main
// CHECK: call @matmul_0
// CHECK-LABEL: gpu.func @convolution_0_launch0
// CHECK: nvgpu.mma.sync

// PTX: .target sm_90
// PTX: .extern .shared
// PTX: .entry matmul_0
// PTX: cp.async.cg.shared.global
// PTX: mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32

// CUBLAS: call @matmul_0_cublas
// CUBLAS-NOT: gpu.launch
// CUBLAS: return

// ERROR: error: pass 'mlirpipe-to-gpu': unknown GPU architecture 'sm_1'
func.func @main(%x: tensor<100x64xf32>, %w: tensor<64x72xf32>) -> tensor<100x72xf32> {
  %zero = arith.constant dense<0.0> : tensor<100x72xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<100x64xf32>, tensor<64x72xf32>)
    outs(%zero : tensor<100x72xf32>) -> tensor<100x72xf32>
  return %0 : tensor<100x72xf32>
}

func.func @convolve(%x: tensor<1x6x6x8xf32>, %w: tensor<3x3x8x16xf32>) -> tensor<1x4x4x16xf32> {
  %zero = arith.constant dense<0.0> : tensor<1x4x4x16xf32>
  %0 = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<1x6x6x8xf32>, tensor<3x3x8x16xf32>)
    outs(%zero : tensor<1x4x4x16xf32>) -> tensor<1x4x4x16xf32>
  return %0 : tensor<1x4x4x16xf32>
}
