// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// Five tiles of 3 x 4 queries. The 20 keys are rounded up to 3 rows of accumulators.
// CHECK: memref<5x8x12xf32>
// CHECK: memref<21x12xf32>
func.func @f(%q: tensor<2x70x8xf32>, %k: tensor<2x100x8xf32>, %v: tensor<2x100x8xf32>) -> tensor<2x70x8xf32> {
  %out = tensor.empty() : tensor<2x70x8xf32>
  %zeros = arith.constant dense<0.0> : tensor<2x70x100xf32>
  %scores = linalg.batch_matmul
    indexing_maps = [affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (b, n, k)>,
                     affine_map<(b, m, n, k) -> (b, m, n)>]
    ins(%q, %k : tensor<2x70x8xf32>, tensor<2x100x8xf32>) outs(%zeros : tensor<2x70x100xf32>) -> tensor<2x70x100xf32>
  %weights = linalg.softmax dimension(2) ins(%scores : tensor<2x70x100xf32>)
    outs(%zeros : tensor<2x70x100xf32>) -> tensor<2x70x100xf32>
  %0 = linalg.batch_matmul ins(%weights, %v : tensor<2x70x100xf32>, tensor<2x100x8xf32>)
    outs(%out : tensor<2x70x8xf32>) -> tensor<2x70x8xf32>
  return %0 : tensor<2x70x8xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.block_attention"(%kernel) {lanes = 4, accumulators = 9, vectors = 3, tiles = 5, keys = 20}
      : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// Two heads, each with 7 chunks of keys.
// CHECK: scf.forall {{.*}} in (2, 7)
func.func @f(%q: tensor<2x2x8xf32>, %k: tensor<2x100x8xf32>, %v: tensor<2x100x8xf32>) -> tensor<2x2x8xf32> {
  %out = tensor.empty() : tensor<2x2x8xf32>
  %zeros = arith.constant dense<0.0> : tensor<2x2x100xf32>
  %scores = linalg.batch_matmul
    indexing_maps = [affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (b, n, k)>,
                     affine_map<(b, m, n, k) -> (b, m, n)>]
    ins(%q, %k : tensor<2x2x8xf32>, tensor<2x100x8xf32>) outs(%zeros : tensor<2x2x100xf32>) -> tensor<2x2x100xf32>
  %weights = linalg.softmax dimension(2) ins(%scores : tensor<2x2x100xf32>)
    outs(%zeros : tensor<2x2x100xf32>) -> tensor<2x2x100xf32>
  %0 = linalg.batch_matmul ins(%weights, %v : tensor<2x2x100xf32>, tensor<2x100x8xf32>)
    outs(%out : tensor<2x2x8xf32>) -> tensor<2x2x8xf32>
  return %0 : tensor<2x2x8xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.block_attention"(%kernel) {lanes = 4, chunk = 16} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @f(%x: tensor<4x35xf32>, %w: tensor<35x16xf32>) -> tensor<4x16xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x16xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<4x35xf32>, tensor<35x16xf32>)
    outs(%zero : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %0 : tensor<4x16xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{mlirpipe.block_attention needs a kernel of attention}}
    "mlirpipe.block_attention"(%kernel) {lanes = 4} : (!transform.any_op) -> ()
    transform.yield
  }
}
