// The mean of each sequence's vectors, with a weight for each token.
#tokens = affine_map<(b, d, t) -> (b, t, d)>
#weights = affine_map<(b, d, t) -> (b, t)>
#pooled = affine_map<(b, d, t) -> (b, d)>
#all = affine_map<(b, d) -> (b, d)>
#row = affine_map<(b, d) -> (b)>

func.func @pool(%x: tensor<?x?x?xf32>, %w: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0.0 : f32
  %batch = tensor.dim %x, %c0 : tensor<?x?x?xf32>
  %width = tensor.dim %x, %c2 : tensor<?x?x?xf32>
  %no_sums = tensor.splat %zero[%batch, %width] : tensor<?x?xf32>
  %no_totals = tensor.splat %zero[%batch] : tensor<?xf32>

  %sums = linalg.contract indexing_maps = [#tokens, #weights, #pooled]
      ins(%x, %w : tensor<?x?x?xf32>, tensor<?x?xf32>) outs(%no_sums : tensor<?x?xf32>) -> tensor<?x?xf32>
  %totals = linalg.reduce { arith.addf }
      ins(%w : tensor<?x?xf32>) outs(%no_totals : tensor<?xf32>) dimensions = [1]
  %means = linalg.elementwise kind=#linalg.elementwise_kind<div> indexing_maps = [#all, #row, #all]
      ins(%sums, %totals : tensor<?x?xf32>, tensor<?xf32>) outs(%sums : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %means : tensor<?x?xf32>
}
