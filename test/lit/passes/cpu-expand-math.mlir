// RUN: mlirpipe-opt %s --mlirpipe-cpu-expand-math | FileCheck %s --implicit-check-not=math.exp

// CHECK: {{math.fma|arith.mulf}} {{.*}} : vector<8xf32>
// CHECK: %[[SUM:.*]] = arith.addf {{.*}} : f32
// CHECK: arith.cmpf oeq, %[[SUM]], %[[SUM]]
// CHECK: arith.bitcast {{.*}} : i16 to bf16
func.func @main(%x: vector<8xf32>, %y: bf16) -> (vector<8xf32>, bf16) {
  %0 = math.exp %x : vector<8xf32>
  %1 = arith.addf %y, %y : bf16
  return %0, %1 : vector<8xf32>, bf16
}
