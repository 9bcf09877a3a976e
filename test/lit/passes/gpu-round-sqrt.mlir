// RUN: mlirpipe-opt %s --mlirpipe-gpu-round-sqrt | FileCheck %s

// CHECK: llvm.call_intrinsic "llvm.sqrt"
gpu.module @device {
  gpu.func @root(%x: f32) -> f32 {
    %0 = math.sqrt %x : f32
    gpu.return %0 : f32
  }
}

// CHECK: func @on_the_host
// CHECK: math.sqrt
func.func @on_the_host(%x: f32) -> f32 {
  %0 = math.sqrt %x : f32
  return %0 : f32
}
