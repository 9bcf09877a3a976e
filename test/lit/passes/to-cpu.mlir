// RUN: mlirpipe-opt %s --mlirpipe-to-cpu=cpu=x86-64-v3 -o %t && FileCheck %s < %t
// RUN: mlirpipe-opt %t --emit=llvm | FileCheck %s --check-prefix=LLVM
// RUN: mlirpipe-opt %s --mlirpipe-to-cpu=cpu=x86-64-v2 --emit=asm --mlir-print-ir-after=one-shot-bufferize 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ASM --implicit-check-not=ymm --implicit-check-not=zmm

// CHECK-LABEL: llvm.func @matmul_0
// CHECK: llvm.intr.{{fma|fmuladd}}({{.*}}) -> vector<8xf32>
// CHECK-LABEL: llvm.func @main
// CHECK: llvm.call @matmul_0
// LLVM: define {{.*}}@matmul_0
// LLVM: <8 x float>
// ASM: IR Dump After {{.*}}one-shot-bufferize
// ASM: matmul_0:
// ASM: mulps
// ASM: main:
func.func @main(%x: tensor<32x16xf32>, %w: tensor<16x32xf32>) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %0 : tensor<32x32xf32>
}
