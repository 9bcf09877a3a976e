// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: %[[BLOCKS:[a-z0-9_]+]] = arith.constant 8 : index
// CHECK: %[[THREADS:[a-z0-9_]+]] = arith.constant 64 : index
// CHECK: gpu.launch blocks({{.*}} = %[[BLOCKS]], {{.*}} threads({{.*}} = %[[THREADS]],
// CHECK: vector.load {{.*}} vector<2xf32>
func.func @main(%x: tensor<1024xf32>) -> tensor<1024xf32> {
  %0 = math.exp %x : tensor<1024xf32>
  return %0 : tensor<1024xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.map_elements"(%kernel) {threads = 64, width = 2} : (!transform.any_op) -> ()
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
    // expected-error@+1 {{needs a block of 32, 64, ... or 1024 threads}}
    "mlirpipe.map_elements"(%kernel) {threads = 4096} : (!transform.any_op) -> ()
    transform.yield
  }
}
