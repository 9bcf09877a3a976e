"""A layer that repeats is lowered once, and gives what the same layers written out would give."""

import copy
import itertools
import random
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers as hf
from eager import assert_near, poisoned
from torch import nn

import mlirpipe
from mlirpipe.compiler import subgraph_compiler
from mlirpipe.import_.graph import partition
from mlirpipe.import_.graph.periods import periodic_runs
from mlirpipe.import_.linalg import repeats
from mlirpipe.mlir.context import walk

LAYERS = 5
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": LAYERS, "vocab_size": 50}


@pytest.fixture
def lowered(monkeypatch):
    """For each module that is compiled, how often it calls each of its repeated functions."""
    found, compile_module = [], subgraph_compiler.compile_module

    def noting(module, *args, **options):
        found.append(Counter(op.attributes["callee"].value for op in walk(module, "func.call")))
        return compile_module(module, *args, **options)

    monkeypatch.setattr(subgraph_compiler, "compile_module", noting)
    return found


def written_out():
    return mock.patch.object(repeats, "FEWEST_CALLS", 10**6)


def account(compiled):
    kernels = Counter({k._use.source.key: k.calls for k in compiled.kernels})
    # Layers that check the same index may share that check's flops.
    ops = [op for op in compiled.summary.records if "index_copy" not in op.op]
    return kernels, {(op.scope, op.op): op.flops for op in ops}


def first_scopes(compiled):
    """The scope that each call's time goes to."""
    plans = compiled._first.program.plans
    return Counter(step.scopes[0] for plan in plans for step in plan.steps if step.scopes)


def check(model, args, lowered, **options):
    """Returns how often the commonest repeated function is called."""
    with written_out():
        flat = mlirpipe.compile(copy.deepcopy(model), args, fallback=False, **options)
    assert not any(lowered)
    compiled = mlirpipe.compile(model, args, fallback=False, **options)
    with poisoned(), torch.no_grad():
        assert_near(compiled(*args), model(*args))
    (kernels, ops), (flat_kernels, flat_ops) = account(compiled), account(flat)
    assert ops == flat_ops
    # What comes before the first layer can no longer be fused into it.
    assert (kernels - flat_kernels).total() <= 2
    assert (first_scopes(compiled) - first_scopes(flat)).total() <= 1
    return compiled, max(max(calls.values(), default=0) for calls in lowered)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic_shapes", [False, True])
def test_a_decoder(lowered, dynamic_shapes):
    config = hf.LlamaConfig(**_SIZES, num_attention_heads=4, num_key_value_heads=2)
    config.use_cache = False
    model, ids = hf.LlamaModel(config).eval(), torch.randint(50, (2, 7))
    compiled, calls = check(model, (ids,), lowered, dynamic_shapes=dynamic_shapes)
    assert calls == LAYERS
    ids = torch.randint(50, (3, 11) if dynamic_shapes else ids.shape)
    with poisoned(), torch.no_grad():
        assert_near(compiled(ids), model(ids))


def test_an_encoder_with_a_mask_that_returns_every_layer(lowered):
    model = hf.BertModel(hf.BertConfig(**_SIZES, num_attention_heads=2, output_hidden_states=True))
    args = torch.randint(50, (2, 9)), torch.tensor([[1] * 9, [1] * 4 + [0] * 5])
    assert check(model.eval(), args, lowered)[1] == LAYERS


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1))
        self[1].running_var.uniform_(0.5, 2)

    def forward(self, x):
        return (x + super().forward(x)).relu()


def residual_net():
    blocks = [Residual() for _ in range(LAYERS)]
    return nn.Sequential(nn.Conv2d(3, 16, 1), *blocks, nn.AdaptiveAvgPool2d(1)).eval()


def test_channels_stay_last_between_convolutions(lowered):
    assert check(residual_net(), (torch.randn(1, 3, 7, 5),), lowered)[1] == LAYERS


def test_a_layer_whose_weights_forbid_a_rewrite_gets_code_of_its_own(lowered):
    model = residual_net()
    model[3][1].weight.data[2] = torch.inf
    model[3][1].bias.data[2] = -torch.inf
    x = torch.randn(1, 3, 7, 5)
    with written_out():
        flat = mlirpipe.compile(model, (x,))
    compiled = mlirpipe.compile(model, (x,))
    assert sorted(lowered[-1].values()) == [LAYERS]
    assert [k.scopes[0] for k in compiled.kernels if k.calls == 1 and "3.0" in k.scopes] == ["3.0"]
    assert account(compiled)[0].total() == account(flat)[0].total()
    torch.testing.assert_close(compiled(x), model(x), equal_nan=True)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 16)

    def forward(self, x):
        states = [x.new_ones(len(x), 16)]
        for step in range(x.shape[1]):
            states.append(self.cell(x[:, step], states[-1]))
        return states[-1]


@pytest.mark.parametrize("make", [Recurrence, lambda: nn.LSTM(8, 16, batch_first=True)])
def test_an_unrolled_loop(lowered, make):
    model, x = make().eval(), torch.randn(3, 12, 8)
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    with poisoned(), torch.no_grad():
        assert_near(compiled(x), model(x))
    assert max(lowered[0].values()) >= 10
    assert len(compiled.kernels) < 12


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        self.register_buffer("rows", torch.zeros(6, 16))
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x, place):
        self.rows.index_copy_(0, place, self.linear(x))
        self.total += x[0]
        return x + self.norm((x @ self.rows.T).softmax(-1) @ self.rows + self.total)


class Stack(nn.ModuleList):
    def forward(self, x, *others):
        for layer in self:
            x = layer(x, *others)
        return x


def test_state_is_updated_in_place_and_a_failed_call_leaves_it_alone(lowered):
    model = Stack(Remembering() for _ in range(LAYERS)).eval()
    x = torch.randn(1, 16)
    compiled, calls = check(copy.deepcopy(model), (x, torch.tensor([0])), lowered)
    assert calls >= LAYERS - 2
    with torch.no_grad():
        model(x, torch.tensor([0]))
        with pytest.raises(IndexError):
            compiled(x, torch.tensor([6]))
        for place in (3, 1, 3):
            args = torch.randn(1, 16), torch.tensor([place])
            assert_near(compiled(*args), model(*args))


def test_steps_that_would_be_fused_into_one_kernel_are_not_cut_apart(lowered):
    def chain(x):
        for _ in range(20):
            x = (x * 1.5).sin() + 1
        return x

    assert check(chain, (torch.randn(5, 7),), lowered)[1] == 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def test_layers_split_where_a_pattern_tells_them_apart(lowered):
    model, x = Stack(Block() for _ in range(6)).eval(), torch.randn(9, 16)
    quantize = {"*.up": "bf16", "0": "none", "3.down": "int8"}
    with written_out():
        flat = mlirpipe.compile(model, (x,), quantize=quantize)
    compiled = mlirpipe.compile(model, (x,), quantize=quantize)
    assert any(lowered)
    assert account(compiled) == account(flat)
    assert torch.equal(compiled(x), flat(x))
    assert not torch.equal(compiled(x), mlirpipe.compile(model, (x,))(x))


def gradients(model, run, x):
    model.zero_grad()
    run(x).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_backward_graph(lowered):
    model, x = Stack(Block() for _ in range(6)), torch.randn(9, 16)
    torch.compiler.reset()
    with poisoned():
        actual = gradients(model, torch.compile(model, backend="mlirpipe"), x)
    assert_near(actual, gradients(model, model, x))
    assert [max(calls.values(), default=0) >= 4 for calls in lowered] == [True, True]


def test_a_backward_graph_that_is_cut_to_free_memory_is_cut_alike_in_each_layer(
    lowered, monkeypatch
):
    monkeypatch.setattr(partition, "_LEAST_FREED_BYTES", 0)
    model, x = Stack(Block() for _ in range(14)), torch.randn(9, 16)
    torch.compiler.reset()
    with poisoned():
        actual = gradients(model, torch.compile(model, backend="mlirpipe"), x)
    assert_near(actual, gradients(model, model, x))
    assert mlirpipe.summaries()[-1].num_delegated_subgraphs >= 12
    assert len(lowered) <= 6


class Factoring(nn.Module):
    def forward(self, x):
        return torch.linalg.qr(x.tanh() + 1)[0] * 3


def test_like_subgraphs_between_fallbacks_are_lowered_once(lowered):
    model, x = Stack(Factoring() for _ in range(6)), torch.randn(4, 4)
    compiled = mlirpipe.compile(model, (x,))
    assert_near(compiled(x), model(x))
    assert (compiled.summary.num_delegated_subgraphs, len(lowered)) == (7, 3)
    assert {scope for kernel in compiled.kernels for scope in kernel.scopes} == set("012345")
    flops = {op.scope: op.flops for op in compiled.summary.records if "tanh" in op.op}
    assert flops == dict.fromkeys("012345", 16)


def test_a_users_own_pass_sees_every_layer(lowered):
    pipeline = mlirpipe.Pipeline("canonicalize") + mlirpipe.Pipeline.default("cpu")
    mlirpipe.compile(residual_net(), (torch.randn(1, 3, 7, 5),), pipeline=pipeline)
    assert not any(lowered)


@pytest.mark.parametrize("seed", range(20))
def test_runs_are_periodic_and_apart_and_hold_a_planted_one(seed):
    draw = random.Random(seed)
    layer = [*draw.choices("abc", k=draw.randrange(12)), "z"]
    count = draw.randrange(6, 12)
    items = [*draw.choices("abcd", k=5), *layer * count, *draw.choices("abcd", k=5)]
    runs = periodic_runs(items, 3)
    for start, stop, period in runs:
        assert items[start : stop - period] == items[start + period : stop]
    assert all(one.stop <= other.start for one, other in itertools.pairwise(runs))
    assert max(run.repeated for run in runs) >= (count - 1) * len(layer)
