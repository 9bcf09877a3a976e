// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --mlirpipe-gpu-lower=arch=sm_90 \
// RUN:   --mlir-print-ir-after=one-shot-bufferize 2>&1 | FileCheck %s

// CHECK: IR Dump After {{.*}}one-shot-bufferize
// CHECK: func @elementwise(%{{.*}}: memref<100xf32>
// CHECK: gpu.launch blocks

// CHECK: gpu.launch_func @[[MODULE:.*]]::@[[ENTRY:[a-z_0-9]+]]
// CHECK: gpu.module @[[MODULE]] [#nvvm.target<chip = "sm_90">]
// CHECK-NEXT: gpu.func @[[ENTRY]]
// CHECK: math.exp
func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {
  %0 = math.exp %x : tensor<100xf32>
  return %0 : tensor<100xf32>
}
