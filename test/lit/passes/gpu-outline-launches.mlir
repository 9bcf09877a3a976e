// RUN: mlirpipe-opt %s --mlirpipe-gpu-outline-launches | FileCheck %s -DARCH=sm_89
// RUN: mlirpipe-opt %s --mlirpipe-gpu-outline-launches=arch=sm_90 | FileCheck %s -DARCH=sm_90

// CHECK: mlirpipe.target = "[[ARCH]]"
// CHECK: gpu.launch_func @[[MODULE:.*]]::@kernel_launch0
// CHECK: gpu.launch_func @[[MODULE]]::@kernel_launch1
// CHECK: gpu.module @[[MODULE]] [#nvvm.target<chip = "[[ARCH]]">]
// CHECK-NOT: gpu.module
module attributes {mlirpipe.target = "sm_89"} {
  func.func @kernel(%x: memref<index>) attributes {mlirpipe.kernel} {
    %1 = arith.constant 1 : index
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %1, %gy = %1, %gz = %1)
        threads(%tx, %ty, %tz) in (%sx = %1, %sy = %1, %sz = %1) {
      memref.store %tx, %x[] : memref<index>
      gpu.terminator
    }
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %1, %gy = %1, %gz = %1)
        threads(%tx, %ty, %tz) in (%sx = %1, %sy = %1, %sz = %1) {
      memref.store %tx, %x[] : memref<index>
      gpu.terminator
    }
    return
  }
}
