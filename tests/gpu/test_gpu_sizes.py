"""Run-time sizes and in-place updates. The emulator fences every buffer."""

import random

import pytest
import torch
from eager import assert_same, poisoned
from emulated import check
from gpu_models import run_with_reports
from random_graphs import random_graph
from random_kernels import DRAWS, assert_matches, choose_at_random, randn
from slow_cases import slow, slow_after
from torch import nn
from torch.nn import functional as F

import mlirpipe

OPTIONS = {"target": "sm_80", "emulate": True, "fallback": False, "dynamic_shapes": True}
HALF = torch.half


def rows(width, dtype=torch.float):
    return lambda n: (randn(n, width, dtype=dtype),)


def columns(height):
    return lambda n: (randn(height, n),)


def heads(n):
    return tuple(randn(3, 1, 2, n, 16, dtype=HALF).unbind())


KERNELS = {
    "elementwise": (lambda x: x.tanh() * x[:1], columns(5)),
    "transpose": (lambda x: x.T.clone(memory_format=torch.contiguous_format), rows(40)),
    "softmax": (lambda x: x.softmax(-1), columns(9)),
    "sums": (lambda x: (x.sum(0), x.sum()), rows(20)),
    "cat": (lambda x: torch.cat([x, -x], 1), columns(3)),
    "scan": (lambda x: x.cumsum(1), columns(3)),
    "M": (nn.Linear(40, 24).half(), rows(40, HALF)),
    "M and N": (lambda x: x @ x.T, rows(24)),
    "K": (lambda x: x.T @ x, rows(24, HALF)),
    "convolution": (
        nn.Conv2d(8, 16, 3, padding=1).half(),
        lambda n: (randn(2, 8, n, 5, dtype=HALF),),
    ),
    "attention": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), heads),
}


@pytest.mark.parametrize("is_tuned", [False, slow(True)])
@pytest.mark.parametrize("name", KERNELS)
def test_one_compile_serves_every_size(name, is_tuned, monkeypatch):
    if is_tuned:
        choose_at_random(monkeypatch, random.Random(name))
    model, make_args = KERNELS[name]
    compiled = mlirpipe.compile(model, make_args(37), **OPTIONS)
    compiles = len(mlirpipe.summaries())
    for size in (1, 2, 64, 131):
        with poisoned():
            assert_matches(compiled(*make_args(size)), model, make_args(size))
    assert len(mlirpipe.summaries()) == compiles


@pytest.mark.parametrize(
    ("model", "dims"),
    [(nn.LayerNorm(64), (0, 1)), (nn.RMSNorm(64), (1,)), (nn.Softmax(-1), (0, 1, 2))],
)
def test_rows_of_a_run_time_number_take_one_launch(model, dims):
    shapes = [dict.fromkeys(dims, torch.export.Dim.DYNAMIC)]
    compiled, (step,) = check(model, randn(3, 5, 64), dynamic_shapes=shapes)
    assert compiled.kernels[0].ir("ptx").count(".entry") == 1
    assert step.counts.footprint_sectors * 32 <= 1.1 * 2 * randn(3, 5, 64).nbytes


@pytest.mark.parametrize("dtype", [HALF, torch.float])
def test_a_row_of_a_run_time_length_is_read_widely_where_that_is_aligned(dtype):
    def model(x, bias):
        return (x + bias).softmax(-1)

    def make_args(length):
        return randn(5, length, dtype=dtype), randn(length, dtype=dtype)

    compiled, requests = mlirpipe.compile(model, make_args(37), **OPTIONS), {}
    for length in (8, 72, 76, 520, 521):
        args = make_args(length)
        actual, (step,) = run_with_reports(compiled, args)
        assert_matches(actual, model, args)
        requests[length] = step.counts.global_requests
    assert requests[520] < requests[521] / 3


def test_a_size_with_an_upper_bound():
    """The Linear fixes the product of the image's sides, so each has a bound."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 8))
    x, options = randn(2, 3, 6, 6), {"target": "sm_80", "emulate": True}
    for dim in (0, 2, 3):
        torch._dynamo.maybe_mark_dynamic(x, dim)
    earlier = len(mlirpipe.summaries())
    actual = torch.compile(model, backend="mlirpipe", options=options)(x)
    assert_same(actual, model(x), atol=1e-4, rtol=1e-4)
    assert not any(summary.fallbacks for summary in mlirpipe.summaries()[earlier:])


@pytest.mark.parametrize("name", ["elementwise", "sums", "M", "K"])
def test_an_empty_input(name):
    model, make_args = KERNELS[name]
    shapes = [{int(name == "elementwise"): torch.export.Dim("n", min=0)}]
    compiled = mlirpipe.compile(model, make_args(9), **OPTIONS | {"dynamic_shapes": shapes})
    with poisoned(), torch.no_grad():
        assert_same(compiled(*make_args(0)), model(*make_args(0)))


@pytest.mark.parametrize("seed", slow_after(1, range(DRAWS)))
def test_a_random_graph_at_random_sizes(seed):
    graph, rng = random_graph(seed + 100, length=5), random.Random(seed)
    compiled = mlirpipe.compile(graph, graph.inputs, **OPTIONS | {"fallback": True})
    shape = graph.inputs[0].shape
    for dim, size in [(0, shape[0]), *((rng.randrange(len(shape)), n) for n in (0, 1, 7, 13))]:
        sizes = [list(x.shape) for x in graph.inputs]
        for own in (own for own in sizes if own[dim] == shape[dim]):
            own[dim] = size
        args = [torch.randint(-3, 4, own).float() for own in sizes]
        try:
            expected = graph(*args)
        except (RuntimeError, IndexError):
            continue  # The graph does not allow this size.
        with poisoned():
            assert_same(compiled(*args), expected, atol=1e-3, rtol=1e-4)


def test_cublas_takes_run_time_sizes():
    pipeline = mlirpipe.Pipeline("mlirpipe-to-gpu{cublas=always}")
    model, make_args = KERNELS["M and N"]
    compiled = mlirpipe.compile(model, make_args(9), pipeline=pipeline, **OPTIONS)
    assert "call_cublas" in compiled.kernels[0].schedule
    assert_matches(compiled(*make_args(21)), model, make_args(21))


def test_a_saved_program_serves_other_sizes(tmp_path):
    model, make_args = KERNELS["M"]
    mlirpipe.compile(model, make_args(9), **OPTIONS).save(tmp_path / "model.mlp")
    loaded = mlirpipe.load(tmp_path / "model.mlp", emulate=True)
    assert_matches(loaded(*make_args(70)), model, make_args(70))


def copy_rows(cache, new, at):
    cache.index_copy_(1, at, new)


def write_a_slice_and_read(cache, new, _):
    cache[:, 1 : 1 + new.shape[1]] = new * 2
    return cache.sum(1)


def scatter_elements(cache, new, at):
    cache.scatter_(1, at[None, :, None].expand(new.shape), new)


def add_to_all(cache, *_):
    cache.add_(1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "update", [copy_rows, write_a_slice_and_read, scatter_elements, add_to_all]
)
def test_an_update_in_place(update, dynamic):
    compiled = None
    for length, count, width in [(40, 3, 24), (9, 5, 7)][: 1 + dynamic]:
        cache = randn(2 * length * width + 1)[1:].view(2, length, width)  # Misaligned.
        args = cache, randn(2, count, width), torch.randperm(length)[:count]
        copies = [arg.clone() for arg in args]
        compiled = compiled or mlirpipe.compile(
            update, args, **OPTIONS | {"dynamic_shapes": dynamic}
        )
        assert_same((compiled(*args), list(args)), (update(*copies), copies), atol=1e-5, rtol=1e-5)


def test_an_update_moves_only_what_it_writes_and_an_index_may_repeat():
    args = torch.zeros(1, 10_000, 256), torch.ones(1, 3, 256), torch.tensor([7, 9, 7])
    compiled = mlirpipe.compile(copy_rows, args, **OPTIONS | {"dynamic_shapes": False})
    _, steps = run_with_reports(compiled, args)
    assert sum(step.counts.sectors for step in steps) * 32 <= 3 * args[1].nbytes
    assert args[0].sum() == args[0][0, [7, 9]].sum() == 512


def test_a_long_scan_leaves_one_thread_few_steps():
    def model(x):
        return x.cumsum(1)

    compiled = mlirpipe.compile(model, (randn(3, 37),), **OPTIONS)
    for length in (16, 17, 256, 257, 3000):
        actual, steps = run_with_reports(compiled, args := (randn(3, length),))
        assert_matches(actual, model, args)
    assert sum(step.estimated_seconds for step in steps) < 50e-6
