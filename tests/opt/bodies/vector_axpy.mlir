// a * x + y, a row at a time, in masked vectors.
func.func @axpy(%a: f32, %x: memref<?x?xf32> {mlirpipe.shape = "[s0, s1]"},
                %y: memref<?x?xf32> {mlirpipe.shape = "[s0, s1]"}) -> memref<?x?xf32>
    attributes {mlirpipe.flops = "2*s0*s1"} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %zero = arith.constant 0.0 : f32
  %rows = memref.dim %x, %c0 : memref<?x?xf32>
  %columns = memref.dim %x, %c1 : memref<?x?xf32>
  %out = memref.alloc(%rows, %columns) : memref<?x?xf32>
  scf.forall (%i) in (%rows) {
    %scale = vector.broadcast %a : f32 to vector<8xf32>
    scf.for %j = %c0 to %columns step %c8 {
      %u = vector.transfer_read %x[%i, %j], %zero : memref<?x?xf32>, vector<8xf32>
      %v = vector.transfer_read %y[%i, %j], %zero : memref<?x?xf32>, vector<8xf32>
      %r = vector.fma %scale, %u, %v : vector<8xf32>
      vector.transfer_write %r, %out[%i, %j] : vector<8xf32>, memref<?x?xf32>
    }
  }
  return %out : memref<?x?xf32>
}
