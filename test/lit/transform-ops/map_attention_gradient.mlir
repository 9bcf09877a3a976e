// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels=attention-gradients \
// RUN:   --transform-interpreter | FileCheck %s

// Each sum is one launch, which computes its own weights. A block has 32 rows: of 150 queries in
// one, and of 200 keys in the other.
// CHECK-LABEL: func.func @attention_gradient
// CHECK-NOT: 2x150x200xf32
// CHECK: gpu.launch
// CHECK: math.exp
// CHECK-NOT: gpu.launch
// CHECK-LABEL: func.func @attention_gradient
// CHECK-NOT: 2x150x200xf32
// CHECK: gpu.launch
// CHECK: math.exp
// CHECK-NOT: gpu.launch
#all = affine_map<(b, m, n) -> (b, m, n)>
func.func @f(%q: tensor<2x150x8xf32>, %k: tensor<2x200x8xf32>, %log_totals: tensor<2x150xf32>)
    -> (tensor<2x150x8xf32>, tensor<2x200x8xf32>) {
  %zeros = arith.constant dense<0.0> : tensor<2x150x200xf32>
  %scores = linalg.batch_matmul
    indexing_maps = [affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (b, n, k)>,
                     affine_map<(b, m, n, k) -> (b, m, n)>]
    ins(%q, %k : tensor<2x150x8xf32>, tensor<2x200x8xf32>) outs(%zeros : tensor<2x150x200xf32>) -> tensor<2x150x200xf32>
  %weights = linalg.generic {indexing_maps = [#all, affine_map<(b, m, n) -> (b, m)>, #all],
                             iterator_types = ["parallel", "parallel", "parallel"]}
    ins(%scores, %log_totals : tensor<2x150x200xf32>, tensor<2x150xf32>) outs(%zeros : tensor<2x150x200xf32>) {
  ^bb0(%score: f32, %log_total: f32, %out: f32):
    %gap = arith.subf %score, %log_total : f32
    %weight = math.exp %gap : f32
    linalg.yield %weight : f32
  } -> tensor<2x150x200xf32>
  %for_queries = arith.constant dense<0.0> : tensor<2x150x8xf32>
  %0 = linalg.batch_matmul ins(%weights, %k : tensor<2x150x200xf32>, tensor<2x200x8xf32>)
    outs(%for_queries : tensor<2x150x8xf32>) -> tensor<2x150x8xf32>
  %for_keys = arith.constant dense<0.0> : tensor<2x200x8xf32>
  %1 = linalg.batch_matmul
    indexing_maps = [affine_map<(b, m, n, k) -> (b, k, m)>, affine_map<(b, m, n, k) -> (b, k, n)>,
                     affine_map<(b, m, n, k) -> (b, m, n)>]
    ins(%weights, %q : tensor<2x150x200xf32>, tensor<2x150x8xf32>) outs(%for_keys : tensor<2x200x8xf32>) -> tensor<2x200x8xf32>
  return %0, %1 : tensor<2x150x8xf32>, tensor<2x200x8xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernels = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.map_attention_gradient"(%kernels) {rows = 32, terms = 16, threads = 64}
      : (!transform.any_op) -> ()
    transform.yield
  }
}
