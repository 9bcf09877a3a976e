"""Resizes, adaptive pools, diagonals and ranges at run-time sizes, and their gradients."""

import os

import pytest
import torch
from eager import assert_same
from random_resizes import Program, check, random_program
from slow_cases import slow_after
from torch.export import Dim
from torch.nn import functional as F

import mlirpipe

DRAWS = int(os.environ.get("MLIRPIPE_TEST_DRAWS", 4))
LINES = [((2, 3, 7), (2, 3, 18)), ((3, 4, 41), (3, 4, 6)), ((2, 5, 26), (2, 5, 22))]
IMAGES = [((2, 3, 12, 17), (2, 3, 11, 23)), ((3, 4, 9, 14), (3, 4, 130, 46))]


def compiles(step, way, shapes):
    """Checks each call against eager, with no fallback. Returns how many compiles it took."""
    summaries = check(Program([step], way, [[*map(torch.randn, pair)] for pair in shapes]))
    assert not [op for summary in summaries for op in summary.fallbacks]
    return len(summaries)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ("mode='nearest'", IMAGES),
        pytest.param("mode='nearest-exact'", LINES, marks=pytest.mark.slow),
        ("mode='linear', align_corners=True", LINES),
        pytest.param("mode='area'", IMAGES, marks=pytest.mark.slow),
        pytest.param("mode='bilinear'", IMAGES, marks=pytest.mark.slow),
        pytest.param("mode='bicubic'", IMAGES, marks=pytest.mark.slow),
    ],
)
def test_resizing_to_another_tensor_takes_one_graph_each_way(options, shapes):
    assert compiles(f"F.interpolate(x, size=y.shape[2:], {options})", "training", shapes) == 2


def test_nearest_pixels_are_eagers_at_every_run_time_size():
    def resized(x, y):
        return [F.interpolate(x, size=y.shape, mode=mode) for mode in ("nearest", "nearest-exact")]

    example = torch.ones(1, 1, 5), torch.ones(7)
    compiled = mlirpipe.compile(resized, example, dynamic_shapes=({2: Dim.AUTO}, {0: Dim.AUTO}))
    # Eager's own kernels round differently from 2 pixels to 41, and to 47.
    for size in range(2, 40):
        for count in range(2, 100):
            inputs = torch.arange(float(size)).view(1, 1, -1), torch.ones(count)
            assert all(map(torch.equal, compiled(*inputs), resized(*inputs))), (size, count)


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_the_gradient_follows_eager_where_it_ignores_the_scale(mode):
    def resized(x):
        return sum(
            F.interpolate(x, scale_factor=n, mode=mode).sin().sum() for n in (1.1, (2.1, 0.6))
        )

    x = torch.randn(1, 2, 6, 7, requires_grad=True)
    compiled = torch.compile(
        resized, backend="mlirpipe", dynamic=False, options={"fallback": False}
    )
    actual, expected = (torch.autograd.grad(f(x), x) for f in (compiled, resized))
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        "F.adaptive_avg_pool2d(x, (x.shape[2] // 3, x.shape[3] // 3))",
        "F.adaptive_avg_pool2d(x[:, :, :1], y.shape[2:])",
        "F.adaptive_avg_pool2d(x, (x.shape[2], 3))",
        "x * torch.arange(-x.shape[3] / 2, x.shape[3] / 2)",
        "x.diagonal(1, 2, 3)",
    ],
)
def test_one_compile_serves_sizes_that_are_computed_from_others(step):
    assert compiles(step, "mlirpipe.compile", IMAGES) == 1


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_the_gradient_of_an_adaptive_pool_whose_windows_overlap(kind):
    def pooled(x):
        return getattr(F, f"adaptive_{kind}_pool2d")(x, (3, 8)).sin().sum()

    x = torch.randn(1, 2, 7, 5, requires_grad=True)
    compiled = torch.compile(pooled, backend="mlirpipe", dynamic=False, options={"fallback": False})
    assert_same(*(torch.autograd.grad(f(x), x) for f in (compiled, pooled)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_range_of_integers_with_float_bounds(dtype):
    def numbers(x):
        return torch.arange(-2.5, x.shape[0], 1.5, dtype=dtype) + x[0]

    compiled = mlirpipe.compile(numbers, (torch.randn(7),), dynamic_shapes=True)
    for x in map(torch.randn, (7, 12)):
        assert torch.equal(compiled(x), numbers(x))


def test_a_range_whose_size_a_guard_fixes():
    def ramp(x):
        return x[:, :1] + torch.arange(0, x.shape[1] / 3, 0.1)

    compiled = torch.compile(ramp, backend="mlirpipe", dynamic=True)
    for x in torch.randn(2, 6), torch.randn(3, 10):
        assert_same(compiled(x), ramp(x))


def test_a_size_that_only_pytorch_can_compute_is_estimated_from_the_example():
    shapes = [((2, 3, 11, 8, 7), (2,)), ((3, 4, 6, 10, 8), (2,))]
    step = "F.interpolate(x, scale_factor=0.7, mode='trilinear')"
    calls = [[*map(torch.randn, pair)] for pair in shapes]
    (summary,) = check(Program([step], "mlirpipe.compile", calls))
    assert max(op.elements for op in summary.fallbacks) == calls[0][0].numel()


def test_two_results_that_are_the_same_zeros():
    def zeros(x):
        return x.new_zeros(x.shape), x.new_zeros(x.shape)

    compiled = mlirpipe.compile(zeros, (torch.ones(3, 4),), dynamic_shapes=True, fallback=False)
    first, second = compiled(x := torch.ones(5, 19))
    assert_same((first.add_(1), second), (x, x - 1))


def test_the_least_of_a_size_and_a_number_is_a_size_in_linalg(tmp_path):
    (tmp_path / "head.mlir").write_text("""
    func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
      %zero = arith.constant 0 : index
      %size = tensor.dim %x, %zero : tensor<?xf32>
      %count = affine.min affine_map<()[s] -> (s, 5)>()[%size]
      %head = tensor.extract_slice %x[0] [%count] [1] : tensor<?xf32> to tensor<?xf32>
      return %head : tensor<?xf32>
    }""")
    compiled = mlirpipe.compile(tmp_path / "head.mlir")
    for x in torch.randn(3), torch.randn(9):
        assert_same(compiled(x), x[:5])


@pytest.mark.filterwarnings("ignore:mlirpipe is compiling")
@pytest.mark.parametrize("seed", slow_after(2, range(DRAWS)))
def test_a_random_program_of_views_resizes_and_pools(seed):
    check(random_program(seed))
