// RUN: mlirpipe-opt %s --mlirpipe-cpu-share-work | FileCheck %s --implicit-check-not=scf.forall

// Threads claim chunks of each loop, and meet between two loops.
// CHECK: memref.atomic_rmw addi
// CHECK: call @GOMP_barrier
// CHECK: memref.atomic_rmw addi
func.func @twice(%x: memref<64xf32>) attributes {mlirpipe.kernel} {
  %one = arith.constant 1.0 : f32
  scf.forall (%i) in (64) {
    memref.store %one, %x[%i] : memref<64xf32>
  }
  scf.forall (%i) in (32) {
    memref.store %one, %x[%i] : memref<64xf32>
  }
  return
}
