"""`mlirpipe.import_model`: linalg with scopes, and weights as arguments."""

import inspect

import pytest
import sympy
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode
from torch_mlir import ir

import mlirpipe
from mlirpipe.mlir.context import body, new_context, walk
from mlirpipe.mlir.locations import origin_of


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(6, 6), nn.ReLU())

    def forward(self, x):
        return self.block(self.block(x)).sin()


def computing_ops(module):
    ops = body(body(module).operations[0]).operations
    return [op.operation for op in ops if op.operation.name.startswith("linalg.")]


def weight_names(module):
    marks = body(module).operations[0].attributes["arg_attrs"]
    return [mark["mlirpipe.name"].value if "mlirpipe.name" in mark else None for mark in marks]


def small_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    return transformers.ResNetModel(config).eval(), torch.randn(1, 3, 37, 41)


def small_bert():
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 40}
    config = transformers.BertConfig(num_hidden_layers=2, vocab_size=50, **sizes)
    return transformers.BertModel(config).eval(), torch.randint(50, (2, 9))


def test_a_module_called_twice_is_told_apart():
    module = mlirpipe.import_model(Twice(), (torch.randn(3, 6),))
    assert [origin_of(op).scope for op in walk(module, "linalg.matmul")] == ["block.0", "block.0@1"]
    assert weight_names(module) == [None, "block.0.weight", "block.0.bias"]


def test_an_op_has_its_aten_name_and_the_users_line():
    module = mlirpipe.import_model(Twice(), (torch.randn(3, 6),))
    line = inspect.getsourcelines(Twice.forward)[1] + 1
    assert origin_of(walk(module, "math.sin")[0])[:4] == ("", "aten.sin.default", __file__, line)
    assert origin_of(walk(module, "linalg.matmul")[0])[1:4] == (
        "aten.linear.default",
        __file__,
        line,
    )


def test_a_function_has_lines_and_the_scopes_of_the_module_that_it_calls():
    model = Twice()

    def function(x):
        return model(x).cos()

    module = mlirpipe.import_model(function, (torch.randn(3, 6),))
    assert origin_of(walk(module, "math.cos")[0]).line == function.__code__.co_firstlineno + 1
    assert origin_of(walk(module, "linalg.matmul")[0]).scope == "block.0"


def test_odd_names_survive_printing():
    name = 'say "héllo" <script>\\'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    text = mlirpipe.import_model(model, (torch.randn(2, 4),)).operation.get_asm(
        enable_debug_info=True
    )
    module = ir.Module.parse(text, new_context())
    assert origin_of(walk(module, "linalg.matmul")[0]).scope == name
    assert f"{name}.weight" in weight_names(module)


@pytest.mark.parametrize("build", [small_resnet, small_bert])
def test_every_op_has_a_scope_and_contraction_flops_are_torchs(build):
    model, x = build()
    module = mlirpipe.import_model(model, (x,))
    scopes = dict(model.named_modules())
    assert all(origin_of(op).scope in scopes for op in computing_ops(module))

    contractions = [op for op in computing_ops(module) if "matmul" in op.name or "conv" in op.name]
    math_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with FlopCounterMode(display=False) as counter, math_attention:
        model(x)
    assert sum(map(mlirpipe.count_flops, contractions)) == counter.get_total_flops()


def test_a_constant_causal_mask_is_not_stored():
    def attend(q):
        mask = torch.ones(300, 300, dtype=torch.bool).tril()
        return nn.functional.scaled_dot_product_attention(q, q, q, mask)

    module = mlirpipe.import_model(attend, (torch.randn(1, 2, 300, 4),))
    assert len(body(module).operations[0].arguments) == 1


def test_dynamic_shapes_give_symbolic_flops():
    def product(left, *, right):
        return left @ right

    shapes = {"left": {0: Dim("rows")}, "right": None}
    inputs = (torch.randn(3, 8),), {"right": torch.randn(8, 5)}
    flops = mlirpipe.count_flops(mlirpipe.import_model(product, *inputs, dynamic_shapes=shapes))
    assert isinstance(flops, sympy.Expr)
    assert flops.subs(*flops.free_symbols, 11) == 2 * 11 * 8 * 5


def test_two_dynamic_sizes_survive_being_merged():
    shapes = ({0: Dim("batch"), 1: Dim("tokens")},)
    model = nn.Linear(8, 5, bias=False)
    module = mlirpipe.import_model(model, (torch.randn(2, 3, 8),), dynamic_shapes=shapes)
    flops = mlirpipe.count_flops(module)
    assert flops.subs(zip(flops.free_symbols, (7, 11), strict=True)) == 2 * 7 * 11 * 8 * 5


def test_an_exported_program_keeps_its_dynamic_shapes_and_scopes():
    program = torch.export.export(Twice(), (torch.randn(3, 6),), dynamic_shapes=({0: Dim("rows")},))
    module = mlirpipe.import_model(program)
    assert "tensor<?x6xf32>" in str(module)
    assert origin_of(walk(module, "linalg.matmul")[1]).scope == "block.0@1"


def test_an_op_with_no_linalg_form_is_named():
    with pytest.raises(
        mlirpipe.Error, match=r"aten.lgamma.default in the model itself at .*test_import"
    ):
        mlirpipe.import_model(lambda x: x.lgamma(), (torch.rand(3),))
