// A failed chunk is reported with the file's own line numbers, and the others still run.
// RUN: not mlirpipe-opt %s --split-input-file 2> %t.err | FileCheck %s
// RUN: FileCheck %s --check-prefix=ERROR --strict-whitespace < %t.err

// CHECK: func private @first
func.func private @first()

// -----

func.func @broken() {
  // ERROR: errors.mlir:[[@LINE+3]]:10: error: use of undeclared SSA value name
  // ERROR-NEXT: {{^}}  return %missing : i32
  // ERROR-NEXT: {{^}}         ^
  return %missing : i32
}

// -----

// CHECK: func private @last
func.func private @last()
