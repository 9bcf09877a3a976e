// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   | FileCheck %s

// 100 rows make two panels, and 12 bytes three words.
// CHECK: %[[WORDS:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<2x3x64xi32>) {{.*}}mlirpipe.stage = "result.table.packed0"
// CHECK: tensor.extract %[[WORDS]]
func.func @main(%ids: tensor<5xi64>, %table: tensor<100x12xi8> {mlirpipe.constant}) -> tensor<5x12xf32> {
  %empty = tensor.empty() : tensor<5x12xf32>
  %0 = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%ids : tensor<5xi64>) outs(%empty : tensor<5x12xf32>) {
  ^bb0(%id: i64, %out: f32):
    %row = arith.index_cast %id : i64 to index
    %column = linalg.index 1 : index
    %code = tensor.extract %table[%row, %column] : tensor<100x12xi8>
    %value = arith.sitofp %code : i8 to f32
    linalg.yield %value : f32
  } -> tensor<5x12xf32>
  return %0 : tensor<5x12xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack_tables"(%kernel) : (!transform.any_op) -> ()
    transform.yield
  }
}
