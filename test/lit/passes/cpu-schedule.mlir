// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels \
// RUN:   --mlirpipe-cpu-schedule=cpu=x86-64-v3 --split-input-file | FileCheck %s

// The weights are packed once, by a constant kernel.
// CHECK: module attributes {mlirpipe.target = "x86-64-v3"}
// CHECK: func @[[PACK:.*]](%{{.*}} attributes {mlirpipe.constant, mlirpipe.kernel
// CHECK: func @matmul({{.*}}mlirpipe.prepared_by = @[[PACK]]{{.*}}mlirpipe.scheduled
// CHECK: scf.forall
// CHECK: scf.for {{.*}} iter_args({{.*}}) -> (vector<8xf32>
// CHECK: {{math|vector}}.fma {{.*}} : vector<8xf32>
// CHECK-NOT: linalg.generic
// CHECK-LABEL: func @main
func.func @main(%x: tensor<48x64xf32>, %w: tensor<64x32xf32> {mlirpipe.constant}) -> tensor<48x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<48x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<48x64xf32>, tensor<64x32xf32>)
    outs(%zero : tensor<48x32xf32>) -> tensor<48x32xf32>
  return %0 : tensor<48x32xf32>
}

// -----

// CHECK-LABEL: func @softmax
// CHECK: scf.forall
// CHECK: math.exp {{.*}} : vector<8xf32>
// CHECK-NOT: linalg.generic
// CHECK-LABEL: func @rows
func.func @rows(%x: tensor<8x64xf32>) -> tensor<8x64xf32> {
  %0 = linalg.softmax dimension(1) ins(%x : tensor<8x64xf32>) outs(%x : tensor<8x64xf32>) -> tensor<8x64xf32>
  return %0 : tensor<8x64xf32>
}
