// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --split-input-file \
// RUN:   --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: func @matmul(
// CHECK-SAME: mlirpipe.kernel
// CHECK: mlirpipe.part_of = "result"
// CHECK: mlirpipe.stage = "result"
// CHECK: math.tanh
// CHECK-LABEL: func @main
// CHECK-NEXT: call @matmul(%arg0, %arg1) {{.*}} loc(fused["fc"({{.*}}), "act"(
// CHECK-NEXT: return
func.func @main(%x: tensor<32x16xf32>, %w: tensor<16x32xf32>) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32> loc("fc"("aten.mm"("model.py":1:1)))
  %1 = math.tanh %0 : tensor<32x32xf32> loc("act"("aten.tanh"("model.py":2:1)))
  return %1 : tensor<32x32xf32>
}

// -----

// All the steps of a softmax share a kernel.
// CHECK-LABEL: func @softmax(
// CHECK: arith.maximumf
// CHECK-NOT: func.func
// CHECK: arith.divf
// CHECK-LABEL: func @rows
// CHECK-NEXT: call @softmax
func.func @rows(%x: tensor<8x64xf32>) -> tensor<8x64xf32> {
  %0 = linalg.softmax dimension(1) ins(%x : tensor<8x64xf32>) outs(%x : tensor<8x64xf32>) -> tensor<8x64xf32>
  return %0 : tensor<8x64xf32>
}
