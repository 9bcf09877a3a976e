"""mlirpipe-opt and the wheel's torch-mlir-opt must agree on the flags that they share."""

import shlex
import subprocess
from pathlib import Path

import pytest
from torch_mlir import _mlir_libs

from mlirpipe.pipeline.registry import upstream_names

ORACLE = Path(_mlir_libs.get_lib_dirs()[0]) / "torch-mlir-opt"

LINALG = """\
#map = affine_map<(i) -> (i)>
func.func private @unused()
func.func @f(%x: tensor<4xf32> loc("x")) -> (tensor<4xf32>, i32) {
  %w = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %0 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]}
      ins(%w : tensor<4xf32>) outs(%x : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    %again = arith.addf %a, %b : f32
    %product = arith.mulf %sum, %again : f32 loc("scope"("op"("model.py":3:4)))
    linalg.yield %product : f32
  } -> tensor<4xf32>
  %one = arith.constant 1 : i32
  %two = arith.addi %one, %one : i32
  return %0, %two : tensor<4xf32>, i32
}
"""
TORCH = """\
func.func @f(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[2,3],f32> {
  %0 = torch.aten.tanh %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[2,3],f32>
  return %0 : !torch.vtensor<[2,3],f32>
}
"""
RESOURCE = """\
func.func @f() -> tensor<2xi32> {
  %0 = arith.constant dense_resource<blob> : tensor<2xi32>
  return %0 : tensor<2xi32>
}
{-# dialect_resources: {builtin: {blob: "0x040000000100000002000000"}} #-}
"""
UNDECLARED = "func.func @g() {\n\treturn %y : i32\n}\n"
INVALID = "func.func @f() -> i32 { return }\n"
CHUNKS = "// -----\n".join([LINALG, UNDECLARED, TORCH])
UNREGISTERED = '"my.op"() {size = 1} : () -> ()\n'


def expecting(comment):
    return f"func.func @g() {{\n  // {comment}\n  return %y : i32\n}}\n"


# Errors about the input are compared too. Those about the command line are worded differently.
SAME_ERRORS = [
    (LINALG, ""),
    ("", ""),
    ("module @a {}\nmodule @b {}", ""),
    (LINALG, "-canonicalize --cse"),
    (LINALG, "--cse -symbol-dce -canonicalize='max-iterations=2 top-down=false'"),
    (LINALG, "--pass-pipeline='builtin.module( func.func(cse, canonicalize{top-down}), inline )'"),
    (LINALG, "-pass-pipeline 'builtin.module(any(cse))'"),
    (LINALG, "-p 'any(cse)'"),
    (LINALG, "--pass-pipeline='builtin.module()'"),
    (LINALG, "--mlir-print-debuginfo"),
    (LINALG, "--mlir-print-debuginfo --mlir-print-local-scope"),
    (LINALG, "--mlir-print-debuginfo --mlir-pretty-debuginfo"),
    (LINALG, "--mlir-print-debuginfo=false --mlir-print-op-generic=true"),
    (LINALG, "--mlir-use-nameloc-as-prefix"),
    (LINALG, "--mlir-print-skip-regions"),
    (LINALG, "--mlir-elide-elementsattrs-if-larger=3"),
    (LINALG, "--mlir-elide-elementsattrs-if-larger 4 -o -"),
    (LINALG, "--cse --verify-each=false --mlir-disable-threading"),
    (LINALG, "--cse --canonicalize --mlir-print-ir-after-all"),
    (LINALG, "--cse --canonicalize --mlir-print-ir-before-all"),
    (LINALG, "--cse --canonicalize --mlir-print-ir-before=cse --mlir-print-ir-after=canonicalize"),
    (LINALG, "--cse --cse --mlir-print-ir-after-all --mlir-print-ir-after-change"),
    (LINALG, "--emit-bytecode"),
    (RESOURCE, ""),
    (RESOURCE, "--emit-bytecode"),
    (RESOURCE, "--mlir-elide-resource-strings-if-larger=4"),
    (TORCH, "--convert-torch-to-linalg --canonicalize"),
    (TORCH, "--torch-backend-to-linalg-on-tensors-backend-pipeline"),
    (TORCH, "--convert-torch-to-tosa --mlir-print-ir-after-all"),
    (TORCH, "--torch-verify-linalg-on-tensors-backend-contract --mlir-print-op-on-diagnostic=0"),
    (UNDECLARED, ""),
    (INVALID, ""),
    (LINALG[:200], ""),
    (UNREGISTERED, "--allow-unregistered-dialect"),
    (CHUNKS, "--split-input-file --cse"),
    (CHUNKS, "--split-input-file --output-split-marker='// cut'"),
    (CHUNKS.replace("// -----", "// cut"), "--split-input-file='// cut'"),
    (expecting("expected-error@+1 {{undeclared SSA}}"), "--verify-diagnostics"),
    (expecting("expected-error @below {{undeclared}}"), "--verify-diagnostics"),
    (expecting("expected-error-re @+1 {{use {{o[[:alpha:]]}} un}}"), "--verify-diagnostics"),
    (expecting("nothing"), "--verify-diagnostics"),
    (expecting("nothing"), "--verify-diagnostics=only-expected"),
]
SAME_OUTPUT = [
    (UNREGISTERED, ""),
    (LINALG, "--cze"),
    (LINALG, "--canonicalize=no-such-option=1"),
    (LINALG, "--canonicalize=max-iterations=many"),
    (LINALG, "--pass-pipeline=cse"),
    (LINALG, "--pass-pipeline='func.func(cse)'"),
    (LINALG, "--pass-pipeline='builtin.module(cse'"),
    (LINALG, "--pass-pipeline='builtin.module(nothing)'"),
    (LINALG, "--pass-pipeline='builtin.module(convert-torch-to-arith)'"),
    (LINALG, "--pass-pipeline='builtin.module()' --cse"),
    (LINALG, "--mlir-elide-elementsattrs-if-larger=-1"),
    (LINALG, "--mlir-print-ir-after=nothing"),
    (LINALG, "--cse --mlir-timing"),
    (LINALG, "second.mlir"),
    (LINALG, "-o"),
    (TORCH, "--torch-finalizing-backend-type-conversion"),
    (expecting("expected-error@+1 {{something else}}"), "--verify-diagnostics"),
    (expecting("expected-error@above {{undeclared}}"), "--verify-diagnostics"),
    (expecting("expected-warning@+1 {{undeclared}}"), "--verify-diagnostics"),
    (expecting("expected-error-re@+1 {{use {{(}}}}"), "--verify-diagnostics"),
    (LINALG + "// expected-remark {{none}}\n", "--verify-diagnostics"),
]


@pytest.mark.parametrize(
    ("source", "flags", "compare_errors"),
    [pytest.param(*case, case in SAME_ERRORS, id=case[1]) for case in SAME_ERRORS + SAME_OUTPUT],
)
def test_same_as_torch_mlir_opt(opt, source, flags, compare_errors):
    ours = opt(source, *shlex.split(flags))
    theirs = subprocess.run([ORACLE, "in.mlir", *shlex.split(flags)], capture_output=True)
    assert (ours.status, ours.out) == (theirs.returncode, theirs.stdout)
    if compare_errors:
        assert ours.err == theirs.stderr.decode()
    else:
        assert ours.err


@pytest.mark.parametrize("source", [LINALG, RESOURCE])
def test_reads_the_bytecode_of_torch_mlir_opt(opt, source):
    text = opt(source, "--mlir-print-debuginfo").out
    bytecode = subprocess.check_output([ORACLE, "in.mlir", "--emit-bytecode"])
    assert opt(bytecode, "--mlir-print-debuginfo", name="in.mlirbc").out == text


def test_has_every_pass_of_torch_mlir_opt():
    listing = subprocess.check_output([ORACLE, "--list-passes"], text=True).splitlines()
    theirs = {line.split()[0].strip("-") for line in listing if line.startswith("  --")}
    assert len(theirs) > 50
    assert theirs <= set(upstream_names())
