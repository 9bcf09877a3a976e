// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --mlirpipe-count-flops | FileCheck %s
// RUN: mlirpipe-opt %s --mlirpipe-to-cpu | FileCheck %s --check-prefix=LLVM

// Dims that must be equal get one symbol.
// CHECK: func @main(%{{.*}} {mlirpipe.shape = "[s0, s1]"}, %{{.*}} {mlirpipe.shape = "[s1, 8]"}, %{{.*}} {mlirpipe.shape = "[s0, 8]"},
// CHECK-SAME: index {mlirpipe.size = "s0"}, %{{.*}}: index {mlirpipe.size = "s1"})
// CHECK-SAME: mlirpipe.flops = "16*s0*s1 + 8*s0"
// LLVM: llvm.func @main(%arg0: !llvm.ptr, %arg1: !llvm.ptr, %arg2: !llvm.ptr, %arg3: !llvm.ptr, %arg4: i64, %arg5: i64)
func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x8xf32>, %c: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %0 = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x8xf32>) outs(%c : tensor<?x8xf32>)
    -> tensor<?x8xf32>
  return %0 : tensor<?x8xf32>
}
