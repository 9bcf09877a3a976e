// RUN: mlirpipe-opt %s --mlirpipe-prepare-buffers | FileCheck %s

// CHECK: func @main(%arg0: tensor<4xf32> {bufferization.writable = false, mlirpipe.constant}, %arg1: f32)
func.func @main(%x: tensor<4xf32> {mlirpipe.constant}, %y: f32) {
  return
}
