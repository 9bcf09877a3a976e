// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// 3 x 4 tiles. Shared memory holds three 32x16 tiles of the left and three 16x16 of the right.
// CHECK: %[[BLOCKS:[a-z0-9_]+]] = arith.constant 12 : index
// CHECK: %[[THREADS:[a-z0-9_]+]] = arith.constant 64 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]], {{.*}} threads({{.*}} = %[[THREADS]],
// CHECK: memref.view {{.*}} to memref<1536xf32, #gpu.address_space<workgroup>>
// CHECK: memref.view {{.*}} to memref<768xf32, #gpu.address_space<workgroup>>
// CHECK: scf.for
// CHECK: nvvm.cp.async.wait.group 1
// CHECK-NEXT: gpu.barrier
// CHECK: llvm.intr.fma
// CHECK-NOT: gpu.launch
// CHECK: return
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
    "mlirpipe.map_matrix"(%kernel) {rows = 32, columns = 16, depth = 16, threads = 64, stages = 3}
      : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// Two blocks share the K of each of 3 x 1 tiles, and a second launch adds up their parts.
// CHECK: memref.alloc() : memref<2x96x64xf32>
// CHECK: %[[BLOCKS:[a-z0-9_]+]] = arith.constant 6 : index
// CHECK: %[[THREADS:[a-z0-9_]+]] = arith.constant 128 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]], {{.*}} threads({{.*}} = %[[THREADS]],
// CHECK: memref.view {{.*}} to memref<2048xf32, #gpu.address_space<workgroup>>
// CHECK: nvgpu.mma.sync{{.*}}tf32Enabled
// CHECK: gpu.launch
// CHECK: arith.addf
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
    "mlirpipe.map_matrix"(%kernel)
      {rows = 32, columns = 64, depth = 32, threads = 128, splits = 2, tf32 = true}
      : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {
  %0 = math.exp %x : tensor<100xf32>
  return %0 : tensor<100xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{needs a kernel that is a contraction}}
    "mlirpipe.map_matrix"(%kernel) {rows = 32, columns = 32, depth = 8, threads = 64}
      : (!transform.any_op) -> ()
    transform.yield
  }
}
