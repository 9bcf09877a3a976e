// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels | FileCheck %s
// RUN: mlirpipe-opt %s --mlirpipe-to-cpu --emit=llvm | FileCheck %s --check-prefix=LLVM

// A function below linalg becomes a kernel as it is, which takes and returns tensors.
// CHECK: func @hand_written({{.*}}tensor<?x8xf32> {mlirpipe.shape = "[s0, 8]"}, %{{.*}}: index {mlirpipe.size = "s0"}) -> tensor<8xf32>
// CHECK-SAME: mlirpipe.hand_written, mlirpipe.kernel, mlirpipe.scheduled
// CHECK: vector.load
// CHECK: func @first_row(
// CHECK-NEXT: call @hand_written
// LLVM: @first_row
func.func @first_row(%x: memref<?x8xf32>) -> memref<8xf32> {
  %c0 = arith.constant 0 : index
  %row = memref.alloc() : memref<8xf32>
  %v = vector.load %x[%c0, %c0] : memref<?x8xf32>, vector<8xf32>
  vector.store %v, %row[%c0] : memref<8xf32>, vector<8xf32>
  return %row : memref<8xf32>
}
