// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// 20 elements are two full tiles and a ragged one, which gets code of its own.
// CHECK: scf.forall
// CHECK-DAG: math.exp {{.*}} : vector<8xf32>
// CHECK-DAG: math.exp {{.*}} : vector<4xf32>
// CHECK: func @main
func.func @main(%x: tensor<20xf32>) -> tensor<20xf32> {
  %0 = math.exp %x : tensor<20xf32>
  return %0 : tensor<20xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %lanes = transform.tune.knob<"lanes"> = 8 from options = [4, 8] -> !transform.param<i64>
    "mlirpipe.vectorize"(%tile, %lanes) {knobs = ["lanes"]}
      : (!transform.any_op, !transform.param<i64>) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<100000xf32>) -> tensor<100000xf32> {
  %0 = math.exp %x : tensor<100000xf32>
  return %0 : tensor<100000xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{too large for registers: tile it first}}
    "mlirpipe.vectorize"(%op) {lanes = 8} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {
  %0 = math.exp %x : tensor<100xf32>
  return %0 : tensor<100xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{it is not a linalg op with one tensor result}}
    "mlirpipe.vectorize"(%kernel) {lanes = 8} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// With `along_reduction`, lanes hold partial sums, in `unroll` vectors.
// CHECK: scf.for {{.*}} -> (vector<4xf32>, vector<4xf32>) {
// CHECK: vector.reduction <add>
// CHECK-LABEL: func @along_reduction
func.func @along_reduction(%x: tensor<2x64xf32>) -> tensor<2xf32> {
  %zero = arith.constant dense<0.0> : tensor<2xf32>
  %0 = linalg.reduce {arith.addf} ins(%x : tensor<2x64xf32>) outs(%zero : tensor<2xf32>) dimensions = [1]
  return %0 : tensor<2xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [1]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.vectorize"(%tile) {lanes = 4, along_reduction, unroll = 2} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// CHECK: scf.forall
// CHECK-NOT: scf.for
// CHECK-COUNT-3: .fma
// CHECK-LABEL: func @short_sum_has_no_loop
func.func @short_sum_has_no_loop(%x: tensor<2x3xf32>, %w: tensor<3x8xf32>) -> tensor<2x8xf32> {
  %zero = arith.constant dense<0.0> : tensor<2x8xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<2x3xf32>, tensor<3x8xf32>)
    outs(%zero : tensor<2x8xf32>) -> tensor<2x8xf32>
  return %0 : tensor<2x8xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [1, 8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.vectorize"(%tile) {lanes = 8, write_out = 3} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// The tiles of the first part and those of the second, each with a plain load.
// CHECK-COUNT-2: vector.load
// CHECK-NOT: vector.load
// CHECK-LABEL: func @peeled
func.func @peeled(%x: tensor<32xf32>, %y: tensor<24xf32>) -> tensor<56xf32> {
  %0 = tensor.concat dim(0) %x, %y : (tensor<32xf32>, tensor<24xf32>) -> tensor<56xf32>
  return %0 : tensor<56xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.vectorize"(%tile) {lanes = 8, peel = 0} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// CHECK: scf.for %
// CHECK: memref.prefetch {{.*}} locality<2>
// CHECK-LABEL: func @next_panel
func.func @next_panel(%x: tensor<4x16xf32>, %w: tensor<16x32xf32> {mlirpipe.constant}) -> tensor<4x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<4x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<4x32xf32>) -> tensor<4x32xf32>
  return %0 : tensor<4x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack"(%kernel) {width = 8} : (!transform.any_op) -> ()
    "mlirpipe.hoist_constants"(%kernel) : (!transform.any_op) -> ()
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [4, 8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.vectorize"(%tile) {lanes = 8, prefetch} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// CHECK: memref.prefetch {{.*}} locality<3>
// CHECK: scf.for %
// CHECK-LABEL: func @epilogue
func.func @epilogue(%x: tensor<4x16xf32>, %w: tensor<16x32xf32>) -> tensor<4x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<4x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<4x32xf32>) -> tensor<4x32xf32>
  return %0 : tensor<4x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [4, 8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.vectorize"(%tile) {lanes = 8, prefetch_epilogue} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// CHECK: scf.for %
// CHECK: arith.constant 1000 : index
// CHECK: memref.prefetch {{.*}} locality<2>
// CHECK-LABEL: func @ahead
func.func @ahead(%x: tensor<4x16xf32>, %w: tensor<16x32xf32>) -> tensor<4x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<4x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<4x32xf32>) -> tensor<4x32xf32>
  return %0 : tensor<4x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [4, 8]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.vectorize"(%tile) {lanes = 8, prefetch_ahead = 4000} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// A whole tile of 4 rows, then 2 and 1 for the edge.
// CHECK-COUNT-7: math.exp {{.*}} : vector<8xf32>
// CHECK-LABEL: func @halved
func.func @halved(%x: tensor<?x8xf32>, %y: tensor<8xf32>) -> tensor<?x8xf32> {
  %rows = linalg.broadcast ins(%y : tensor<8xf32>) outs(%x : tensor<?x8xf32>) dimensions = [0]
  %sum = arith.addf %x, %rows : tensor<?x8xf32>
  %0 = math.exp %sum : tensor<?x8xf32>
  return %0 : tensor<?x8xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [4]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    "mlirpipe.vectorize"(%tile) {lanes = 8, halves} : (!transform.any_op) -> ()
    transform.yield
  }
}
