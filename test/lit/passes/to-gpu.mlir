// RUN: mlirpipe-opt %s --mlirpipe-to-gpu='arch=sm_90' -o %t && FileCheck %s < %t
// RUN: mlirpipe-opt %t --emit=ptx | FileCheck %s --check-prefix=PTX
// RUN: not mlirpipe-opt %s --mlirpipe-to-gpu='arch=sm_1' 2>&1 | FileCheck %s --check-prefix=ERROR

// CHECK-LABEL: func @matmul_0
// CHECK: gpu.launch_func
// CHECK: gpu.module
// CHECK-NOT: linalg.
// CHECK-LABEL: func @main
// CHECK: call @matmul_0
// PTX: .target sm_90
// PTX: .entry matmul_0
// PTX: fma.rn.f32
// ERROR: error: pass 'mlirpipe-to-gpu': {{.*}}sm_1
func.func @main(%x: tensor<32x16xf32>, %w: tensor<16x32xf32>) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %0 : tensor<32x32xf32>
}
