// RUN: mlirpipe-opt %s --mlirpipe-pass-by-address | FileCheck %s

// The result is computed where the caller wants it, and the size stays last.
// CHECK: func @f(%[[X:.*]]: memref<1xf32>, %[[OUT:.*]]: memref<1xf32>, %[[N:.*]]: index {mlirpipe.size = "s0"}) {
// CHECK: memref.reinterpret_cast %[[X]] to offset: [0], sizes: [%[[N]]]
// CHECK: memref.reinterpret_cast %[[OUT]] to offset: [0], sizes: [%[[N]]]
// CHECK-NOT: memref.alloc
func.func @f(%x: memref<?xf32> {mlirpipe.shape = "[s0]"}, %n: index {mlirpipe.size = "s0"}) -> memref<?xf32> {
  %result = memref.alloc(%n) : memref<?xf32>
  linalg.exp ins(%x : memref<?xf32>) outs(%result : memref<?xf32>)
  return %result : memref<?xf32>
}
