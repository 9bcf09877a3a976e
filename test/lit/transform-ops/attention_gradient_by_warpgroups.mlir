// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels=attention-gradients \
// RUN:   --transform-interpreter | FileCheck %s

// In each of the two sums, one product gives the scores and another sums their weights.
// CHECK-LABEL: func.func @attention_gradient
// CHECK-NOT: 2x128x256x
// CHECK: wgmma.mma_async
// CHECK: math.exp
// CHECK: wgmma.mma_async
// CHECK: mlirpipe.persistent
// CHECK-LABEL: func.func @attention_gradient
// CHECK-NOT: 2x128x256x
// CHECK: wgmma.mma_async
// CHECK: math.exp
// CHECK: wgmma.mma_async
// CHECK: mlirpipe.persistent
#all = affine_map<(b, m, n) -> (b, m, n)>
func.func @f(%q: tensor<2x128x64xf16>, %k: tensor<2x256x64xf16>, %log_totals: tensor<2x128xf32>)
    -> (tensor<2x128x64xf32>, tensor<2x256x64xf32>) {
  %zeros = arith.constant dense<0.0> : tensor<2x128x256xf32>
  %scores = linalg.batch_matmul
    indexing_maps = [affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (b, n, k)>,
                     affine_map<(b, m, n, k) -> (b, m, n)>]
    ins(%q, %k : tensor<2x128x64xf16>, tensor<2x256x64xf16>) outs(%zeros : tensor<2x128x256xf32>) -> tensor<2x128x256xf32>
  %weights = linalg.generic {indexing_maps = [#all, affine_map<(b, m, n) -> (b, m)>, #all],
                             iterator_types = ["parallel", "parallel", "parallel"]}
    ins(%scores, %log_totals : tensor<2x128x256xf32>, tensor<2x128xf32>) outs(%zeros : tensor<2x128x256xf32>) {
  ^bb0(%score: f32, %log_total: f32, %out: f32):
    %gap = arith.subf %score, %log_total : f32
    %weight = math.exp %gap : f32
    linalg.yield %weight : f32
  } -> tensor<2x128x256xf32>
  %narrow = arith.truncf %weights : tensor<2x128x256xf32> to tensor<2x128x256xf16>
  %for_queries = arith.constant dense<0.0> : tensor<2x128x64xf32>
  %0 = linalg.batch_matmul ins(%narrow, %k : tensor<2x128x256xf16>, tensor<2x256x64xf16>)
    outs(%for_queries : tensor<2x128x64xf32>) -> tensor<2x128x64xf32>
  %for_keys = arith.constant dense<0.0> : tensor<2x256x64xf32>
  %1 = linalg.batch_matmul
    indexing_maps = [affine_map<(b, m, n, k) -> (b, k, m)>, affine_map<(b, m, n, k) -> (b, k, n)>,
                     affine_map<(b, m, n, k) -> (b, m, n)>]
    ins(%narrow, %q : tensor<2x128x256xf16>, tensor<2x128x64xf16>) outs(%for_keys : tensor<2x256x64xf32>) -> tensor<2x256x64xf32>
  return %0, %1 : tensor<2x128x64xf32>, tensor<2x256x64xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernels = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.attention_gradient_by_warpgroups"(%kernels) {rows = 64, stages = 3}
      : (!transform.any_op) -> ()
    transform.yield
  }
}
