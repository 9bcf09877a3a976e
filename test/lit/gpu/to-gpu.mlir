// RUN: mlirpipe-opt %s --mlirpipe-to-gpu='arch=sm_90' -o %t
// RUN: FileCheck %s < %t
// RUN: mlirpipe-opt %t --emit=ptx | FileCheck %s --check-prefix=PTX
// RUN: not mlirpipe-opt %s --mlirpipe-to-gpu='arch=sm_1' 2>&1 | FileCheck %s --check-prefix=ERROR

// ERROR: unknown GPU architecture 'sm_1'

// CHECK-LABEL: func.func @matmul_0
// CHECK: gpu.launch_func @[[MODULE:.+]]::@matmul_0_launch0
// CHECK-SAME: dynamic_shared_memory_size
// CHECK: gpu.module @[[MODULE]] [#nvvm.target<chip = "sm_90">]
// CHECK: nvgpu.device_async_copy
// CHECK: scf.for
// CHECK: nvvm.cp.async.wait.group
// CHECK-NEXT: gpu.barrier
// CHECK: nvgpu.ldmatrix
// CHECK: nvgpu.mma.sync
// CHECK-LABEL: func.func @main
// CHECK: call @matmul_0

// PTX: .target sm_90
// PTX: .extern .shared
// PTX: cp.async.cg.shared.global
// PTX: mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
func.func @main(%a: tensor<100x200xf16>, %b: tensor<200x72xf16>) -> tensor<100x72xf32> {
  %zero = arith.constant dense<0.0> : tensor<100x72xf32>
  %c = linalg.matmul ins(%a, %b : tensor<100x200xf16>, tensor<200x72xf16>)
                     outs(%zero : tensor<100x72xf32>) -> tensor<100x72xf32>
  return %c : tensor<100x72xf32>
}
