// RUN: mlirpipe-opt %s --mlirpipe-gpu-report-checks | FileCheck %s --implicit-check-not=cf.assert

// CHECK: %[[WORD:.*]] = memref.get_global @mlirpipe_status
// CHECK: gpu.launch_func {{.*}} %[[WORD]] : memref<1xi32>)
// CHECK: gpu.func @entry(%{{.*}}: memref<i1>, %[[STATUS:.*]]: memref<1xi32>)
// CHECK: %[[ONE:.*]] = arith.constant 1 : i32
// CHECK: memref.atomic_rmw maxs %[[ONE]], %[[STATUS]]
// CHECK: %[[TWO:.*]] = arith.constant 2 : i32
// CHECK: memref.atomic_rmw maxs %[[TWO]], %[[STATUS]]
module attributes {gpu.container_module} {
  func.func @kernel(%x: memref<i1>) {
    %1 = arith.constant 1 : index
    gpu.launch_func @device::@entry blocks in (%1, %1, %1) threads in (%1, %1, %1)
      args(%x : memref<i1>)
    return
  }
  gpu.module @device {
    gpu.func @entry(%x: memref<i1>) kernel {
      %holds = memref.load %x[] : memref<i1>
      cf.assert %holds, "first"
      cf.assert %holds, "second"
      gpu.return
    }
  }
}
