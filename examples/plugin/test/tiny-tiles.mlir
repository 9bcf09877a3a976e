// RUN: mlirpipe-opt %s %plugin --mlirpipe-fuse --mlirpipe-outline-kernels --tiny-tiles --run \
// RUN:   --mlir-print-ir-after=tiny-tiles 2>%t | FileCheck %s
// RUN: FileCheck %s --check-prefix=IR < %t

// IR: scf.forall
// IR: tiny_tiles.label = "tiles"
func.func @product(%a: tensor<3x2xf32>, %b: tensor<2x9xf32>) -> tensor<3x9xf32> {
  %zeros = arith.constant dense<0.0> : tensor<3x9xf32>
  %c = linalg.matmul ins(%a, %b : tensor<3x2xf32>, tensor<2x9xf32>)
    outs(%zeros : tensor<3x9xf32>) -> tensor<3x9xf32>
  return %c : tensor<3x9xf32>
}

// The last row and the last column are left over from the tiles.
// CHECK: [1, 2, 3, 4, 5, 6, 7, 8, 9],
// CHECK-NEXT: [10, 10, 10, 10, 10, 10, 10, 10, 10],
// CHECK-NEXT: [12, 14, 16, 18, 20, 22, 24, 26, 28]
func.func @main() {
  %a = arith.constant dense<[[1., 0.], [0., 1.], [2., 1.]]> : tensor<3x2xf32>
  %b = arith.constant dense<[[1., 2., 3., 4., 5., 6., 7., 8., 9.],
                             [10., 10., 10., 10., 10., 10., 10., 10., 10.]]> : tensor<2x9xf32>
  %c = call @product(%a, %b) : (tensor<3x2xf32>, tensor<2x9xf32>) -> tensor<3x9xf32>
  %any = tensor.cast %c : tensor<3x9xf32> to tensor<*xf32>
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()
  return
}

func.func private @printMemrefF32(tensor<*xf32>)
