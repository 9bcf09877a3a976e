"""What stock Torch-MLIR writes is read by mlirpipe-opt, and compiles to eager's numbers."""

import re
import struct
from functools import partial

import pytest
import torch
from eager import assert_same, poisoned
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention
from torch_mlir import fx

from mlirpipe.compiler import targets
from mlirpipe.compiler.module import compile_module
from mlirpipe.mlir.context import new_context
from mlirpipe.mlir.parsing import parse_module


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def cnn():
    stem = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    pools = [nn.AvgPool2d(2, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*stem, nn.Conv2d(4, 4, 3, groups=4), *pools, nn.Linear(4, 3))


def heads(*sizes):
    return [torch.randn(2, 3, *size) for size in sizes]


def mask_that_hides_a_row():
    mask = torch.rand(2, 3, 5, 7) > 0.3
    mask[0, 1, 2] = False
    return mask


def scans(x, counts):
    return x.cumsum(0), x.cumsum(2) * 2, x.cumprod(1), counts.cumsum(0)


CASES = {
    "cnn": lambda: (cnn(), [torch.randn(2, 3, 11, 9)]),
    "embedding": lambda: (nn.Embedding(7, 5), [torch.tensor([[1, 0, 6]])]),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16), [torch.randn(5, 2, 8)]),
    "scans": lambda: (Function(scans), [torch.randn(3, 1, 37), torch.randint(9, (11,))]),
    "whole causal attention": lambda: (
        Function(partial(attention, is_causal=True)),
        heads((5, 4), (5, 4), (5, 4)),
    ),
    "whole masked attention": lambda: (
        Function(attention),
        [*heads((5, 4), (7, 4), (7, 6)), mask_that_hides_a_row()],
    ),
}


def run(text, inputs, like, target="cpu"):
    target = targets.resolve(target, emulate=target != "cpu")
    plan = compile_module(parse_module(text, "stock.mlir", new_context()), {}, target).plan
    with poisoned():
        outputs = [torch.empty(each.shape, dtype=each.dtype) for each in like]
    target.executor(plan).run(inputs, outputs)
    return outputs


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", CASES)
def test_it_runs_with_eagers_numbers(name):
    model, inputs = CASES[name]()
    options = {"decomposition_table": {}} if name.startswith("whole") else {}
    text = str(
        fx.export_and_import(model.eval(), *inputs, output_type="linalg-on-tensors", **options)
    )
    assert ("tm_tensor" in text) == name.startswith(("whole", "scans"))
    with torch.no_grad():
        expected = model(*inputs)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    for target in ("cpu", "sm_80") if name == "scans" else ("cpu",):
        assert_same(run(text, inputs, expected, target), expected)


EXCLUSIVE_SCAN = """
func.func @main(%x: tensor<5xi32>, %start: tensor<i32>) -> tensor<5xi32> {
  %empty = tensor.empty() : tensor<5xi32>
  %r:2 = tm_tensor.scan dimension(0) inclusive(false) ins(%x : tensor<5xi32>)
      outs(%empty, %start : tensor<5xi32>, tensor<i32>) {
  ^bb0(%total: i32, %item: i32):
    %next = arith.subi %total, %item : i32
    tm_tensor.yield %next : i32
  } -> tensor<5xi32>, tensor<i32>
  return %r#0 : tensor<5xi32>
}"""


def test_an_exclusive_scan_starts_from_its_accumulator():
    x, start = torch.arange(1, 6, dtype=torch.int32), torch.tensor(100, dtype=torch.int32)
    assert run(EXCLUSIVE_SCAN, [x, start], [x])[0].tolist() == [100, 99, 97, 94, 90]


def test_torch_c_and_tm_tensor_parse(opt):
    source = "func.func @f(%x: !torch.int) -> i64 {\n %0 = torch_c.to_i64 %x\n return %0 : i64\n}"
    assert b"torch_c.to_i64 %arg0" in opt(source).out
    assert b"tm_tensor.scan dimension(0)" in opt(EXCLUSIVE_SCAN).out


FLOATS = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("form", ["dense<[0.1, -0.2]>", "dense<0.1>", "dense_resource<blob>"])
def test_a_global_of_floats_is_emitted_bit_for_bit(form, dtype, opt):
    numbers = torch.tensor([0.1, 0.1 if form == "dense<0.1>" else -0.2], dtype=FLOATS[dtype])
    blob = struct.pack("<I", 8) + numbers.view(torch.uint8).numpy().tobytes()
    resources = f'{{-# dialect_resources: {{ builtin: {{ blob: "0x{blob.hex()}" }} }} #-}}'
    memory = f"""
    memref.global constant @table : memref<2x{dtype}> = {form}
    memref.global constant @one : memref<{dtype}> = dense<0.1>
    {resources}"""
    printed = opt(memory, "--finalize-memref-to-llvm", "--emit=llvm").out.decode()
    first, second = numbers.view(getattr(torch, f"int{numbers.element_size() * 8}")).tolist()
    assert list(map(int, re.findall(r"i\d+ (-?\d+)", printed)[:3])) == [first, second, first]
    tensors = f"""
    func.func @f() -> tensor<2x{dtype}> {{
      %0 = arith.constant {form} : tensor<2x{dtype}>
      return %0 : tensor<2x{dtype}>
    }}
    {resources}"""
    assert opt(tensors, "--emit=asm").status == 0
