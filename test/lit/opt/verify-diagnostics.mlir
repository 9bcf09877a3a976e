// RUN: mlirpipe-opt %s %plugin --complain --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func private @gets_a_remark
// expected-remark@+1 {{all is well}}
func.func private @gets_a_remark() attributes {remark = "all is well"}

// expected-remark @below {{first}}
// expected-warning-re @below {{{{[0-9]+}} of {{.*}}s}}
func.func private @below() attributes {remark = "first", warning = "12 of these ops"}

func.func private @above() attributes {warning = "look up"}
// expected-warning @above {{look up}}

// -----

// CHECK-NOT: @python_error
func.func private @python_error() attributes {error = "no good"} // expected-error {{no good}}

// -----

func.func @parser_error(%x: i32) -> f32 { // expected-note {{prior use here}}
  return %x : f32
  // expected-error@-1 {{expects different type than prior uses}}
}

// -----

// CHECK-LABEL: func private @after_the_failures
func.func private @after_the_failures()
