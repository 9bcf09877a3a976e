// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels=several-results | FileCheck %s
// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels | FileCheck %s --check-prefix=ONE

// The softmax's input is returned too.
// CHECK-LABEL: func @main
// CHECK-NEXT: %[[BOTH:.*]]:2 = call @softmax
// CHECK-NEXT: return %[[BOTH]]#1, %[[BOTH]]#0
// ONE-LABEL: func @main
// ONE: call @elementwise
// ONE: call @softmax
func.func @main(%x: tensor<8x64xf32>) -> (tensor<8x64xf32>, tensor<8x64xf32>) {
  %0 = math.tanh %x : tensor<8x64xf32>
  %1 = linalg.softmax dimension(1) ins(%0 : tensor<8x64xf32>) outs(%x : tensor<8x64xf32>) -> tensor<8x64xf32>
  return %0, %1 : tensor<8x64xf32>, tensor<8x64xf32>
}
