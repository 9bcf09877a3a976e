// RUN: mlirpipe-opt %s --mlirpipe-merge-kernels | FileCheck %s

// CHECK-LABEL: func @first_0
// CHECK-NOT: func @same
// CHECK-LABEL: func @other_0
// CHECK-LABEL: func @main
// CHECK-COUNT-2: call @first_0
// CHECK-NEXT: call @other_0
func.func @first(%x: tensor<4xf32>) -> tensor<4xf32> attributes {mlirpipe.kernel} {
  %0 = math.exp %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}

func.func @same(%x: tensor<4xf32>) -> tensor<4xf32> attributes {mlirpipe.kernel} {
  %0 = math.exp %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}

func.func @other(%x: tensor<4xf32>) -> tensor<4xf32> attributes {mlirpipe.kernel} {
  %0 = math.log %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = call @first(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = call @same(%0) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = call @other(%1) : (tensor<4xf32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}
