"""Ops that only CUDA tensors trace to, given CPU tensors and held to their usual spellings."""

from unittest import mock

import pytest
import torch
from eager import assert_same, poisoned
from random_kernels import randn
from torch._higher_order_ops.out_dtype import out_dtype
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import mlirpipe
from mlirpipe.compiler import targets
from mlirpipe.errors import InputError

aten = torch.ops.aten


def run(model, *args, **options):
    compiled = mlirpipe.compile(model, args, fallback=False, **options)
    with poisoned():
        return compiled, compiled(*args)


def test_torchaos_int8_matmul_runs_on_tensor_cores():
    def product(left, right):
        return out_dtype(aten.mm.default, torch.int32, left, right)

    left, right = (torch.randint(-128, 128, x, dtype=torch.int8) for x in [(37, 64), (64, 40)])
    compiled, result = run(product, left, right, target="sm_80", emulate=True)
    assert_same(result, left.int() @ right.int())
    assert "mma.sync" in compiled.kernels[-1].ir("ptx")
    options = {"target": "sm_80", "emulate": True, "fallback": False}
    assert_same(torch.compile(product, backend="mlirpipe", options=options)(left, right), result)


@pytest.fixture
def gru_shapes():
    """PyTorch finds them by running its CUDA kernels."""

    def forward(_input_gates, _hidden_gates, hidden, *_biases):
        return torch.empty_like(hidden), hidden.repeat(1, 5)

    def backward(gradient, _saved, has_bias):
        gates = [gradient.repeat(1, 3) for _ in range(2)]
        return *gates, gradient.clone(), *(x.sum(0) if has_bias else None for x in gates)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_thnn_fused_gru_cell", forward, "Meta")
        library.impl("_thnn_fused_gru_cell_backward", backward, "Meta")
        yield


def by_autograd(cell, gates, state, biases, gradients):
    leaves = [x.clone().requires_grad_() for x in (*gates, state, *biases)]
    results = cell(*leaves)
    return *results, *torch.autograd.grad(results[: len(gradients)], leaves, gradients)


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_fused_lstm_cell_and_its_gradient(has_bias):
    gates, biases = [randn(3, 20), randn(3, 20) / 2], [randn(20), randn(20) / 2][: 2 * has_bias]
    cell, gradients = randn(3, 5), [randn(3, 5) / 3, randn(3, 5) / 4][: 1 + has_bias]

    def usual(given, recurrent, cell, *biases):
        weights = torch.eye(20), torch.zeros(20, 5)
        return torch.lstm_cell(given + recurrent, (torch.zeros(3, 5), cell), *weights, *biases)

    def fused(gates, cell, biases, gradients):
        given = biases or [torch.zeros(20)] * 2  # PyTorch cannot trace it with none.
        hidden, new_cell, saved = aten._thnn_fused_lstm_cell(*gates, cell, *given)
        of_gates, of_cell, of_bias = aten._thnn_fused_lstm_cell_backward_impl(
            *[*gradients, None][:2], cell, new_cell, saved, has_bias
        )
        return hidden, new_cell, of_gates, of_gates, of_cell, *[of_bias] * len(biases)

    operands = gates, cell, biases, gradients
    assert_same(run(fused, *operands)[1], by_autograd(usual, *operands))


@pytest.mark.usefixtures("gru_shapes")
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_fused_gru_cell_and_its_gradient(has_bias):
    cell = torch.nn.GRUCell(4, 5, bias=has_bias)
    weights, (x, hidden, gradient) = list(cell.parameters()), (randn(3, n) / n for n in (4, 5, 5))

    def fused(x, hidden, gradient, on_input, on_hidden, *biases):
        gates = x @ on_input.T, hidden @ on_hidden.T
        result, saved = aten._thnn_fused_gru_cell(*gates, hidden, *biases)
        given, recurrent, direct, *rest = aten._thnn_fused_gru_cell_backward(
            gradient, saved, has_bias
        )
        of_weights = given.T @ x, recurrent.T @ hidden, *rest[: len(biases)]
        return result, direct + recurrent @ on_hidden, *of_weights

    _, actual = run(fused, x, hidden, gradient, *(weight.detach() for weight in weights))
    result = cell(x, hidden.requires_grad_())
    assert_same(actual, (result, *torch.autograd.grad(result, [hidden, *weights], gradient)))


def test_cudnns_grid_sampler():
    image, grid = randn(2, 3, 5, 7), randn(2, 4, 6, 2)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_grid_sampler", lambda x, _: x.new_empty(2, 3, 4, 6), "Meta")
        _, result = run(lambda *operands: aten.cudnn_grid_sampler(*operands), image, grid)
    assert_same(result, F.grid_sample(image, grid, align_corners=True))


def test_cudas_attention_reads_no_copies_of_its_keys_or_its_mask():
    def model(query, key, value, mask):
        bias = aten.constant_pad_nd(torch.where(mask, 0.0, -torch.inf), [0, 3])[..., :21]
        key, value = (x.repeat_interleave(2, 1) for x in (key, value))
        operands = query, key, value, bias.expand(1, 4, 9, 21)
        return aten._scaled_dot_product_efficient_attention(*operands, False)[0]

    def usual(*operands):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True)

    args = randn(1, 4, 9, 16), randn(1, 2, 21, 16), randn(1, 2, 21, 16) / 2, randn(1, 1, 9, 21) > -1
    compiled, result = run(model, *args, target="sm_80", emulate=True)
    assert_same(result, usual(*args))
    (plan,) = compiled._first.program.plans
    assert [slot.space for slot in plan.steps[0].reads] == ["input"] * 4


@pytest.fixture
def attached(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda n=None: (8, 0))


@pytest.mark.usefixtures("attached")
def test_the_attached_gpu_is_refused_as_the_target_of_a_model_on_the_cpu():
    with pytest.raises(InputError, match="the model and its inputs are on the CPU"):
        mlirpipe.compile(torch.nn.Linear(4, 4), (randn(2, 4),), target="cuda")


def test_a_model_on_the_gpu_is_compiled_for_it_although_its_inputs_are_on_the_cpu(monkeypatch):
    with FakeTensorMode():
        model = torch.nn.Module()
        model.register_buffer("scale", torch.empty(4, device="cuda:1"))
    resolve = mock.Mock(side_effect=LookupError)
    monkeypatch.setattr(targets, "resolve", resolve)
    with pytest.raises(LookupError):
        mlirpipe.compile(model, (randn(2, 4),))
    resolve.assert_called_once_with("cuda", False, 1, True)


def test_a_frozen_model_need_not_wait_for_its_checks():
    options = {"target": "sm_80", "emulate": True, "freeze": True, "waits": False}
    table = torch.nn.Embedding(9, 8).requires_grad_(False)
    look_up, rows = torch.compile(table, backend="mlirpipe", options=options), torch.tensor([1, 8])
    assert torch.equal(look_up(rows), table(rows))
    with pytest.raises(RuntimeError, match="mlirpipe: an index is out of range"):
        look_up(rows + 1)
