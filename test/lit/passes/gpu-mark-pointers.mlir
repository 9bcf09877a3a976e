// RUN: mlirpipe-opt %s --mlirpipe-gpu-mark-pointers | FileCheck %s

// CHECK: llvm.mlir.global external @__dynamic_shmem__0() {{.*}}alignment = 1024
// CHECK: @entry(%{{.*}}: !llvm.ptr {llvm.align = 16 : i64, llvm.noalias})
// CHECK: @helper(%{{.*}}: !llvm.ptr)
gpu.module @device {
  llvm.mlir.global internal @__dynamic_shmem__0() {addr_space = 3 : i32} : !llvm.array<0 x i8>
  llvm.func @entry(%x: !llvm.ptr) attributes {nvvm.kernel} {
    llvm.return
  }
  llvm.func @helper(%x: !llvm.ptr) {
    llvm.return
  }
}
