// RUN: mlirpipe-opt %s --mlirpipe-cpu-check-lowered --verify-diagnostics

llvm.func @main() {
  // expected-error@+1 {{'arith.constant' could not be lowered for the CPU}}
  %0 = arith.constant 1 : i32
  llvm.return
}
