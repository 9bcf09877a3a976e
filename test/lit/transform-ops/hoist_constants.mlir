// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: func @[[PACK:.*]](%{{.*}} -> tensor<4x16x8xf32> attributes {mlirpipe.constant, mlirpipe.kernel
// CHECK: func @matmul({{.*}}, %[[PACKED:.*]]: tensor<4x16x8xf32> {{.*}}mlirpipe.prepared_by = @[[PACK]]
// CHECK: tensor.extract %[[PACKED]]
// CHECK-LABEL: func @main
// CHECK-NEXT: %[[WEIGHTS:.*]] = call @[[PACK]](%arg1)
// CHECK-NEXT: call @matmul(%arg0, %arg1, %[[WEIGHTS]])
func.func @main(%x: tensor<32x16xf32>, %w: tensor<16x32xf32> {mlirpipe.constant}) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %0 : tensor<32x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack"(%kernel) {width = 8} : (!transform.any_op) -> ()
    "mlirpipe.hoist_constants"(%kernel) : (!transform.any_op) -> ()
    transform.yield
  }
}
