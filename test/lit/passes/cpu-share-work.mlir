// RUN: mlirpipe-opt %s --mlirpipe-cpu-share-work | FileCheck %s --implicit-check-not=scf.forall

// Each loop is a phase. A call does a range of its iterations, and returns how many it has.
// CHECK: -> index
// CHECK-SAME: mlirpipe.phases = array<i64: 24, 24>
// CHECK: scf.if
// CHECK: scf.for
// CHECK: scf.if
// CHECK: scf.for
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
