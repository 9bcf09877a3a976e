// RUN: mlirpipe-opt %s --mlirpipe-count-flops --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func @named
// CHECK-SAME: mlirpipe.flops = 1344 :
func.func @named(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<4x16xf32>) -> tensor<4x16xf32> {
  %zero = arith.constant 0.0 : f32
  // CHECK: linalg.fill {mlirpipe.flops = 0 :
  %0 = linalg.fill ins(%zero : f32) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  // CHECK: linalg.matmul {mlirpipe.flops = 1024 :
  %1 = linalg.matmul ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%0 : tensor<4x16xf32>) -> tensor<4x16xf32>
  // CHECK: linalg.softmax {mlirpipe.flops = 320 :
  %2 = linalg.softmax dimension(1) ins(%1 : tensor<4x16xf32>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %2 : tensor<4x16xf32>
}

// The stride makes the input larger, not the work: 2 * (3 * 3 * 4) * (3 * 3 * 2).
// CHECK-LABEL: func @convolution
// CHECK-SAME: mlirpipe.flops = 1296 :
func.func @convolution(%x: tensor<1x7x7x2xf32>, %w: tensor<3x3x2x4xf32>, %y: tensor<1x3x3x4xf32>) -> tensor<1x3x3x4xf32> {
  %0 = linalg.conv_2d_nhwc_hwcf {strides = dense<2> : tensor<2xi64>}
    ins(%x, %w : tensor<1x7x7x2xf32>, tensor<3x3x2x4xf32>) outs(%y : tensor<1x3x3x4xf32>) -> tensor<1x3x3x4xf32>
  return %0 : tensor<1x3x3x4xf32>
}

// A multiply-add, an exp and a comparison. The casts, the select and the index sum are free.
// CHECK-LABEL: func @generic
// CHECK-SAME: mlirpipe.flops = 40 :
// CHECK: math.exp %{{[0-9]+}} : f32
func.func @generic(%x: tensor<10xf32>) -> tensor<10xf32> {
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%x : tensor<10xf32>) {
  ^bb0(%e: f32):
    %i = linalg.index 0 : index
    %twice = arith.addi %i, %i : index
    %int = arith.index_cast %twice : index to i32
    %real = arith.sitofp %int : i32 to f32
    %fma = math.fma %e, %real, %e : f32
    %exp = math.exp %fma : f32
    %less = arith.cmpf olt, %exp, %e : f32
    %least = arith.select %less, %exp, %e : f32
    linalg.yield %least : f32
  } -> tensor<10xf32>
  return %0 : tensor<10xf32>
}

// CHECK-LABEL: func @loops
// CHECK-SAME: mlirpipe.flops = 139 :
func.func @loops(%v: vector<4xf32>, %x: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %c10 = arith.constant 10 : index
  // CHECK: scf.for
  // CHECK: } {mlirpipe.flops = 32 :
  scf.for %i = %c0 to %c10 step %c3 {
    %0 = vector.fma %v, %v, %v : vector<4xf32>
  }
  // CHECK: scf.forall
  // CHECK: } {mlirpipe.flops = 32 :
  scf.forall (%i, %j) in (4, 8) {
    %0 = arith.negf %x : f32
  }
  // CHECK: scf.parallel
  // CHECK: } {mlirpipe.flops = 30 :
  scf.parallel (%i, %j) = (%c0, %c0) to (%c3, %c10) step (%c1, %c1) {
    %0 = arith.negf %x : f32
  }
  // A triangle: 0 + 1 + ... + 9.
  // CHECK: affine.for
  // CHECK: } {mlirpipe.flops = 45 :
  affine.for %i = 0 to 10 {
    affine.for %j = 0 to affine_map<(i) -> (i)>(%i) {
      %0 = arith.negf %x : f32
    }
  }
  return
}

// CHECK-LABEL: func @vectors
// CHECK-SAME: mlirpipe.flops = 68 :
func.func @vectors(%a: vector<2x4xf32>, %b: vector<4x3xf32>, %c: vector<2x3xf32>, %u: vector<2xf32>, %v: vector<3xf32>) {
  %0 = vector.contract {iterator_types = ["parallel", "parallel", "reduction"], indexing_maps = [
    affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>]}
    %a, %b, %c : vector<2x4xf32>, vector<4x3xf32> into vector<2x3xf32>
  %1 = vector.outerproduct %u, %v, %c : vector<2xf32>, vector<3xf32>
  %2 = vector.multi_reduction <add>, %a, %u [1] : vector<2x4xf32> to vector<2xf32>
  return
}

// -----

// CHECK-LABEL: func private @dynamic
// CHECK-SAME: mlirpipe.flops = "128*arg0_dim0"
func.func private @dynamic(%a: tensor<?x8xf32>, %b: tensor<8x8xf32>) -> tensor<?x8xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %a, %c0 : tensor<?x8xf32>
  %empty = tensor.empty(%rows) : tensor<?x8xf32>
  %0 = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x8xf32>) outs(%empty : tensor<?x8xf32>) -> tensor<?x8xf32>
  return %0 : tensor<?x8xf32>
}

// A call puts the caller's sizes into the callee's count.
// CHECK-LABEL: func @caller
// CHECK-SAME: mlirpipe.flops = "128*arg2*arg1_dim0 + 1024"
func.func @caller(%b: tensor<8x8xf32>, %a: tensor<?x8xf32>, %times: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %times step %c1 {
    %0 = func.call @dynamic(%a, %b) : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
  }
  %cast = tensor.cast %b : tensor<8x8xf32> to tensor<?x8xf32>
  %1 = call @dynamic(%cast, %b) : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func private @declares() attributes {mlirpipe.flops = 100}
func.func private @silent()

// CHECK-LABEL: func @declared
// CHECK-SAME: mlirpipe.flops = 123 :
func.func @declared(%x: tensor<64xf32>) {
  call @declares() : () -> ()
  call @silent() {mlirpipe.flops = 20} : () -> ()
  %0 = math.exp %x {mlirpipe.declared, mlirpipe.flops = 3} : tensor<64xf32>
  return
}

// CHECK-LABEL: func @undeclared() {
func.func @undeclared() attributes {mlirpipe.flops = 7} {
  // expected-remark@+1 {{the flop count of 'func.call' is unknown: '@silent' is external and declares no 'mlirpipe.flops'}}
  call @silent() : () -> ()
  return
}

// -----

// CHECK-LABEL: func @recursive() {
// CHECK-NOT: mlirpipe.flops
func.func @recursive() {
  // expected-remark@+1 {{'@recursive' is recursive}}
  call @recursive() : () -> ()
  return
}

// CHECK-LABEL: func @unknowns(
// CHECK-SAME: i1) {
func.func @unknowns(%x: f32, %t: tensor<4xf32>, %c: i1) {
  // expected-remark@+1 {{'tosa.abs' is unknown: mlirpipe has no rule for it}}
  %0 = tosa.abs %t : (tensor<4xf32>) -> tensor<4xf32>
  // expected-remark@+1 {{how often its body runs is only known at run time}}
  scf.if %c {
    %1 = arith.negf %x : f32
  }
  // expected-remark@+1 {{its 'mlirpipe.flops' is not a non-negative integer}}
  %2 = arith.negf %x {mlirpipe.declared, mlirpipe.flops = -1} : f32
  %c0 = arith.constant 0 : index
  // expected-remark@+1 {{its step is zero}}
  scf.for %i = %c0 to %c0 step %c0 {
    %3 = arith.negf %x : f32
  }
  return
}

// expected-remark@+1 {{it has branches between blocks}}
func.func @branches(%x: f32) {
  cf.br ^again
^again:
  %0 = arith.negf %x : f32
  cf.br ^again
}
