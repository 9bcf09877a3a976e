// RUN: mlirpipe-opt %s --mlirpipe-linalg-to-loops | FileCheck %s

// CHECK: scf.for %[[I:.*]] =
// CHECK: %[[CLAMPED:.*]] = arith.minui %[[I]],
// CHECK: memref.load %arg0[%[[CLAMPED]]]
func.func @copy(%x: memref<4xf32>, %y: memref<4xf32>) attributes {mlirpipe.kernel, mlirpipe.opaque} {
  memref.copy %x, %y : memref<4xf32> to memref<4xf32>
  return
}
