// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: func @chain_with_a_transpose
// CHECK: linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0, d1)>]
// CHECK-SAME: ins(%arg0 :
// CHECK: %[[EXP:.*]] = math.exp
// CHECK-NEXT: arith.negf %[[EXP]]
// CHECK-NOT: linalg.generic
func.func @chain_with_a_transpose(%x: tensor<4x8xf32>) -> tensor<8x4xf32> {
  %empty = tensor.empty() : tensor<8x4xf32>
  %0 = math.exp %x : tensor<4x8xf32>
  %1 = linalg.transpose ins(%0 : tensor<4x8xf32>) outs(%empty : tensor<8x4xf32>) permutation = [1, 0]
  %2 = arith.negf %1 : tensor<8x4xf32>
  return %2 : tensor<8x4xf32>
}

// Fusing the exp into the matmul would compute it once for each column.
// CHECK-LABEL: func @repeats_no_work
// CHECK: %[[EXP:.*]] = math.exp
// CHECK-NEXT: linalg.yield %[[EXP]]
// CHECK: linalg.matmul
func.func @repeats_no_work(%x: tensor<8x8xf32>, %y: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = math.exp %x : tensor<8x8xf32>
  %1 = linalg.matmul ins(%0, %y : tensor<8x8xf32>, tensor<8x8xf32>)
    outs(%y : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %1 : tensor<8x8xf32>
}
