// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   | FileCheck %s

// One tile of 128 queries, and three each of 64 keys and of 64 values.
// CHECK: gpu.launch
// CHECK: memref.view {{.*}} to memref<16384xi8, #gpu.address_space<workgroup>>
// CHECK-COUNT-2: memref.view {{.*}} to memref<24576xi8, #gpu.address_space<workgroup>>
// CHECK: nvvm.setmaxregister increase
// CHECK: wgmma.mma_async
// CHECK: math.exp2
// CHECK: wgmma.mma_async
// CHECK: mlirpipe.persistent
func.func @main(%q: tensor<256x64xf16>, %k: tensor<64x256xf16>, %v: tensor<256x64xf16>) -> tensor<256x64xf32> {
  %square = arith.constant dense<0.0> : tensor<256x256xf32>
  %zero = arith.constant dense<0.0> : tensor<256x64xf32>
  %0 = linalg.matmul ins(%q, %k : tensor<256x64xf16>, tensor<64x256xf16>)
    outs(%square : tensor<256x256xf32>) -> tensor<256x256xf32>
  %1 = linalg.softmax dimension(1) ins(%0 : tensor<256x256xf32>)
    outs(%square : tensor<256x256xf32>) -> tensor<256x256xf32>
  %2 = arith.truncf %1 : tensor<256x256xf32> to tensor<256x256xf16>
  %3 = linalg.matmul ins(%2, %v : tensor<256x256xf16>, tensor<256x64xf16>)
    outs(%zero : tensor<256x64xf32>) -> tensor<256x64xf32>
  return %3 : tensor<256x64xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.attend_by_warpgroups"(%kernel) {rows = 128, keys = 64, stages = 3}
      : (!transform.any_op) -> ()
    transform.yield
  }
}
