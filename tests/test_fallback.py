"""What PyTorch runs between compiled parts, and the summary that says so."""

import json

import pytest
import torch
from eager import assert_same, check
from torch import nn

import mlirpipe
from mlirpipe.compiler import subgraph_compiler
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.locations import LocatedError, origin_of


@torch.library.custom_op("mlirpipe_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@torch.library.custom_op("mlirpipe_tests::shorter_than_promised", mutates_args=[])
def shorter_than_promised(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


shorter_than_promised.register_fake(lambda x: torch.empty_like(x))


class Gamma(nn.Module):
    def forward(self, x):
        return x.lgamma()


def model_with_a_gap():
    middle = nn.Sequential(nn.Softplus(), Gamma())
    return nn.Sequential(nn.Linear(8, 16), middle, nn.Linear(16, 4))


def test_the_summary_accounts_for_every_op():
    summary = check(model_with_a_gap(), torch.randn(5, 8), fallback=True).summary
    assert summary.num_delegated_subgraphs == 2
    assert (summary.num_delegated_nodes, summary.num_non_delegated_nodes) == (3, 1)
    assert 0.95 < summary.delegated_flop_share < 1

    (fallback,) = summary.fallbacks
    assert (fallback.op, fallback.scope) == ("aten.lgamma.default", "1.1")
    assert fallback.source == f"{__file__}:{Gamma.forward.__code__.co_firstlineno + 1}"
    assert "no lowering" in fallback.reason
    assert str(fallback) in str(summary)

    linear = summary.by_operator()["aten.linear.default"]
    assert (linear.delegated, linear.delegated_flops) == (2, 5 * (17 * 16 + 33 * 4))
    assert list(summary.by_scope()) == ["0", "1.0", "1.1", "2"]
    assert summary.by_scope(1)["1"].non_delegated == summary.by_scope(1)["1"].delegated == 1
    assert json.loads(json.dumps(summary.to_dict()))["fallbacks"][0]["flops"] is None
    assert summary.to_dataframe()["non_delegated"].sum() == 1
    assert mlirpipe.summaries()[-1] is summary


def test_a_matmul_left_to_cublas_is_shown():
    pipeline = mlirpipe.Pipeline("mlirpipe-to-gpu{cublas=always}")
    model, x = nn.Sequential(nn.Linear(32, 16, bias=False)), torch.randn(8, 32)
    summary = mlirpipe.compile(model, (x,), target="sm_80", emulate=True, pipeline=pipeline).summary
    assert summary.to_dict()["library_calls"] == [{"scope": "0", "flops": 2 * 8 * 32 * 16}]
    assert "cuBLAS: 1 matmul" in str(summary)


def test_no_fallback_lists_every_op():
    model = nn.Sequential(Gamma(), nn.Dropout())
    with pytest.raises(
        mlirpipe.Error, match=r"(?s)lgamma.default in 0 at .*dropout.default in 1.*random"
    ):
        mlirpipe.compile(model, (torch.rand(4),), fallback=False)


def test_independent_fallbacks_share_a_gap():
    def function(x):
        return (x + 1).lgamma() * 2 + (x + 2).digamma() * x.exp()

    assert check(function, torch.rand(6), fallback=True).summary.num_delegated_subgraphs == 2


def test_random_ops_draw_in_eagers_order():
    def function(x):
        noise = torch.bernoulli(x.sigmoid())
        torch.rand(3)
        return noise + torch.randn(8) * nn.functional.dropout(x)

    x = torch.randn(8)
    compiled = mlirpipe.compile(function, (x,))
    for seed in (0, 1):
        torch.manual_seed(seed)
        actual = compiled(x)
        torch.manual_seed(seed)
        assert_same(actual, function(x))


def test_shapes_that_depend_on_data():
    def function(x):
        picked = x[x.sin() > 0]
        return picked.exp(), x * picked.sum(), x.sum().item() * 2

    compiled = mlirpipe.compile(function, (torch.randn(9),))
    for x in torch.randn(2, 9):
        torch.testing.assert_close(compiled(x), function(x), rtol=1e-5, atol=1e-5)
    assert any("depends on the data" in op.reason for op in compiled.summary.fallbacks)
    assert compiled.summary.by_operator()["aten.mul.Tensor"].delegated == 1


@pytest.mark.parametrize("bounded", [False, True])
def test_experts_whose_shapes_depend_on_data_are_compiled(bounded):
    experts, router = nn.ModuleList(nn.Linear(64, 64) for _ in range(2)), nn.Linear(64, 2)

    def function(x):
        choice, out = router(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(experts):
            if bounded:
                (rows,) = torch.where(choice == number)
            else:
                rows = torch.arange((choice == number).sum().item())
            out = out.index_add(0, rows, expert(x[rows]))
        return out

    summary = check(function, torch.randn(16, 64), fallback=True).summary
    linears = summary.by_operator()["aten.linear.default"]
    assert (linears.delegated, linears.non_delegated) == (3, 0)


def test_unknown_flops_are_not_counted_as_few():
    weight = torch.randn(64, 64)

    def function(x):
        return torch.linalg.solve(weight, x[x[:, 0].relu() > 0], left=False)

    summary = check(function, torch.randn(16, 64), fallback=True, atol=1e-3, rtol=1e-3).summary
    assert 0 < summary.delegated_flop_share < 0.05


def test_branches_of_cond_are_compiled():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: x.cos(), (x,)) + 1

    compiled = mlirpipe.compile(function, (torch.rand(5),))
    x = torch.rand(5)
    assert_same((compiled(x), compiled(-x)), (x.exp() + 1, x.cos() + 1))
    assert not compiled.summary.fallbacks and compiled.summary.num_delegated_subgraphs == 4


def test_a_custom_op_that_writes_its_argument():
    def function(x):
        total = x * 2
        accumulate(total, x)
        return total + 1

    check(function, torch.randn(4), fallback=True)


def test_a_kernel_never_reads_past_what_an_op_returned():
    compiled = mlirpipe.compile(lambda x: shorter_than_promised(x) + 1, (torch.randn(4),))
    with pytest.raises(mlirpipe.Error, match=r"takes float32\[4\], but got float32\[3\]"):
        compiled(torch.randn(4))


def test_a_kernel_that_two_subgraphs_call_is_listed_once():
    model = nn.Sequential(nn.Sigmoid(), Gamma(), nn.Sigmoid())
    (kernel,) = check(model, torch.randn(4), fallback=True).kernels
    assert (kernel.calls, kernel.scopes) == (2, ("0", "2"))


def test_complex_numbers_stay_in_pytorch():
    compiled = check(lambda x: torch.fft.rfft(x * 2).abs() + 1, torch.randn(16), fallback=True)
    assert any("complex64" in op.reason for op in compiled.summary.fallbacks)


@pytest.mark.parametrize("located", [True, False])
def test_a_compiler_fault_falls_back_with_a_warning(monkeypatch, located):
    compile_module = subgraph_compiler.compile_module

    def failing_on_tanh(module, *args, **kwargs):
        for op in walk(module, "math.tanh"):
            raise (
                LocatedError("planted", origin_of(op))
                if located
                else TypeError("a cause that goes\non, planted")
            )
        return compile_module(module, *args, **kwargs)

    monkeypatch.setattr(subgraph_compiler, "compile_module", failing_on_tanh)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="could not compile.*planted"):
        compiled = mlirpipe.compile(model, (x,))
    assert_same(compiled(x), model(x))
    assert [op.scope for op in compiled.summary.fallbacks] == (
        ["1"] if located else ["0", "1", "2"]
    )
    assert all(op.reason.startswith("compiler fault") for op in compiled.summary.fallbacks)
    with pytest.raises(mlirpipe.Error, match="planted"):
        mlirpipe.compile(model, (x,), fallback=False)


def test_kernels_across_a_fallback_have_the_profiles_names():
    def function(x):
        for layer in layers:
            x = layer(x).lgamma()
        return x

    layers, x = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8)]), torch.rand(3, 4)
    compiled = mlirpipe.compile(function, (x,))
    rows = compiled.profile(x).by_kernel()
    assert [kernel.calls for kernel in compiled.kernels] == [1, 2]
    for kernel in compiled.kernels:
        row = rows[kernel.name]
        assert (row.calls, row.flops) == (kernel.calls, kernel.calls * kernel.flops)
