"""`tune(tolerance=)`. The search runs on a made-up model, whose times need no clock."""

import itertools
import json
import math
import random
import time
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import mlirpipe
from mlirpipe.cli.main import main
from mlirpipe.errors import InputError
from mlirpipe.import_.capture.capture import capture, example_arguments
from mlirpipe.precisions import KINDS, Precisions
from mlirpipe.report.agreement import relative_error
from mlirpipe.schedule.target import Peaks
from mlirpipe.tuning.display import findings_as_text
from mlirpipe.tuning.precision import assignment, search
from mlirpipe.tuning.precision.savings import Work
from mlirpipe.tuning.precision.sensitivity import measure_noise
from mlirpipe.tuning.session import Settings

PEAKS = Peaks(1e11, 1e11, 4e10, 2e11, 1 << 25, True, 4, 2)
TIMES = dict(zip(KINDS, (1, 0.5, 0.33, 0.3, 0.25, 0.33, 1, 1), strict=True))
NOISES = dict(zip(KINDS, (0, 1e-6, 1.5e-5, 2e-5, 2e-4, 2e-3, 1e-5, 1.9e-3), strict=True))


@dataclass
class MadeUpTrial:
    errors: search.Errors
    calls: list[Work]

    def seconds(self):
        return sum(work.seconds for work in self.calls)

    def works(self):
        return self.calls


class MadeUp:
    """Its true noise is not quite what it predicts, and is greater on the calls held back."""

    def __init__(self, seed, measure=lambda l2: l2):
        rng, self.measure = random.Random(seed), measure
        self.layers = {
            f"layer.{n}": (rng.lognormvariate(0, 1), rng.lognormvariate(0, 1), rng.uniform(1, 3))
            for n in range(24)
        }

    def noise(self):
        return {s: {k: n * NOISES[k] for k in KINDS} for s, (_, n, _) in self.layers.items()}

    def build(self, precisions):
        calls, noise = [], 0
        for scope, (size, sensitivity, surprise) in self.layers.items():
            kind, flops = precisions.kind_of(scope), int(size * 1e9)
            calls.append(Work(f"matmul_{scope}", (scope,), size * TIMES[kind], flops, 2000, 1000))
            noise += sensitivity * surprise * NOISES[kind]
        l2 = math.sqrt(noise)
        return MadeUpTrial(search.Errors(self.measure(l2), self.measure(1.1 * l2), l2), calls)


def searched(model, tolerance, pins=None, **settings):
    arguments = Precisions.of(pins), PEAKS, Settings(None, **settings), time.monotonic()
    return search.PrecisionSearch(model, tolerance, *arguments, lambda _: None).run()


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(search, "_MOST_ROUNDS", 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tolerance", [0, 0.005, 0.02, 0.06, 10])
def test_the_choice_meets_the_tolerance_and_no_uniform_one_is_faster(seed, tolerance):
    model = MadeUp(seed)
    found = searched(model, tolerance)
    chosen = model.build(Precisions.of(found.chosen.precisions))
    assert chosen.errors.held_back == found.chosen.error <= tolerance
    uniform = [model.build(Precisions.of(kind)) for kind in KINDS]
    best = min(each.seconds() for each in uniform if each.errors.worst <= tolerance)
    assert chosen.seconds() <= best / (1.1 if tolerance in (0.005, 0.02) else 1)
    assert len(found.curve) <= 10


@pytest.mark.parametrize("measure", [lambda l2: l2**2, lambda l2: math.inf if l2 > 0.02 else 0])
def test_the_users_measure_may_have_any_shape(measure):
    usual, own = searched(MadeUp(0), 0.02), searched(MadeUp(0, measure), 0.02**2)
    assert own.chosen.error <= 0.02**2
    assert own.chosen.seconds <= 1.05 * usual.chosen.seconds
    json.dumps(own.to_dict(), allow_nan=False)


class Varied(MadeUp):
    def build(self, precisions):
        trial = super().build(precisions)
        errors = [trial.errors.worst * share for share in (0.2, 0.3, 0.5, 0.6, 1)]
        trial.errors = trial.errors._replace(of_calls=errors)
        return trial


def test_calls_that_differ_widely_leave_a_margin_for_unseen_ones():
    for errors, bound in ([0.01] * 4, 0.01), ([0, 0.01], 0.01), ([1e-9, 0.01], 0.04):
        assert search.error_on_unseen(errors, 3) == pytest.approx(bound)
    chosen = searched(Varied(0), 0.012).chosen
    assert chosen.name.startswith("mixed") and 0.25 < chosen.error / 0.012 < 0.35
    assert searched(MadeUp(0), 0.02).chosen.error > 0.018


@pytest.mark.parametrize(("room", "is_chosen"), [(1.6, True), (1.2, False)])
def test_a_uniform_kind_needs_less_margin_and_the_report_says_if_it_lacks_that(room, is_chosen):
    error = Varied(0).build(Precisions.of("bf16")).errors.worst
    found = searched(Varied(0), room * error)
    (uniform,) = (point for point in found.curve if point.name == "bf16")
    assert (found.chosen.seconds <= uniform.seconds) == is_chosen
    assert uniform.is_too_close == ("no margin" in findings_as_text(found)) == (not is_chosen)


def test_of_two_trials_that_are_as_fast_the_more_exact_is_chosen(monkeypatch):
    monkeypatch.setitem(TIMES, "int8-coarse", 0.995 * TIMES["int8-channels"])
    found = searched(MadeUp(0), 10, search="random", trials=len(KINDS) - 1)
    assert min(found.curve, key=lambda point: point.seconds).name == "int8-coarse"
    assert found.chosen.name == "int8-channels"


@pytest.mark.parametrize(("rows", "is_tried"), [(1, True), (128, False)])
def test_without_instructions_for_it_bf16_is_tried_only_where_memory_binds(rows, is_tried):
    weights, avx2 = 1 << 28, Peaks(2e11, 2e11, 2e10, 2e11, 1 << 25, True)
    works = [Work("matmul", ("layer",), 1, rows * weights // 2, weights, weights)]
    forecast = search.Forecast(works, {"layer": NOISES}, [""], [], avx2)
    assert ("bf16" in forecast.promising_kinds()) == is_tried


def test_only_the_selected_scopes_are_lowered():
    kinds = Precisions.of(searched(MadeUp(0), 0.01, scopes=("layer.1?",)).chosen.precisions)
    lowered = {n for n in range(24) if kinds.kind_of(f"layer.{n}") != "none"}
    assert len(lowered) > 5 and lowered <= set(range(10, 20))
    with pytest.raises(InputError, match="matches no scope"):
        searched(MadeUp(0), 0.01, scopes=("layers.1",))


def test_pins_and_limits_are_kept():
    found = searched(MadeUp(0), 0.02, {"layer.1?": "none", "layer.2": "int8"})
    kinds = Precisions.of(found.chosen.precisions)
    assert [kinds.kind_of(f"layer.{n}") for n in (2, 10, 19)] == ["int8", "none", "none"]
    assert kinds.kind_of("layer.3") != "none"
    assert len(searched(MadeUp(0), 0.02, trials=2).curve) == 1 + 2
    assert searched(MadeUp(0), 0.02, search="random", trials=12).chosen.error <= 0.02


@pytest.mark.parametrize("seed", range(5))
def test_an_assignment_is_nearly_the_best_and_its_patterns_say_it(seed):
    rng, kinds = random.Random(seed), ("none", "bf16", "int8")
    costs = {
        layer: {k: assignment.Cost(size * TIMES[k], noise * NOISES[k]) for k in kinds}
        for layer in ("", "a", "a.b", "a.b.c", "a[0]", "a0", "b")
        for size, noise in [(rng.uniform(1, 2), rng.uniform(1, 5))]
    }
    chosen = assignment.fastest_within(costs, 1.5e-4)
    each = (dict(zip(costs, own, strict=True)) for own in itertools.product(kinds, repeat=7))
    totals = (assignment.total(costs, own) for own in each)
    best = min(total.seconds for total in totals if total.noise <= 1.5e-4)
    assert assignment.total(costs, chosen) <= (1.05 * best, 1.5e-4)
    precisions = Precisions.of(assignment.as_precisions(chosen).to_dict())
    assert {layer: precisions.kind_of(layer) for layer in costs} == chosen


class Uneven(nn.Module):
    """`delicate` has an input that dwarfs the others, and `faint` hardly reaches the result."""

    def __init__(self):
        super().__init__()
        self.delicate, self.faint = nn.Linear(256, 256), nn.Conv1d(32, 32, 3, padding=1)
        self.delicate.weight.data[:, 0] = 0

    def forward(self, x):
        spiked = torch.where(torch.arange(256) == 0, 100, x)
        return self.delicate(spiked) + 0.1 * self.faint(x.view(-1, 32, 8)).flatten(1)


@pytest.mark.parametrize(
    ("scope", "kind"), [("delicate", "int8-coarse"), ("delicate", "int8"), ("faint", "int4")]
)
def test_gradients_predict_a_layers_error(scope, kind):
    model, x = Uneven().eval(), torch.randn(16, 256)
    noise = measure_noise(capture(model, example_arguments(model, x, None)), [[x]] * 4)
    error = relative_error(mlirpipe.compile(model, x, quantize={scope: kind})(x), model(x))
    assert math.sqrt(noise[scope][kind]) == pytest.approx(error, rel=0.25)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_tuned_model_has_the_reported_error_and_its_profile_shows_it(tmp_path, monkeypatch):
    # Times that follow the kinds, so that the clock decides nothing.
    def seconds(built):
        kinds = built.compiled._compiler.options.precisions
        return TIMES[kinds.kind_of("delicate")] + TIMES[kinds.kind_of("faint")]

    monkeypatch.setattr("mlirpipe.api.tolerance._Built.seconds", seconds)
    monkeypatch.setattr(search.Forecast, "promising_kinds", lambda _: ["none", "bf16"])
    model, workload = Uneven().eval(), [(torch.randn(rows, 256),) for rows in (4, 9, 9)]
    database = tmp_path / "tuning.db"
    report = mlirpipe.tune(model, workload=workload, tolerance=0.01, database=database, budget=None)
    options = {"quantize": report.precisions, "dynamic_shapes": True, "database": database}
    compiled = mlirpipe.compile(model, workload[0], **options)
    errors = [relative_error(compiled(*args), model(*args)) for args in workload]
    assert report.precisions == {"": "bf16"}
    assert max(errors) == pytest.approx(report.error, rel=0.01)
    assert errors[-1] == pytest.approx(report.findings.held_back_error, rel=0.01)
    assert "on the calls held back" in str(report)
    profile = compiled.profile(*workload[0])
    assert (profile.findings, profile.by_scope()["delicate"].precision) == (report.findings, "bf16")
    assert "chosen" in str(profile)
    profile.to_html(tmp_path / "page.html")
    assert "Time against error" in (tmp_path / "page.html").read_text()


def test_the_command_writes_what_quantize_reads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = "import torch\ndef make(): return torch.nn.Linear(64, 64), (torch.randn(32, 64),)"
    (tmp_path / "one.py").write_text(source)
    torch.save([(torch.randn(32, 64),)] * 2, "calls.pt")
    tune = "tune one.py:make --tolerance 0.02 --trials 1 --workload calls.pt -o out.json --json"
    assert main(tune.split()) == 0
    facts = json.loads(capsys.readouterr().out)
    assert json.loads((tmp_path / "out.json").read_text()) == facts["precisions"]
    assert facts["findings"]["held_back_error"] == facts["error"] <= 0.02
    assert main(["run", "one.py:make", "--quantize", "out.json"]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": -1}, "at least 0"),
        ({"tolerance": math.nan}, "at least 0"),
        ({"error": abs}, "none was given"),
        ({"tolerance": 0.1, "error": "l2"}, "must be a function"),
        ({"tolerance": 0.1, "quantize": {"nowhere": "none"}}, "matches no scope"),
    ],
)
def test_a_bad_request_is_an_error(options, message):
    with pytest.raises(InputError, match=message):
        mlirpipe.tune(nn.Linear(8, 8), torch.randn(2, 8), **options)


def test_the_roof_of_int8_counts_its_instructions_once():
    x = torch.randn(64, 256)
    profile = mlirpipe.compile(nn.Linear(256, 256), x, quantize="int8").profile(x)
    (product,) = (event for event in profile._events if event.precision == "int8")
    peak = profile._peaks.flops_per_second * max(2, profile._peaks.int8_speedup)
    assert product.flops / product.limits["compute"] == pytest.approx(peak, rel=0.1)
