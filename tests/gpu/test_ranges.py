"""Default schedules for ranges of run-time sizes. sm_87 has so few multiprocessors that its ranges
end at sizes which the emulator runs quickly."""

import itertools

import pytest
import torch
from gpu_models import run_with_reports
from random_kernels import assert_matches, randn
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import mlirpipe
from mlirpipe.runtime.gpu.switching import by_sizes
from mlirpipe.runtime.program.binding import sizes_for
from mlirpipe.sizes import value_of

HALF, VARIES = torch.half, Dim.DYNAMIC
slow = pytest.mark.slow


def compile_for(arch, model, args, shapes, **options):
    return mlirpipe.compile(
        model, args, target=arch, emulate=True, fallback=False, dynamic_shapes=shapes, **options
    )


def plan_of(compiled):
    (plan,) = compiled._first.program.plans
    return plan


def check_boundaries(compiled, model, shapes_at, sizes):
    """Runs the sizes on both sides of each change of kernel. Returns the kernels that ran."""
    program = compiled._first.program
    kernels_at = by_sizes(plan_of(compiled), lambda plan: [step.kernel for step in plan.steps])

    def chosen(size):
        args = [torch.empty(shape, dtype=HALF) for shape in shapes_at(size)]
        return kernels_at(sizes_for(program, args))

    changes = [pair for pair in itertools.pairwise(sizes) if chosen(pair[0]) != chosen(pair[1])]
    ran = set()
    for size in sorted({sizes[0], *itertools.chain(*changes)}):
        args = [randn(*shape, dtype=HALF) for shape in shapes_at(size)]
        actual, steps = run_with_reports(compiled, args)
        assert_matches(actual, model, args)
        assert [report.step.kernel for report in steps] == chosen(size)
        assert not any(report.spill_bytes for report in steps)
        ran.update(chosen(size))
    return ran


@pytest.fixture(scope="module")
def linear():
    model = nn.Linear(1024, 128).half()
    return model, compile_for("sm_87", model, (randn(9, 1024, dtype=HALF),), [{0: VARIES}])


def test_a_matmul_on_both_sides_of_each_boundary(linear):
    model, compiled = linear
    ran = check_boundaries(compiled, model, lambda n: [(n, 1024)], range(1, 2100))
    assert ran == set(plan_of(compiled).kernels)
    assert 3 <= len(ran) <= 5


def test_one_row_gets_no_tiles_and_the_profile_names_its_kernel(linear):
    row = randn(1, 1024, dtype=HALF)
    (kernel,) = linear[1].kernels
    rows = linear[1].profile(row).by_kernel()
    assert list(rows) == [kernel.name]
    assert rows[kernel.name].counts["mma_instructions"] == 0
    assert kernel._built.at([1]).code.code != kernel._built.code.code


def test_a_split_for_few_rows_takes_no_memory_for_many(linear):
    (step,) = (plan := plan_of(linear[1])).steps
    assert any(len(each.step.writes) > 1 for each in step.alternatives)
    usual = sum(value_of(slot.nbytes, [1 << 20]) for slot in step.writes[1:])
    assert value_of(plan.arena_bytes, [1 << 20]) <= usual + (1 << 20)


def test_the_ranges_follow_no_example_and_are_saved(linear, tmp_path):
    model, compiled = linear
    other = compile_for("sm_87", model, (randn(700, 1024, dtype=HALF),), [{0: VARIES}])
    assert plan_of(other).steps == plan_of(compiled).steps
    other.save(tmp_path / "linear.mlp")
    loaded = mlirpipe.load(tmp_path / "linear.mlp", emulate=True)
    for args in ([randn(n, 1024, dtype=HALF)] for n in (1, 5, 1)):
        assert_matches(loaded(*args), model, args)


def test_a_softmax_on_both_sides_of_each_boundary():
    model = nn.Softmax(-1)
    compiled = compile_for("sm_80", model, (randn(5, 37, dtype=HALF),), [{1: VARIES}])
    assert len(check_boundaries(compiled, model, lambda n: [(5, n)], range(1, 1100))) == 3


def causal(stacked):
    return F.scaled_dot_product_attention(*stacked.unbind(), is_causal=True)


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value)


@slow
@pytest.mark.parametrize(
    ("arch", "model", "shapes_at", "dim", "most"),
    [
        ("sm_90a", nn.Linear(128, 1024), lambda n: [(n, 128)], 0, 5000),
        ("sm_80", nn.Conv2d(32, 256, 3, padding=1), lambda n: [(1, 32, n, 16)], 2, 1100),
        ("sm_87", lambda x: x.T @ x, lambda n: [(n, 64)], 0, 40_000),
        ("sm_87", causal, lambda n: [(3, 1, 4, n, 32)], 3, 1100),
        ("sm_90a", causal, lambda n: [(3, 1, 66, n, 64)], 3, 300),
    ],
)
def test_other_kernels_on_both_sides_of_each_boundary(arch, model, shapes_at, dim, most):
    model = model.half() if isinstance(model, nn.Module) else model
    args = tuple(randn(*shape, dtype=HALF) for shape in shapes_at(37))
    compiled = compile_for(arch, model, args, [{dim: VARIES}] * len(args))
    ran = check_boundaries(compiled, model, shapes_at, range(2, most))
    assert len(ran) > 1
    assert len(set(plan_of(compiled).kernels) - ran) <= 1  # That for one row, or the usual one.


@slow
def test_a_few_queries_share_out_their_keys():
    def shapes(queries, keys):
        return [(1, 2, queries, 32), *[(1, 2, keys, 32)] * 2]

    args = tuple(randn(*shape, dtype=HALF) for shape in shapes(5, 37))
    compiled = compile_for("sm_87", attend, args, [{2: VARIES}] * 3)
    ran = check_boundaries(compiled, attend, lambda n: shapes(3, n), range(1, 5000))
    assert any(len(plan_of(compiled).kernels[name].launches) == 2 for name in ran)
    assert check_boundaries(compiled, attend, lambda n: shapes(n, 700), range(1, 40)) - ran


@slow
def test_a_head_size_that_varies_takes_one_launch_where_it_is_short_and_aligned():
    args = tuple(randn(1, 2, 40, 24, dtype=HALF) for _ in range(3))
    compiled = compile_for("sm_80", attend, args, [{3: VARIES}] * 3)
    for head in (7, 8, 40, 63, 64, 65, 72, 128, 129, 136):
        args = [randn(1, 2, 40, head, dtype=HALF) for _ in range(3)]
        actual, (*_, report) = run_with_reports(compiled, args)
        assert_matches(actual, attend, args)
        launches = plan_of(compiled).kernels[report.step.kernel].launches
        assert (len(launches) == 1) == (head % 8 == 0 and head <= 128)


@slow
def test_cublas_is_left_only_the_large_sizes():
    pipeline = mlirpipe.Pipeline("mlirpipe-to-gpu{cublas=large}")
    model, args = nn.Linear(4096, 4096, bias=False).half(), (randn(9, 4096, dtype=HALF),)
    plan = plan_of(compile_for("sm_80", model, args, [{0: VARIES}], pipeline=pipeline))
    library_at = by_sizes(plan, lambda each: each.kernels[each.steps[0].kernel].library)
    assert [bool(library_at([rows])) for rows in (1, 16, 512, 8192)] == [False, False, True, True]


@slow
def test_tuning_starts_from_the_build_for_its_sizes(tmp_path):
    model, options = nn.Linear(256, 64).half(), {"database": tmp_path / "tuning.db"}
    row = (randn(1, 256, dtype=HALF),)
    options |= {"target": "sm_87", "dynamic_shapes": True}
    mlirpipe.tune(model, row, trials=2, **options)
    compiled = mlirpipe.compile(model, row, emulate=True, **options)
    _, (report,) = run_with_reports(compiled, row)
    assert report.counts.mma_instructions == 0  # Tiles beat the usual build, but not this one.
