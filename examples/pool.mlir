// pool.mlir: the mean of each sequence's vectors, with a weight for each token.
!states = tensor<?x?x?xf32>
!matrix = tensor<?x?xf32>
#states = affine_map<(b, d, t) -> (b, t, d)>
#weights = affine_map<(b, d, t) -> (b, t)>
#sums = affine_map<(b, d, t) -> (b, d)>
#each = affine_map<(b, d) -> (b, d)>
#row = affine_map<(b, d) -> (b)>

func.func @pool(%x: !states, %w: !matrix) -> !matrix {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0.0 : f32
  %batch = tensor.dim %x, %c0 : !states
  %width = tensor.dim %x, %c2 : !states
  %zeros = tensor.splat %zero[%batch, %width] : !matrix
  %zero_totals = tensor.splat %zero[%batch] : tensor<?xf32>

  %sums = linalg.contract indexing_maps = [#states, #weights, #sums]
      ins(%x, %w : !states, !matrix) outs(%zeros : !matrix) -> !matrix
  %totals = linalg.reduce { arith.addf }
      ins(%w : !matrix) outs(%zero_totals : tensor<?xf32>) dimensions = [1]
  %means = linalg.elementwise kind=#linalg.elementwise_kind<div> indexing_maps = [#each, #row, #each]
      ins(%sums, %totals : !matrix, tensor<?xf32>) outs(%zeros : !matrix) -> !matrix
  return %means : !matrix
}
