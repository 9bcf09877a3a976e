// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --mlirpipe-gpu-map-tensors | FileCheck %s

// CHECK: func @elementwise({{.*}}mlirpipe.scheduled
// CHECK: %[[BLOCKS:[a-z0-9_]+]] = arith.constant 1 : index
// CHECK: %[[THREADS:[a-z0-9_]+]] = arith.constant 128 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]], {{.*}} threads({{.*}} = %[[THREADS]],
// CHECK: math.exp {{.*}} : f32
// CHECK-NOT: linalg.
func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {
  %0 = math.exp %x : tensor<100xf32>
  return %0 : tensor<100xf32>
}
