// RUN: rm -f %t
// RUN: not mlirpipe-opt %s %plugin --cse --divide-by-zero -o %t 2>&1 | FileCheck %s
// RUN: not test -e %t

// CHECK: Traceback (most recent call last):
// CHECK-NEXT: plugin.py", line {{[0-9]+}}, in divide_by_zero
// CHECK-NEXT: return 1 // 0
// CHECK: python-exception.mlir:[[@LINE+1]]:1: error: pass 'divide-by-zero' raised ZeroDivisionError
module {}
