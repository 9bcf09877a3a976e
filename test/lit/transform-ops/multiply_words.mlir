// RUN: mlirpipe-opt %s --mlirpipe-fuse --mlirpipe-outline-kernels --transform-interpreter \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// Two rows by one vector: each step of the loop over K is one word, and a dot for each row.
// CHECK-LABEL: func @matmul(
// CHECK: scf.for
// CHECK-COUNT-2: llvm.call_intrinsic "llvm.x86.avx512.vpdpbusd.512"
// CHECK-NOT: llvm.call_intrinsic
// CHECK: scf.yield
func.func @main(%x: tensor<2x64xi8>, %w: tensor<64x16xi8> {mlirpipe.constant}) -> tensor<2x16xi32> {
  %zero = arith.constant dense<0> : tensor<2x16xi32>
  %0 = linalg.matmul ins(%x, %w : tensor<2x64xi8>, tensor<64x16xi8>)
    outs(%zero : tensor<2x16xi32>) -> tensor<2x16xi32>
  return %0 : tensor<2x16xi32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel, sym_name = "matmul"} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack_words"(%kernel) {dots = true} : (!transform.any_op) -> ()
    "mlirpipe.hoist_constants"(%kernel) : (!transform.any_op) -> ()
    %tile = transform.structured.match attributes {mlirpipe.stage = "result"} in %kernel
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.multiply_words"(%tile) {instruction = "vnni512", lanes = 16} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

// Two strips of rows by two vectors. Their sums pass through memory to a loop over the rows.
// CHECK-LABEL: func @matmul(
// CHECK-COUNT-4: x86.amx.tile_zero : !x86.amx.tile<12x16xi32>
// CHECK: scf.for
// CHECK-COUNT-2: x86.amx.tile_load {{.*}} into !x86.amx.tile<12x64xi8>
// CHECK-COUNT-2: x86.amx.tile_load {{.*}} into !x86.amx.tile<16x64xi8>
// CHECK-COUNT-4: x86.amx.tile_muli
// CHECK: scf.yield
// CHECK-COUNT-4: x86.amx.tile_store
// CHECK: scf.for
// CHECK-COUNT-2: vector.store
func.func @main(%x: tensor<24x128xi8>, %w: tensor<128x32xi8> {mlirpipe.constant}) -> tensor<24x32xi32> {
  %zero = arith.constant dense<0> : tensor<24x32xi32>
  %0 = linalg.matmul ins(%x, %w : tensor<24x128xi8>, tensor<128x32xi8>)
    outs(%zero : tensor<24x32xi32>) -> tensor<24x32xi32>
  return %0 : tensor<24x32xi32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel, sym_name = "matmul"} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack_words"(%kernel) {dots = true} : (!transform.any_op) -> ()
    "mlirpipe.hoist_constants"(%kernel) : (!transform.any_op) -> ()
    %tile = transform.structured.match attributes {mlirpipe.stage = "result"} in %kernel
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.multiply_words"(%tile) {instruction = "amx-int8", lanes = 16} : (!transform.any_op) -> ()
    transform.yield
  }
}

// -----

func.func @main(%x: tensor<40x128xi8>, %w: tensor<128x32xi8> {mlirpipe.constant}) -> tensor<40x32xi32> {
  %zero = arith.constant dense<0> : tensor<40x32xi32>
  %0 = linalg.matmul ins(%x, %w : tensor<40x128xi8>, tensor<128x32xi8>)
    outs(%zero : tensor<40x32xi32>) -> tensor<40x32xi32>
  return %0 : tensor<40x32xi32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernel = transform.structured.match attributes {mlirpipe.kernel, sym_name = "matmul"} in %root
      : (!transform.any_op) -> !transform.any_op
    "mlirpipe.pack_words"(%kernel) {dots = true} : (!transform.any_op) -> ()
    %tile = transform.structured.match attributes {mlirpipe.stage = "result"} in %kernel
      : (!transform.any_op) -> !transform.any_op
    // expected-error@+1 {{amx-int8 takes up to 32 rows}}
    "mlirpipe.multiply_words"(%tile) {instruction = "amx-int8", lanes = 16} : (!transform.any_op) -> ()
    transform.yield
  }
}
