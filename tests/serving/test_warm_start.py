"""A program that comes from the cache is the one that compiling would have given."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from eager import assert_same, check
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.compiler import variants
from mlirpipe.compiler.records import GRAPH, key_of
from mlirpipe.records.database import Database, TuningRecord


@pytest.fixture
def compiles(program_cache, monkeypatch):
    """The graphs that the cache did not have."""
    graphs, build_program = [], variants.build_program

    def counted(graph, compiler):
        graphs.append(graph)
        return build_program(graph, compiler)

    monkeypatch.setattr(variants, "build_program", counted)
    return graphs


class Everything(nn.Module):
    """Packed and plain weights, a weight for PyTorch, a folded table, state and a branch."""

    def __init__(self):
        super().__init__()
        self.dense, self.shape = nn.Linear(8, 24), nn.Parameter(torch.rand(2, 24) + 1)
        self.register_buffer("total", torch.zeros(24))
        self.register_buffer("table", torch.randn(24))

    def forward(self, x):
        y = self.dense(x) + self.table.cos()
        self.total += y.sum(0)
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return {"gamma": torch.igamma(self.shape[1], y.abs()), "total": self.total * 1}


@pytest.mark.parametrize("options", [None, {}, {"freeze": True}])
@torch.no_grad()
def test_an_equal_model_is_not_compiled_again(compiles, options):
    original, x = Everything(), torch.randn(3, 8)
    for _ in range(2):
        torch.compiler.reset()
        model, eager = copy.deepcopy(original), copy.deepcopy(original)
        if options is None:
            compiled = mlirpipe.compile(model, (x,))
        else:
            compiled = torch.compile(model, backend="mlirpipe", options=options)
        for scale in (1, -3):
            assert_same(compiled(x * scale), eager(x * scale))
        original.total += 5  # The value of state is no part of a program.
    assert len(compiles) == 1
    assert mlirpipe.summaries()[-1] == mlirpipe.summaries()[-2]


@torch.no_grad()
def test_a_cached_program_has_its_snapshot_and_its_kernels(compiles, tmp_path):
    model, x = Everything(), torch.randn(3, 8)
    first, eager = mlirpipe.compile(model, (x,)), copy.deepcopy(model)
    second = mlirpipe.compile(model, (x,))
    assert len(compiles) == 1
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert [k.ir("scheduled") for k in second.kernels] == [k.ir("scheduled") for k in first.kernels]
    second.save(tmp_path / "model.mlp")
    expected = eager(x)
    assert_same(second(x), expected)
    assert_same(mlirpipe.load(tmp_path / "model.mlp")(x), expected)


def test_values_that_the_compiler_looks_at_are_in_the_key(compiles):
    model, x = nn.Conv2d(32, 32, 3, bias=False), torch.randint(9, (1, 32, 18, 18)).float()
    check(model, x, atol=1e-3, rtol=1e-3)
    model.weight.data.copy_(torch.randint(-3, 4, model.weight.shape))
    check(model, x, atol=0, rtol=0)

    q, mask = torch.randn(1, 1, 5, 8), torch.ones(5, 5, dtype=torch.bool)
    for hidden in ((), (0, 4)):
        mask[hidden] = not hidden
        check(lambda q: F.scaled_dot_product_attention(q, q, q, mask), q)
    assert len(compiles) == 4


def test_numbers_shapes_and_options_are_in_the_key(compiles):
    def scaled(by):
        return lambda x: (x * by, 1 / (x * by))

    x = torch.arange(1, 7).view(2, 3)
    for by in (1, 1.0, 0.0, -0.0):
        check(scaled(by), x)
    check(scaled(1), x.t())
    check(scaled(1), x, options={"exact": True})
    check(scaled(1), x, options={"target": "x86-64-v2"})
    assert len(compiles) == 7
    check(scaled(1.0), x)
    assert len(compiles) == 7


def test_only_a_programs_own_tuning_records_outdate_it(compiles, tmp_path):
    model, x, database = nn.Linear(8, 24), torch.randn(3, 8), tmp_path / "tuning.db"
    Database(database).create()
    options = {"database": database}
    (kernel,) = check(model, x, options=options).kernels
    key = key_of(kernel._use.source, kernel._builder)
    (module,) = check(model, x, options=options)._first.modules
    for expected, kernel_key, name in (
        (1, "another-kernel", "matmul_0"),
        (1, "another-graph", GRAPH),
        (2, key.kernel, "matmul_0"),
        (3, f"{key.kernel} 10..", "matmul_0"),
        (4, module.key, GRAPH),
    ):
        own = key._replace(kernel=kernel_key)
        Database(database).adopt([TuningRecord(own, "", name, {}, "", 1.0, 1.0, True, 0.0)])
        for _ in range(2):
            check(model, x, options=options)
        assert len(compiles) == expected


@pytest.mark.parametrize("dynamo_first", [False, True])
def test_each_entry_point_finds_its_own_program(compiles, dynamo_first):
    def gate(x):
        return x * torch.sigmoid(x)

    x = torch.randn(3, 6)
    for through_dynamo in (dynamo_first, not dynamo_first) * 2:
        torch.compiler.reset()
        if through_dynamo:
            assert_same(torch.compile(gate, backend="mlirpipe")(x), gate(x))
        else:
            check(gate, x)
    assert len(compiles) == 2


def test_tf32_as_the_manual_turns_it_on(compiles, request):
    x, matmul = torch.randn(32, 32), torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    before = mlirpipe.compile(torch.mm, (x, x), target="sm_80")
    matmul.fp32_precision = "tf32"
    after = mlirpipe.compile(torch.mm, (x, x), target="sm_80")
    assert after.kernels[0].schedule != before.kernels[0].schedule
    check(torch.mm, x, x)
    assert_same(torch.compile(lambda x: x @ x, backend="mlirpipe")(x), x @ x)


def test_an_edited_custom_op_is_compiled_again(compiles):
    factors = [2.0]
    with torch.library._scoped_library("warm", "DEF") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * factors[-1], "CompositeImplicitAutograd")
        for factor in (3.0, 5.0):
            factors.append(factor)
            check(lambda x: torch.ops.warm.scale(x), torch.ones(3))


def test_a_damaged_entry_is_compiled_again(compiles, program_cache):
    x = torch.randn(3)
    for _ in range(2):
        check(torch.relu, x)
        for entry in program_cache.iterdir():
            entry.write_bytes(entry.read_bytes()[:-1])
    assert len(compiles) == 2


def test_another_process_finds_the_program(compiles, program_cache):
    script = """if True:
        import torch, mlirpipe
        torch.manual_seed(0)
        model, x = torch.nn.Linear(8, 24), torch.randn(3, 8)
        torch.testing.assert_close(mlirpipe.compile(model, (x,))(x), model(x))
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    exec(script)
    assert not compiles
