"""On a GPU, kernels compute dropout's masks from seeds."""

import pytest
import torch
from eager import assert_near, assert_same, poisoned
from seeded import drawing_as_a_gpu
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import mlirpipe
from mlirpipe.compiler import variants
from mlirpipe.import_.capture.patches import autograd_cache
from mlirpipe.runtime.torch import training

ON_A_GPU = {"target": "sm_80", "emulate": True, "fallback": False}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_start():
    torch._dynamo.reset()
    variants._summaries.clear()


def compiled(function, dynamic=None, **options):
    options = ON_A_GPU | options
    return torch.compile(function, backend="mlirpipe", dynamic=dynamic, options=options)


def step(function, *inputs):
    torch.manual_seed(5)
    inputs = [x.detach().requires_grad_() for x in inputs]
    with poisoned():
        result = function(*inputs)
        result.square().sum().backward()
    return result, [x.grad for x in inputs]


def eager_step(function, *inputs):
    with drawing_as_a_gpu():
        return step(function, *inputs)


def twice(x):
    return F.dropout(F.dropout(x.mT, 0.3).tanh(), 0.3)


def test_masks_are_those_of_splitmix64():
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # From the state 0.
    for place, output in enumerate(outputs, 1):
        share = (output >> 33) / 2**31
        masks = [training.dropout_mask(torch.tensor(0), [4], share + n / 2**31) for n in (0, 1)]
        assert [mask[place] for mask in masks] == [True, False]


def test_each_call_and_each_dropout_has_a_new_mask_and_a_seed_repeats_them(tmp_path):
    def model(x):
        return F.dropout(x, 0.25), F.dropout(x, 0.25)

    x = torch.ones(101, 99)
    program = mlirpipe.compile(model, (x,), **ON_A_GPU)
    assert len(program.kernels) == 1
    torch.manual_seed(1)
    results = [*program(x), *program(x)]
    kept = torch.stack(results).flatten(1) * 0.75
    assert (kept.mean(1) - 0.75).abs().max() < 0.02
    assert (kept.corrcoef() - torch.eye(4)).abs().max() < 0.04
    program.save(tmp_path / "program.mlp")
    torch.manual_seed(1)
    assert_same(list(mlirpipe.load(tmp_path / "program.mlp", emulate=True)(x)), results[:2])


def test_a_step_is_one_plan_each_way_and_saves_no_mask():
    x, saved = torch.randn(3, 7, 5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actual = step(compiled(twice), x)
    assert_same(actual, eager_step(twice, x))
    assert [each.num_delegated_subgraphs for each in mlirpipe.summaries()] == [1, 1]
    assert torch.bool not in {tensor.dtype for tensor in saved}


@slow
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_checkpoint_finds_the_same_masks_again(where):
    x = torch.randn(3, 7, 5)
    if where == "inside":
        actual = step(compiled(lambda x: checkpoint(twice, x, use_reentrant=False)), x)
    else:  # The first pass is then another graph, with no gradients.
        actual = step(lambda x: checkpoint(compiled(twice), x, use_reentrant=True), x)
    assert_same(actual, eager_step(twice, x))


@slow
def test_channels_in_place_and_run_time_sizes():
    def model(x):
        return F.dropout2d(F.dropout(x.sin(), 0.2, inplace=True), 0.5)

    function = compiled(model, dynamic=True)
    for shape in [(3, 4, 5, 6), (2, 7, 3, 9)]:
        x = torch.randn(shape)
        assert_same(step(function, x), eager_step(model, x))


@slow
def test_an_exported_model_has_the_same_masks():
    def model(x):
        x = F.dropout2d(twice(x), 0.4)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)

    x = torch.randn(2, 3, 8, 21)
    program = mlirpipe.compile(model, (x,), **ON_A_GPU)
    torch.manual_seed(5)
    assert_same(program(x), eager_step(model, x)[0].detach(), atol=1e-4, rtol=1e-4)


@slow
def test_a_scope_that_is_left_to_pytorch_draws_as_eager_does():
    model, x = nn.Sequential(nn.Tanh(), nn.Dropout()), torch.randn(4, 9)
    assert_same(step(compiled(model, eager="1", fallback=True), x), step(model, x))


@slow
def test_a_trace_for_a_gpu_is_cached_apart_from_the_cpus(monkeypatch):
    monkeypatch.setattr(autograd_cache, "FEWEST_NODES", 1)
    x = torch.randn(3, 7, 5)
    for _ in range(2):
        torch._dynamo.reset()
        assert_same(step(compiled(twice), x), eager_step(twice, x))
    torch._dynamo.reset()
    assert_same(step(torch.compile(twice, backend="mlirpipe"), x), step(twice, x))


def test_attention_that_falls_back_has_the_kernels_masks():
    def ours(query, key, value, bias):
        (seed,) = training.draw_seeds(1, query.device)
        return training.attention(query, key, value, bias, seed, 0.3, False, None, [0, 2, 1, 3])[0]

    def usual(*operands):
        return F.scaled_dot_product_attention(*operands, 0.3, enable_gqa=True)

    inputs = [torch.randn(2, *shape) for shape in [(4, 5, 8), (2, 7, 8), (2, 7, 6), (1, 5, 7)]]
    inputs[3][0, 0, 2] = -torch.inf
    assert_near(step(ours, *inputs), eager_step(usual, *inputs), 1e-5)
