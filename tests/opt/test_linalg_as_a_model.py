"""`mlirpipe.compile` of a module of linalg, or of its path."""

import pytest
import torch
from eager import assert_same, poisoned
from torch_mlir import ir

import mlirpipe
from mlirpipe.errors import InputError
from mlirpipe.mlir.context import new_context

LINALG = """
func.func @f(%a: tensor<5x7xf32>, %b: tensor<7x19xf32> {mlirpipe.constant},
             %c: tensor<5x19xf32>) -> tensor<5x19xf32> {
  %0 = linalg.matmul ins(%a, %b : tensor<5x7xf32>, tensor<7x19xf32>)
                     outs(%c : tensor<5x19xf32>) -> tensor<5x19xf32>
  return %0 : tensor<5x19xf32>
}"""


def operands():
    return torch.randn(5, 7), torch.randn(7, 19), torch.randn(5, 19)


def assert_right(compiled, a, b, c):
    expected = a @ b + c
    with poisoned():
        assert_same(compiled(a, b, c), expected)


@pytest.fixture
def module():
    return ir.Module.parse(LINALG, new_context())


@pytest.mark.parametrize("form", ["module", "text", "bytecode"])
def test_each_form_runs_on_its_own_examples(form, module, tmp_path):
    text, bytecode, before = tmp_path / "é.mlir", tmp_path / "f.mlirbc", str(module)
    text.write_text(LINALG)
    with bytecode.open("wb") as file:
        module.operation.write_bytecode(file)
    compiled = mlirpipe.compile({"module": module, "text": str(text), "bytecode": bytecode}[form])
    assert_right(compiled, *compiled.example_inputs()[0])
    assert compiled.kernels[0].flops >= 2 * 5 * 7 * 19
    assert str(module) == before


def test_a_constant_is_packed_again_when_it_changes(module, tmp_path):
    a, b, c = operands()
    compiled = mlirpipe.compile(module, (a, b, c))
    assert_right(compiled, a, b, c)
    assert_right(compiled, a, b.mul_(2), c)
    assert_right(compiled, *operands())
    assert compiled.profile(a, b, c).total.flops >= 2 * 5 * 7 * 19
    compiled.save(tmp_path / "f.mlp")
    assert_right(mlirpipe.load(tmp_path / "f.mlp"), *operands())


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_write_that_no_version_counts_is_seen(is_inference, module):
    with torch.inference_mode(is_inference):
        a, b, c = operands()
        compiled = mlirpipe.compile(module, (a, b, c))
        b.data.mul_(2)
        assert_right(compiled, a, b, c)


def test_it_runs_in_the_emulator(module):
    assert_right(mlirpipe.compile(module, target="sm_80", emulate=True), *operands())


def test_bad_input_is_named(module, tmp_path):
    a, b, c = operands()
    with pytest.raises(InputError, match=r"takes the tensors .*5, ?7.*, not .*7, ?5"):
        mlirpipe.compile(module, (a.T, b, c))
    with pytest.raises(InputError, match="no keyword"):
        mlirpipe.compile(module, (a, b), {"c": c})
    with pytest.raises(InputError, match=r"cannot read .*missing\.mlir"):
        mlirpipe.compile(tmp_path / "missing.mlir")
    (tmp_path / "cut.mlir").write_text(LINALG[:150])
    with pytest.raises(mlirpipe.Error, match=r"cut\.mlir"):
        mlirpipe.compile(tmp_path / "cut.mlir")
