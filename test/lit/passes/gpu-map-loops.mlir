// RUN: mlirpipe-opt %s --mlirpipe-gpu-map-loops --split-input-file --verify-diagnostics | FileCheck %s

// The fill gets a thread for each element. Then each row gets a block, whose first thread alone
// does what is not in the inner loop.
// CHECK: %[[BLOCKS:[a-z0-9_]+]] = arith.constant 3 : index
// CHECK: %[[THREADS:[a-z0-9_]+]] = arith.constant 128 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]], {{.*}} threads({{.*}} = %[[THREADS]],
// CHECK: memref.store
// CHECK: %[[BLOCKS:[a-z0-9_]+]] = arith.constant 5 : index
// CHECK: %[[THREADS:[a-z0-9_]+]] = arith.constant 64 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]], {{.*}} threads({{.*}} = %[[THREADS]],
// CHECK: gpu.barrier
// CHECK-NEXT: scf.for
// CHECK: memref.store
// CHECK: gpu.barrier
// CHECK: scf.if
// CHECK-NEXT: memref.store
// CHECK-NOT: scf.forall
func.func @kernel(%x: memref<5x64xf32>) attributes {mlirpipe.kernel} {
  %zero = arith.constant 0.0 : f32
  %one = arith.constant 1.0 : f32
  linalg.fill ins(%zero : f32) outs(%x : memref<5x64xf32>)
  scf.forall (%row) in (5) {
    scf.forall (%column) in (60) {
      memref.store %one, %x[%row, %column] : memref<5x64xf32>
    } {mapping = [#gpu.thread<x>]}
    memref.store %zero, %x[%row, %row] : memref<5x64xf32>
  } {mapping = [#gpu.block<x>]}
  return
}

// -----

func.func @kernel(%x: memref<8xf32>) attributes {mlirpipe.kernel} {
  %0 = arith.constant 0 : index
  %1 = arith.constant 1 : index
  %8 = arith.constant 8 : index
  %zero = arith.constant 0.0 : f32
  // expected-error@+1 {{gpu.launch cannot be inside scf.for}}
  scf.for %i = %0 to %8 step %1 {
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %1, %gy = %1, %gz = %1)
        threads(%tx, %ty, %tz) in (%sx = %1, %sy = %1, %sz = %1) {
      memref.store %zero, %x[%i] : memref<8xf32>
      gpu.terminator
    }
  }
  return
}

// -----

// This is what hoisting leaves: the barrier that followed the write has stayed in the loop.
// CHECK-LABEL: func @hoisted
// CHECK: vector.transfer_write
// CHECK-NEXT: gpu.barrier
func.func @hoisted(%x: memref<8xf32>, %zeros: vector<1xf32>) attributes {mlirpipe.kernel} {
  %0 = arith.constant 0 : index
  %1 = arith.constant 1 : index
  %8 = arith.constant 8 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %1, %gy = %1, %gz = %1)
      threads(%tx, %ty, %tz) in (%sx = %8, %sy = %1, %sz = %1) {
    %sum = scf.for %i = %0 to %8 step %1 iter_args(%total = %zeros) -> vector<1xf32> {
      %next = arith.addf %total, %total : vector<1xf32>
      gpu.barrier
      scf.yield %next : vector<1xf32>
    }
    vector.transfer_write %sum, %x[%tx] : vector<1xf32>, memref<8xf32>
    gpu.terminator
  }
  return
}

// -----

// Each thread has a value of its own, and all would write it to one place.
func.func @kernel(%x: memref<8xindex>) attributes {mlirpipe.kernel} {
  %1 = arith.constant 1 : index
  %8 = arith.constant 8 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %1, %gy = %1, %gz = %1)
      threads(%tx, %ty, %tz) in (%sx = %8, %sy = %1, %sz = %1) {
    scf.forall (%i) in (8) {
      // expected-error@+1 {{every thread of a block would repeat memref.store}}
      memref.store %tx, %x[%i] : memref<8xindex>
    }
    gpu.terminator
  }
  return
}

// -----

func.func @kernel(%x: memref<8x8xindex>) attributes {mlirpipe.kernel} {
  %1 = arith.constant 1 : index
  %8 = arith.constant 8 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %1, %gy = %1, %gz = %1)
      threads(%tx, %ty, %tz) in (%sx = %8, %sy = %1, %sz = %1) {
    // expected-error@+1 {{a parallel loop with [#gpu.thread<x>] is left over}}
    scf.forall (%i) in (8) {
      memref.store %i, %x[%tx, %i] : memref<8x8xindex>
    } {mapping = [#gpu.thread<x>]}
    gpu.terminator
  }
  return
}

// -----

module attributes {gpu.container_module} {
  gpu.module @outlined {
    gpu.func @kernel(%x: memref<8xindex>) kernel {
      // expected-error@+1 {{a parallel loop with no mapping is left over}}
      scf.forall (%i) in (8) {
        memref.store %i, %x[%i] : memref<8xindex>
      }
      gpu.return
    }
  }
}
