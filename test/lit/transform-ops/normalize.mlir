// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: linalg.generic {{.*}} outs({{.*}} : tensor<1024xf32>) attrs = {mlirpipe.stage = "result"}
func.func @main(%x: tensor<8x128xf32>) -> tensor<8x128xf32> {
  %0 = math.exp %x : tensor<8x128xf32>
  return %0 : tensor<8x128xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.normalize"(%kernel) {form = "flat"} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// CHECK: linalg.generic {{.*}} outs({{.*}} : tensor<37x1xf32>) attrs = {mlirpipe.stage = "result"}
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
    "mlirpipe.normalize"(%kernel) {form = "rows"} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// Three splits of 48 cover K, and the result adds them up.
// CHECK: tensor<3x96x48xf32>) attrs = {mlirpipe.stage = "left"}
// CHECK: tensor<3x48x64xf32>) attrs = {mlirpipe.stage = "right0"}
// CHECK: mlirpipe.stage = "product"{{.*}} outs({{.*}} : tensor<3x96x64xf32>)
// CHECK: tensor<6144xf32>) attrs = {mlirpipe.stage = "result"}
func.func @main(%x: tensor<96x128xf32>, %w: tensor<128x64xf32>) -> tensor<96x64xf32> {
  %zero = arith.constant dense<0.0> : tensor<96x64xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<96x128xf32>, tensor<128x64xf32>)
    outs(%zero : tensor<96x64xf32>) -> tensor<96x64xf32>
  return %0 : tensor<96x64xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.normalize"(%kernel) {form = "matmul", splits = 3, depth = 16} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<8x128xf32>) -> tensor<8x128xf32> {
  %0 = math.exp %x : tensor<8x128xf32>
  return %0 : tensor<8x128xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{needs a kernel that is a contraction}}
    "mlirpipe.normalize"(%kernel) {form = "matmul"} : (!transform.any_op) -> ()
    transform.yield
  }
}
