"""Tuning for a workload, and programs that pick a schedule by the sizes of each call."""

import random
import time

import pytest
import torch
from slow_cases import slow
from torch import nn

import mlirpipe
from mlirpipe.api.autotune import subject_of
from mlirpipe.compiler.records import key_of, script_of
from mlirpipe.compiler.variants import Options
from mlirpipe.errors import InputError
from mlirpipe.records.database import Database, TuningRecord
from mlirpipe.records.ranges import Range, ranged_key, split_key
from mlirpipe.runtime.gpu.switching import by_sizes
from mlirpipe.tuning.workload import representatives


def mlp():
    return nn.Sequential(nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 40)).eval()


def calls(*rows):
    return [(torch.randn(count, 48),) for count in rows]


@pytest.mark.parametrize("seed", range(20))
def test_ranges_are_few_and_keep_the_mean_flops(seed):
    rng = random.Random(seed)
    flops = [int(2 ** rng.uniform(0, 20)) for _ in range(rng.randint(1, 60))]
    found = representatives(flops)
    assert 1 <= len(found) <= 4
    mean = sum(each.frequency * flops[each.call] for each in found)
    assert mean == pytest.approx(sum(flops) / len(flops))
    work = [flops[each.call] for each in found]
    ranges = [Range.around(each, work) for each in work]
    assert [each.least for each in ranges] == [0, *(each.below for each in ranges[:-1])]
    assert all(r.least <= w < (r.below or 2**30) for r, w in zip(ranges, work, strict=True))
    assert all(split_key(ranged_key("abc", each)) == ("abc", each) for each in ranges)


@pytest.mark.parametrize("target", ["cpu", slow("sm_80")])
def test_each_range_is_weighed_by_its_flops_and_frequency(target, tmp_path):
    workload, model = calls(4, 4, 4, 64), mlp()
    options = {"target": target, "database": tmp_path / "tuning.db"}
    report = mlirpipe.tune(model, workload=workload, budget=None, trials=4, **options)
    assert report.trials > 0 and not any(task.failures for task in report.tasks)
    first = [task for task in report.tasks if "0" in task.scopes]
    assert [task.weight for task in first] == [0.75, 0.25]
    assert first[1].flops == 16 * first[0].flops


def record_another_schedule(use, builder, database, knob):
    decisions = builder.build(use.source, {}).decisions
    decision = next(each for each in decisions if each.name.endswith(knob))
    choices = {decision.name: next(each for each in decision.options if each != decision.selected)}
    script, key = script_of(builder.build(use.source, choices)), key_of(use.source, builder)
    database.adopt(
        [TuningRecord(key, "", use.source.name, choices, script, 1, 2, True, time.time())]
    )


@torch.no_grad()
def test_a_program_switches_schedules_between_the_sizes_that_were_tuned(tmp_path):
    model, database = mlp(), Database(tmp_path / "tuning.db").create()
    subject, _ = subject_of(model, None, None, Options("cpu"), workload=calls(4, 16, 256))
    for part, knob in zip(subject.parts[::2], ["vectors", "rows"], strict=True):
        for use in part.uses:
            record_another_schedule(use, part.outlined.builder, database, knob)
    options = {"database": database.path, "dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)}
    compiled = mlirpipe.compile(model, calls(9)[0], **options)
    compiled.save(tmp_path / "model.mlp")
    loaded = mlirpipe.load(tmp_path / "model.mlp")
    (plan,) = compiled._first.program.plans
    kernels_at = by_sizes(plan, lambda chosen: tuple(step.kernel for step in chosen.steps))
    few, usual, many = (kernels_at([rows]) for rows in (8, 9, 65))
    assert usual == kernels_at([64]) == tuple(step.kernel for step in plan.steps)
    assert len({*few, *usual, *many}) == 3 * len(usual)
    for (x,) in calls(2, 300, 8, 9, 65, 64, 3):
        torch.testing.assert_close(compiled(x), model(x))
        torch.testing.assert_close(loaded(x), model(x))
    with torch.profiler.profile() as spans:
        torch.testing.assert_close(compiled(x), model(x))
    assert all(any(name in each.name for each in spans.events()) for name in few)
    assert compiled.profile(x).to_dict()


@pytest.mark.parametrize(
    ("workload", "options", "complaint"),
    [
        ([], {}, "at least one call"),
        (torch.ones(4, 48), {}, "must be a list"),
        ([*calls(9), (torch.ones(2, 3, 48),)], {}, "call 1 .* more than its sizes"),
        (calls(9, 4), {"dynamic_shapes": False}, "cannot serve call 1"),
    ],
)
def test_a_bad_workload_is_refused(workload, options, complaint, tmp_path):
    with pytest.raises(InputError, match=complaint):
        mlirpipe.tune(mlp(), workload=workload, database=tmp_path / "tuning.db", **options)
