// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --mlirpipe-gpu-lower=arch=sm_90 \
// RUN:   --mlirpipe-gpu-to-nvvm -o %t && FileCheck %s < %t
// RUN: mlirpipe-opt %t --emit=ptx | FileCheck %s --check-prefix=PTX

// CHECK: gpu.module
// CHECK: llvm.func @elementwise_launch0({{.*}}llvm.noalias{{.*}}nvvm.kernel
// CHECK: nvvm.read.ptx.sreg.tid.x
// CHECK: llvm.fneg
// PTX: .target sm_90
// PTX: neg.f32
func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {
  %0 = arith.negf %x : tensor<100xf32>
  return %0 : tensor<100xf32>
}
