// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-fold-constants | FileCheck %s

// CHECK: func @[[FOLD:.*]](%{{.*}} attributes {mlirpipe.constant, mlirpipe.kernel
// CHECK: math.sqrt
// CHECK-LABEL: func @main
// CHECK: %[[ROOT:.*]] = call @[[FOLD]](%arg1)
// CHECK: linalg.generic {{.*}} ins(%arg0, %[[ROOT]] :
// CHECK-NOT: math.sqrt
// CHECK: arith.divf
func.func @main(%x: tensor<8xf32>, %variance: tensor<8xf32> {mlirpipe.constant}) -> tensor<8xf32> {
  %0 = math.sqrt %variance : tensor<8xf32>
  %1 = arith.divf %x, %0 : tensor<8xf32>
  return %1 : tensor<8xf32>
}
