"""`eager=` and `torch.compiler.disable` leave exactly their own ops to PyTorch."""

import json

import pytest
import torch
from eager import assert_same, check
from torch import nn
from torch.utils.checkpoint import checkpoint

import mlirpipe
from mlirpipe.cli.main import main
from mlirpipe.errors import InputError


def linears():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).eval()


def fallbacks(compiled):
    return [(op.scope, op.op.split(".")[1]) for op in compiled.summary.fallbacks]


def test_each_selection_has_its_own_program(program_cache, tmp_path):
    model, x = linears(), torch.randn(5, 8)
    for eager, scopes in [((), ""), ("1", "1"), (["0", "2"], "02"), ("1", "1"), ("", "012")]:
        compiled = check(model, x, fallback=True, options={"eager": eager})
        assert fallbacks(compiled) == [(scope, "linear") for scope in scopes]
        assert {s for kernel in compiled.kernels for s in kernel.scopes} == set("012") - set(scopes)
    assert compiled.summary.fallbacks[0].reason == "it is selected by eager=''"
    compiled.save(tmp_path / "model.mlp")
    assert_same(mlirpipe.load(tmp_path / "model.mlp")(x), model(x).detach())


class Attention(nn.Module):
    def forward(self, x):
        mask = torch.ones(6, 6, dtype=torch.bool).tril()
        keys = x[:, :1].repeat_interleave(2, 1)
        return nn.functional.scaled_dot_product_attention(x, keys, keys, mask).flatten(1)


def test_selected_ops_are_not_rewritten():
    model, x = nn.Sequential(Attention(), nn.Dropout(0.5)), torch.randn(3, 2, 6, 8)
    compiled = mlirpipe.compile(model, (x,), eager="*", dynamic_shapes=True)
    assert not compiled.kernels and ("1", "dropout") in fallbacks(compiled)
    results = []
    for each in (compiled, model):
        torch.manual_seed(1)
        results.append(each(x[:2]))
    assert torch.equal(*results)


class Branch(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.slow
def test_a_selected_branch_takes_its_bodies_along():
    model = nn.Sequential(nn.Tanh(), Branch())
    compiled = check(model, torch.randn(5), fallback=True, options={"eager": "1"})
    assert [kernel.scopes for kernel in compiled.kernels] == [("0",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eager": "3"}, "'3' matches no scope"),
        ({"eager": [1]}, "eager takes patterns of scopes"),
        ({"eager": "1", "fallback": False}, "selected by eager='1'"),
    ],
)
def test_a_bad_selection_is_an_error(options, message):
    with pytest.raises(mlirpipe.Error, match=message):
        mlirpipe.compile(linears(), (torch.randn(5, 8),), **options)


def test_linalg_has_no_eager_scopes():
    module = mlirpipe.import_model(linears(), (torch.randn(5, 8),))
    with pytest.raises(InputError, match="eager is for a PyTorch model"):
        mlirpipe.compile(module, eager="1")


class Broken(nn.Linear):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.slow
def test_the_backend_selects_in_both_directions_and_across_graph_breaks():
    model, x = nn.Sequential(*(Broken(8, 8) for _ in range(3))), torch.randn(5, 8)
    (wanted,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    torch._dynamo.reset()
    earlier = mlirpipe.summaries()
    fast = torch.compile(model, backend="mlirpipe", options={"eager": ["1"]})
    torch.testing.assert_close(torch.autograd.grad(fast(x).sum(), model[0].weight)[0], wanted)
    new = [each for each in mlirpipe.summaries() if not any(each is old for old in earlier)]
    records = [op for summary in new for op in summary.records if "mm" in op.op]
    assert {op.scope for op in records if op.reason} == {"1"}
    assert {op.op for op in records if op.reason} == {"aten.addmm.default", "aten.mm.default"}
    assert all(op.reason for op in records if op.scope == "1")


def test_the_command_takes_eager(tmp_path, capsys):
    source = tmp_path / "two.py"
    source.write_text(
        "import torch\ndef make():\n"
        "    return torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ELU()), (torch.randn(5),)\n"
    )
    output = ["-o", str(tmp_path / "two.mlp"), "--json"]
    assert main(["compile", f"{source}:make", "--eager", "1", *output]) == 0
    assert [op["scope"] for op in json.loads(capsys.readouterr().out)["summary"]["fallbacks"]] == [
        "1"
    ]


class Outer(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inner, self.middle = nn.Tanh(), wrap(Outer.work)

    def work(self, x):
        return self.inner(x.sin())

    def forward(self, x):
        x = x.exp()
        x[0] += 1  # A write to a view, for which the graph is traced a second time.
        return self.middle(self, x).cos()


@pytest.mark.parametrize(
    ("wrap", "wanted"),
    [
        (torch.compiler.disable, ["sin", "tanh"]),
        (lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False), []),
        (
            lambda f: lambda *a: checkpoint(torch.compiler.disable(f), *a, use_reentrant=False),
            ["sin", "tanh"],
        ),
    ],
    ids=["the user's", "torch's own", "inside torch's own"],
)
def test_disable_is_honoured_where_the_user_wrote_it(wrap, wanted):
    compiled = check(Outer(wrap), torch.randn(5), fallback=True)
    assert [op for _, op in fallbacks(compiled)] == wanted
    assert all("torch.compiler.disable" in op.reason for op in compiled.summary.fallbacks)


def test_a_disabled_layer_is_not_served_its_compiled_program(program_cache):
    model, x = linears(), torch.randn(5, 8)
    check(model, x)
    model[1].forward = torch.compiler.disable(model[1].forward)
    model[2] = torch.compiler.disable(model[2])
    compiled = check(model, x, fallback=True)
    assert len(fallbacks(compiled)) == 2 and [k.scopes for k in compiled.kernels] == [("0",)]
