// RUN: mlirpipe-opt %s --mlirpipe-to-cpu --split-input-file --verify-diagnostics
// RUN: mlirpipe-opt %s --mlirpipe-to-gpu --split-input-file --verify-diagnostics

// expected-error@+1 {{cannot compile @f: tensor<*xf32> is not a ranked tensor}}
func.func @f(%x: tensor<*xf32>) {
  return
}

// -----

// expected-error@+1 {{memref<4xf32> is not a ranked tensor}}
func.func @f(%x: memref<4xf32>) {
  return
}

// -----

// expected-error@+1 {{tensor<0xf32> has no elements}}
func.func @f(%x: tensor<0xf32>) {
  return
}

// -----

// expected-error@+1 {{the type complex<f32> is not supported}}
func.func @f(%x: tensor<4xcomplex<f32>>) {
  return
}

// -----

// expected-error@+1 {{tensors of index are not supported: use i64}}
func.func @f(%x: tensor<4xindex>) {
  return
}

// -----

// expected-error@+1 {{tensors with an encoding are not supported}}
func.func @f(%x: tensor<4xf32, "special">) {
  return
}

// -----

// expected-error@+1 {{it has more than one block}}
func.func @f() {
  cf.br ^next
^next:
  return
}

// -----

module {
  // expected-error@+1 {{cannot compile the functions of a nested module}}
  module {
    func.func private @f()
  }
}

// -----

func.func private @external()
func.func @f() {
  // expected-error@+1 {{only calls that can be inlined are supported}}
  call @external() : () -> ()
  return
}

// -----

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@+1 {{cannot compile tosa.abs: this op is not supported}}
  %0 = tosa.abs %x : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @f(%x: tensor<4xf32>, %at: tensor<2x1xi64>) -> tensor<2x1xf32> {
  // expected-error@+1 {{cannot compile tensor.gather}}
  %0 = tensor.gather %x[%at] gather_dims([0]) : (tensor<4xf32>, tensor<2x1xi64>) -> tensor<2x1xf32>
  return %0 : tensor<2x1xf32>
}

// -----

func.func @f() -> tensor<4xf32> {
  // expected-error@+1 {{its elements have been elided}}
  %0 = arith.constant dense_resource<__elided__> : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @f() -> tensor<4xf32> {
  // expected-error@+1 {{only dense constants are supported}}
  %0 = arith.constant sparse<[[1]], [2.0]> : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @f(%x: tensor<8xf32>, %n: index) -> tensor<8xf32> {
  // expected-error@+1 {{cannot compile tensor.extract_slice: a size or a stride that depends on data is not supported}}
  %0 = tensor.extract_slice %x[0] [%n] [1] : tensor<8xf32> to tensor<?xf32>
  %1 = tensor.insert_slice %0 into %x[1] [%n] [1] : tensor<?xf32> into tensor<8xf32>
  return %1 : tensor<8xf32>
}
