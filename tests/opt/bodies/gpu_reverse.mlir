// Reverses each row through shared memory, and scales it.
!shared = memref<32xf32, #gpu.address_space<workgroup>>
func.func @reverse(%x: memref<?x32xf32>, %scale: f32) -> memref<?x32xf32>
    attributes {mlirpipe.flops = "32*s0"} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c31 = arith.constant 31 : index
  %c32 = arith.constant 32 : index
  %rows = memref.dim %x, %c0 : memref<?x32xf32>
  %out = memref.alloc(%rows) : memref<?x32xf32>
  gpu.launch blocks(%row, %by, %bz) in (%gx = %rows, %gy = %c1, %gz = %c1)
             threads(%lane, %ty, %tz) in (%sx = %c32, %sy = %c1, %sz = %c1) {
    %line = memref.alloc() : !shared
    %own = memref.load %x[%row, %lane] : memref<?x32xf32>
    memref.store %own, %line[%lane] : !shared
    gpu.barrier
    %mirror = arith.subi %c31, %lane : index
    %other = memref.load %line[%mirror] : !shared
    %scaled = arith.mulf %other, %scale : f32
    memref.store %scaled, %out[%row, %lane] : memref<?x32xf32>
    gpu.terminator
  }
  return %out : memref<?x32xf32>
}
