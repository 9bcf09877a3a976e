"""What stands between a candidate and a timing: the reference, the caches and the roofline."""

import math

import pytest
import torch

import mlirpipe
from mlirpipe.api.autotune import subject_of
from mlirpipe.compiler import targets
from mlirpipe.compiler.variants import Options
from mlirpipe.schedule.target import Peaks
from mlirpipe.tuning.measuring import values
from mlirpipe.tuning.measuring.bench import Bench, Checked, Workload
from mlirpipe.tuning.measuring.peaks import peaks_of
from mlirpipe.tuning.measuring.roofline import _FLOP_MARGIN, roofline_of

from .schedules import before_the_default

CPU = targets.resolve("cpu")

UNCOUNTABLE = """func.func @main(%x: tensor<64x32xf32>) -> tensor<64x32xf32> {
  %empty = tensor.empty() : tensor<64x32xf32>
  %one = arith.constant 1.0 : f32
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>],
                       iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<64x32xf32>) outs(%empty : tensor<64x32xf32>) {
  ^bb0(%in: f32, %out: f32):
    %grown = scf.while (%value = %in) : (f32) -> f32 {
      %is_small = arith.cmpf olt, %value, %one : f32
      scf.condition(%is_small) %value : f32
    } do {
    ^bb0(%value: f32):
      %next = arith.addf %value, %one : f32
      scf.yield %next : f32
    }
    linalg.yield %grown : f32
  } -> tensor<64x32xf32>
  return %y : tensor<64x32xf32>
}"""

TILE_ROWS = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match ops{["linalg.generic"]} in %root
        : (!transform.any_op) -> !transform.any_op
    %rows = transform.tune.knob<"rows"> options = [1, 2, 4] -> !transform.param<i64>
    %tile, %loop = transform.structured.tile_using_for %op tile_sizes [%rows]
        : (!transform.any_op, !transform.param<i64>) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}"""


def kernel_of(model, *args):
    subject, _ = subject_of(model, args, None, Options())
    (tunable,) = subject.kernels.values()
    return tunable


def bench_of(tunable, bytes_between_calls=0):
    workload = Workload(
        tunable.use.source, tunable.default, 1e-5, tunable.cold_arguments, bytes_between_calls
    )
    return Bench(workload, CPU)


@pytest.mark.parametrize(
    ("result", "expected", "passes"),
    [
        ([1.0, 2.00001], [1.0, 2.0], True),
        ([1.0] * 9999 + [1.01], [1.0] * 10000, False),
        ([math.nan, math.inf, 0.0], [math.nan, math.inf, 0.0], True),
        ([math.nan, 1.0], [1.0, 1.0], False),
        ([1.0, 1.0], [math.nan, 1.0], False),
        ([-math.inf], [math.inf], False),
        ([2e-20], [1e-20], False),
        ([2**40 + 1], [2**40], False),
    ],
)
def test_one_wrong_element_fails_the_check(result, expected, passes):
    error = values.worst_error([torch.tensor(result)], [torch.tensor(expected)])
    assert (error <= values.tolerance([torch.float32])) == passes


@pytest.mark.parametrize(
    ("model", "other", "example"),
    [
        (lambda x: x.log() + 1, lambda x: x.log() + 1.01, torch.rand(5, 19)),
        (lambda x: x * 3, lambda x: x * 3.5, torch.rand(5, 19).bfloat16()),
        (lambda x: 100 // x, lambda x: 101 // x, torch.ones(5, 19, dtype=torch.int64)),
        (lambda x: x > 0, lambda x: x > 0.1, torch.rand(5, 19)),
        (lambda x: x[0][x[1]], lambda x: x[1][x[0]], torch.zeros(2, 30, dtype=torch.int64)),
    ],
    ids=["a domain", "bf16", "a divisor", "bool", "indices"],
)
def test_a_kernel_passes_its_own_check_and_a_near_miss_does_not(model, other, example):
    tunable = kernel_of(model, example)
    bench = bench_of(tunable)
    assert isinstance(bench.check(tunable.default), Checked)
    assert bench.check(kernel_of(other, example).default).kind == "wrong"


def test_results_that_are_left_unwritten_or_overrun_fail_the_check():
    short, right, long = (kernel_of(torch.neg, torch.rand(n)) for n in (63, 64, 65))
    bench = bench_of(right)
    bench.arguments = [torch.cat([bench.arguments[0], torch.zeros(1)])[:64]]
    assert "off by" in bench.check(short.default).reason
    assert "outside" in bench.check(long.default).reason


def test_weights_are_cold_only_if_the_model_would_leave_them_so():
    tunable = kernel_of(torch.nn.Linear(64, 64), torch.randn(16, 64))

    def places_of_packed_weight(bytes_between_calls):
        executor, inputs = bench_of(tunable, bytes_between_calls).default._rotation
        return [inputs[step.reads[-1].position].data_ptr() for step in executor.plan.steps]

    cold, warm = places_of_packed_weight(8 << 20), places_of_packed_weight(20_000)
    assert len(set(cold)) == len(cold) > 2
    assert len(set(warm)) == 1


def test_the_roofline_counts_only_the_rows_that_a_gather_reads():
    tunable, peaks = kernel_of(torch.nn.Embedding(4096, 64), torch.arange(4)), peaks_of(CPU)
    roofline = roofline_of(tunable.use, peaks, tunable.cold_arguments, model_bytes=1 << 40)
    assert peaks.measured
    assert roofline.floor_seconds < roofline.seconds
    assert roofline.seconds * peaks.bytes_per_second == pytest.approx(4 * 64 * 4, rel=0.1)


@pytest.mark.parametrize(
    ("layer", "shape", "flops"),
    [
        (torch.nn.Linear(96, 80), (72, 96), 2 * 72 * 96 * 80),
        (torch.nn.Linear(96, 80, bias=False), (72, 96), 2 * 72 * 96 * 80),
        (lambda x: (x @ x).relu(), (3, 20, 20), 2 * 3 * 20**3),
    ],
)
def test_the_floor_of_a_contraction_follows_the_flops_of_its_products(layer, shape, flops):
    peaks = Peaks(1.0, 1.0, 1e30, 1e30, 1 << 20, False)
    roofline = roofline_of(kernel_of(layer, torch.randn(shape)).use, peaks, frozenset(), 0)
    assert roofline.floor_seconds == pytest.approx(flops / _FLOP_MARGIN)


def test_the_floor_of_products_of_bytes_follows_the_dot_instruction():
    peaks = Peaks(1.0, 1.0, 1e30, 1e30, 1 << 20, False, int8_speedup=4)
    w, x = torch.randint(-99, 99, (96, 80)).char(), torch.randint(255, (72, 96)).byte()
    roofline = roofline_of(kernel_of(lambda x: torch._int_mm(x, w), x).use, peaks, frozenset(), 0)
    assert roofline.floor_seconds == pytest.approx(2 * 72 * 96 * 80 / 4 / _FLOP_MARGIN)


def test_a_kernel_whose_flops_are_unknown_is_tuned_by_time_alone(tmp_path, database):
    source = tmp_path / "loop.mlir"
    source.write_text(UNCOUNTABLE)
    pipeline = before_the_default(TILE_ROWS)
    report = mlirpipe.tune(source, budget=None, database=database, pipeline=pipeline)
    (task,) = report.tasks
    assert (task.flops, task.roofline_seconds, task.trials, task.failures) == (None, None, 2, ())
    assert "unknown" in str(report)
