// RUN: mlirpipe-opt %s --mlirpipe-cpu-vectorize-rest --verify-diagnostics | FileCheck %s

module attributes {mlirpipe.target = "x86-64-v3"} {
  // CHECK-LABEL: func @left_over
  // CHECK: scf.forall
  // CHECK: scf.for {{.*}} -> (vector<8xf32>
  // CHECK-NOT: linalg.
  func.func @left_over(%a: memref<16x16xf32>, %c: memref<16x16xf32>) attributes {mlirpipe.kernel, mlirpipe.scheduled} {
    linalg.matmul ins(%a, %a : memref<16x16xf32>, memref<16x16xf32>) outs(%c : memref<16x16xf32>)
    return
  }

  // CHECK-LABEL: func @of_unknown_size
  // CHECK: linalg.copy
  func.func @of_unknown_size(%a: memref<?xf32>, %c: memref<?xf32>) attributes {mlirpipe.kernel, mlirpipe.scheduled} {
    // expected-warning@+1 {{linalg.copy is left as scalar loops}}
    linalg.copy ins(%a : memref<?xf32>) outs(%c : memref<?xf32>)
    return
  }
}
