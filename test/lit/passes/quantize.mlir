// RUN: mlirpipe-opt %s --mlirpipe-quantize=kinds=int8-channels,second=bf16 | FileCheck %s
// RUN: mlirpipe-opt %s --mlirpipe-quantize=kinds=first=int4-weights | FileCheck %s --check-prefix=INT4
// RUN: mlirpipe-opt %s --mlirpipe-quantize | FileCheck %s --check-prefix=IDLE
// RUN: not mlirpipe-opt %s --mlirpipe-quantize=kinds=frist=int8 2>&1 | FileCheck %s --check-prefix=TYPO

// The inputs have a scale for each block of 32, and the weights one for each column.
// CHECK-DAG: -> tensor<8x2xf32>
// CHECK-DAG: -> tensor<8x64xi8>
// CHECK-DAG: -> tensor<48xf32>
// CHECK-DAG: -> tensor<48x64xi8>
// CHECK-DAG: -> tensor<8x48xbf16>
// CHECK-DAG: -> tensor<48x16xbf16>

// INT4-NOT: tensor<8x64xi8>
// INT4: -> tensor<48x2xbf16>
// INT4: arith.maxsi
// INT4: -> tensor<48x64xi8>

// IDLE-COUNT-2: linalg.matmul ins

// TYPO: the pattern 'frist' matches no scope of the model: did you mean 'first'?
func.func @main(%x: tensor<8x64xf32>, %w: tensor<64x48xf32> {mlirpipe.constant},
    %v: tensor<48x16xf32> {mlirpipe.constant}) -> tensor<8x16xf32> {
  %wide = arith.constant dense<0.0> : tensor<8x48xf32>
  %narrow = arith.constant dense<0.0> : tensor<8x16xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<8x64xf32>, tensor<64x48xf32>)
    outs(%wide : tensor<8x48xf32>) -> tensor<8x48xf32> loc("first")
  %1 = linalg.matmul ins(%0, %v : tensor<8x48xf32>, tensor<48x16xf32>)
    outs(%narrow : tensor<8x16xf32>) -> tensor<8x16xf32> loc("second")
  return %1 : tensor<8x16xf32>
}
