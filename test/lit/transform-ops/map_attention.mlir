// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// One launch does both matmuls, with the softmax between them.
// Shared memory holds 32 queries, and three tiles each of 16 keys and of 16 values.
// CHECK: %[[BLOCKS:[a-z0-9_]+]] = arith.constant 2 : index
// CHECK: %[[THREADS:[a-z0-9_]+]] = arith.constant 64 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]], {{.*}} threads({{.*}} = %[[THREADS]],
// CHECK: memref.view {{.*}} to memref<1024xf32, #gpu.address_space<workgroup>>
// CHECK-COUNT-2: memref.view {{.*}} to memref<1536xf32, #gpu.address_space<workgroup>>
// CHECK: nvvm.cp.async.wait.group 1
// CHECK: math.exp2
// CHECK-NOT: gpu.launch
// CHECK: return
func.func @main(%q: tensor<64x32xf32>, %k: tensor<32x64xf32>, %v: tensor<64x32xf32>) -> tensor<64x32xf32> {
  %square = arith.constant dense<0.0> : tensor<64x64xf32>
  %zero = arith.constant dense<0.0> : tensor<64x32xf32>
  %0 = linalg.matmul ins(%q, %k : tensor<64x32xf32>, tensor<32x64xf32>)
    outs(%square : tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = linalg.softmax dimension(1) ins(%0 : tensor<64x64xf32>)
    outs(%square : tensor<64x64xf32>) -> tensor<64x64xf32>
  %2 = linalg.matmul ins(%1, %v : tensor<64x64xf32>, tensor<64x32xf32>)
    outs(%zero : tensor<64x32xf32>) -> tensor<64x32xf32>
  return %2 : tensor<64x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.map_attention"(%kernel) {rows = 32, keys = 16, threads = 64, stages = 3}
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
    // expected-error@+1 {{needs a kernel that is attention}}
    "mlirpipe.map_attention"(%kernel) {rows = 32, keys = 32, threads = 64} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// Two blocks share the keys, and a second launch combines their parts.
// CHECK-COUNT-3: memref.alloc() : memref<2x64x32xf32>
// CHECK-COUNT-2: gpu.launch
func.func @main(%q: tensor<64x32xf32>, %k: tensor<32x64xf32>, %v: tensor<64x32xf32>) -> tensor<64x32xf32> {
  %square = arith.constant dense<0.0> : tensor<64x64xf32>
  %zero = arith.constant dense<0.0> : tensor<64x32xf32>
  %0 = linalg.matmul ins(%q, %k : tensor<64x32xf32>, tensor<32x64xf32>)
    outs(%square : tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = linalg.softmax dimension(1) ins(%0 : tensor<64x64xf32>)
    outs(%square : tensor<64x64xf32>) -> tensor<64x64xf32>
  %2 = linalg.matmul ins(%1, %v : tensor<64x64xf32>, tensor<64x32xf32>)
    outs(%zero : tensor<64x32xf32>) -> tensor<64x32xf32>
  return %2 : tensor<64x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.map_attention"(%kernel) {rows = 32, keys = 16, threads = 64, splits = 2}
      : (!transform.any_op) -> ()
    transform.yield
  }
}
