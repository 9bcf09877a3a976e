// RUN: split-file %s %t
// RUN: mlirpipe-opt %t/tensors.mlir --mlirpipe-to-cpu --run | FileCheck %t/tensors.mlir
// RUN: mlirpipe-opt %t/buffers.mlir --convert-linalg-to-loops --run=start | FileCheck %t/buffers.mlir
// RUN: mlirpipe-opt %t/errors.mlir --run --split-input-file --verify-diagnostics=only-expected
// RUN: not mlirpipe-opt %t/stops.mlir --run --split-input-file 2>&1 | FileCheck %t/stops.mlir

//--- tensors.mlir
func.func private @scaled_sums(%x: tensor<?x3xf32>, %scale: f32) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x3xf32>
  %empty = tensor.empty(%rows) : tensor<?xf32>
  %start = linalg.fill ins(%scale : f32) outs(%empty : tensor<?xf32>) -> tensor<?xf32>
  %sums = linalg.reduce {arith.addf} ins(%x : tensor<?x3xf32>) outs(%start : tensor<?xf32>) dimensions = [1]
  return %sums : tensor<?xf32>
}

func.func @negated(%x: tensor<2xi32>) -> tensor<2xi32> {
  %zeros = arith.constant dense<0> : tensor<2xi32>
  %0 = arith.subi %zeros, %x : tensor<2xi32>
  return %0 : tensor<2xi32>
}

func.func @main() {
  %x = arith.constant dense<[[1., 2., 3.], [4., 5., 6.]]> : tensor<2x3xf32>
  %half = arith.constant 0.5 : f32
  %rows = tensor.cast %x : tensor<2x3xf32> to tensor<?x3xf32>
  %sums = call @scaled_sums(%rows, %half) : (tensor<?x3xf32>, f32) -> tensor<?xf32>
  %any = tensor.cast %sums : tensor<?xf32> to tensor<*xf32>
  // CHECK: rank = 1 offset = 0 sizes = [2] strides = [1] data =
  // CHECK-NEXT: [6.5, 15.5]
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()

  %numbers = arith.constant dense<[1, 2, 3, 4]> : tensor<4xi32>
  %odd = tensor.extract_slice %numbers[0] [2] [2] : tensor<4xi32> to tensor<2xi32>
  %negated = call @negated(%odd) : (tensor<2xi32>) -> tensor<2xi32>
  %integers = tensor.cast %negated : tensor<2xi32> to tensor<*xi32>
  // CHECK: [-1, -3]
  call @printMemrefI32(%integers) : (tensor<*xi32>) -> ()
  return
}

func.func private @printMemrefF32(tensor<*xf32>)
func.func private @printMemrefI32(tensor<*xi32>) attributes {llvm.emit_c_interface}

//--- buffers.mlir
func.func @start() {
  %c0 = arith.constant 0 : index
  %value = arith.constant 1.5 : bf16
  %buffer = memref.alloc() : memref<2x2xbf16>
  linalg.fill ins(%value : bf16) outs(%buffer : memref<2x2xbf16>)
  %row = vector.load %buffer[%c0, %c0] : memref<2x2xbf16>, vector<2xbf16>
  // CHECK: ( 1.5, 1.5 )
  vector.print %row : vector<2xbf16>
  %square = arith.constant dense<[[0.1, -2.0], [1.0e10, 4.0]]> : vector<2x2xf32>
  // CHECK-NEXT: ( ( 0.1, -2 ), ( 1e+10, 4 ) )
  vector.print %square : vector<2x2xf32>
  // CHECK-NEXT: 0
  vector.print %c0 : index
  // CHECK-NEXT: done
  vector.print str "done\n"
  return
}

//--- errors.mlir
// expected-error@below {{'@main' must take and return nothing}}
func.func @main(%x: f32) {
  return
}

// -----

func.func @sum(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %0 = arith.addf %x, %y : tensor<?xf32>
  return %0 : tensor<?xf32>
}

func.func @main() {
  %two = arith.constant dense<1.0> : tensor<2xf32>
  %three = arith.constant dense<1.0> : tensor<3xf32>
  %x = tensor.cast %two : tensor<2xf32> to tensor<?xf32>
  %y = tensor.cast %three : tensor<3xf32> to tensor<?xf32>
  // expected-error@below {{the operands' shapes do not fit each other}}
  %0 = call @sum(%x, %y) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return
}

//--- stops.mlir
// CHECK: error: '@main' stopped with SIGABRT: it is false
func.func @main() {
  %false = arith.constant false
  cf.assert %false, "it is false"
  return
}

// -----

// CHECK: error: '@main' stopped with {{.*}}nowhere
func.func private @nowhere()
func.func @main() {
  call @nowhere() : () -> ()
  return
}

// -----

// CHECK: error: there is no function '@main' to run
module {}
