// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// Eight lanes share a row, so three shuffles combine them, and a block takes eight rows.
// CHECK: %[[BLOCKS:[a-z0-9_]+]] = arith.constant 5 : index
// CHECK: %[[THREADS:[a-z0-9_]+]] = arith.constant 64 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]], {{.*}} threads({{.*}} = %[[THREADS]],
// CHECK: vector.load {{.*}} vector<2xf32>
// CHECK-COUNT-3: gpu.shuffle xor
// CHECK-NOT: gpu.shuffle
// CHECK: gpu.terminator
func.func @main(%x: tensor<37x64xf32>) -> tensor<37xf32> {
  %zero = arith.constant dense<0.0> : tensor<37xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<37x64xf32>) outs(%zero : tensor<37xf32>)
    dimensions = [1]
  return %sums : tensor<37xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.map_rows"(%kernel) {threads = 64, lanes = 8, width = 2}
      : (!transform.any_op) -> ()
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
    // expected-error@+1 {{needs a kernel that is reductions along rows}}
    "mlirpipe.map_rows"(%kernel) {threads = 128, lanes = 32}
      : (!transform.any_op) -> ()
    transform.yield
  }
}
