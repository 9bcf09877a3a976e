// RUN: not mlirpipe-opt %s --split-input-file --transform-interpreter 2> %t.err | FileCheck %s
// RUN: FileCheck %s --check-prefix=ERROR < %t.err

// Eight lanes share a row, so three shuffles combine them, and a block takes eight rows.
// CHECK-LABEL: func.func @row_sums
// CHECK: %[[BLOCKS:.+]] = arith.constant 5 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]],
// CHECK: vector.load {{.*}} vector<4xf32>
// CHECK-COUNT-3: gpu.shuffle xor
// CHECK-NOT: gpu.shuffle
// CHECK: gpu.terminator
module attributes {transform.with_named_sequence} {
  func.func @row_sums(%x: tensor<37x64xf32>) -> tensor<37xf32> {
    %zero = arith.constant dense<0.0> : tensor<37xf32>
    %sums = linalg.reduce { arith.addf } ins(%x : tensor<37x64xf32>) outs(%zero : tensor<37xf32>)
        dimensions = [1]
    return %sums : tensor<37xf32>
  }
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %f = transform.structured.match ops{["func.func"]} in %root : (!transform.any_op) -> !transform.any_op
    "mlirpipe.map_rows"(%f) {threads = 64, lanes = 8, width = 4} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// ERROR: this transform needs a kernel that is a contraction
module attributes {transform.with_named_sequence} {
  func.func @exponential(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = linalg.exp ins(%x : tensor<8xf32>) outs(%x : tensor<8xf32>) -> tensor<8xf32>
    return %y : tensor<8xf32>
  }
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %f = transform.structured.match ops{["func.func"]} in %root : (!transform.any_op) -> !transform.any_op
    "mlirpipe.map_matrix"(%f) {rows = 16, columns = 16, depth = 16, threads = 32} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// ERROR: the schedule needs a block of 32, 64, ... or 1024 threads
module attributes {transform.with_named_sequence} {
  func.func @copy(%x: tensor<8xf32>) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %f = transform.structured.match ops{["func.func"]} in %root : (!transform.any_op) -> !transform.any_op
    "mlirpipe.map_elements"(%f) {threads = 2048} : (!transform.any_op) -> ()
    transform.yield
  }
}
