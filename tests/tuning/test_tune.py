"""`mlirpipe.tune` from end to end, and what `compile` makes of its records."""

import dataclasses
import json
import sqlite3
import warnings
from types import SimpleNamespace

import pytest
import torch

import mlirpipe
from mlirpipe.api import autotune
from mlirpipe.cli.main import main
from mlirpipe.errors import CompileError, InputError
from mlirpipe.records.database import Database
from mlirpipe.tuning import racing, session
from mlirpipe.tuning.measuring.bench import Timing
from mlirpipe.tuning.measuring.roofline import Roofline
from mlirpipe.tuning.measuring.subject import LinkedModel
from mlirpipe.tuning.search import task as task_module
from mlirpipe.tuning.workers import sandbox

from .schedules import before_the_default, elementwise, operands, scalar_by_default

MATMUL = """\ufeff\
func.func @main(%a: tensor<37x48xf32>, %b: tensor<48x50xf32>) -> tensor<37x50xf32> {
  %zero = arith.constant dense<0.0> : tensor<37x50xf32>
  %c = linalg.matmul ins(%a, %b : tensor<37x48xf32>, tensor<48x50xf32>)
                     outs(%zero : tensor<37x50xf32>) -> tensor<37x50xf32>
  return %c : tensor<37x50xf32>
}
""".replace("\n", "\r\n")

HAND_WRITTEN = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match ops{["linalg.generic"]} in %root
        : (!transform.any_op) -> !transform.any_op
    transform.tune.alternatives<"shape"> {
      %rows = transform.tune.knob<"rows"> options = [1, 2] -> !transform.param<i64>
      %tile, %loop = transform.structured.tile_using_for %op tile_sizes [%rows]
          : (!transform.any_op, !transform.param<i64>) -> (!transform.any_op, !transform.any_op)
      transform.yield
    }, {
      %tile, %loop = transform.structured.tile_using_for %op tile_sizes [16]
          : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
      transform.yield
    }
    transform.yield
  }
}"""


@pytest.fixture(scope="module", autouse=True)
def _made_up_times():
    """Under the schedule `scalar-by-default`, a kernel takes 1 ms divided by its lanes."""
    tell, link, time_model = task_module.Task.tell, LinkedModel.__init__, LinkedModel.time

    def seconds_of(decisions):
        is_scalar_by_default = [decision.name for decision in decisions] == ["lanes"]
        return 1e-3 / decisions[0].selected if is_scalar_by_default else None

    def tell_made_up(task, trace, result, built=None):
        if isinstance(result, Timing) and seconds_of(trace):
            result = dataclasses.replace(result, seconds=seconds_of(trace), default_seconds=1e-3)
        return tell(task, trace, result, built)

    def link_and_note(linked, model, kernels):
        link(linked, model, kernels)
        builds = {key: kernels.get(key, each.default) for key, each in model.kernels.items()}
        times = {key: seconds_of(built.decisions) for key, built in builds.items()}
        linked.made_up = {key: seconds for key, seconds in times.items() if seconds}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(task_module.Task, "tell", tell_made_up)
        patch.setattr(LinkedModel, "__init__", link_and_note)
        patch.setattr(LinkedModel, "time", lambda linked: time_model(linked) | linked.made_up)
        yield


def tune_scalar(database, **options):
    pipeline = before_the_default("scalar-by-default")
    options = {"budget": None, "pipeline": pipeline} | options
    return mlirpipe.tune(elementwise, operands(), database=database, **options)


def lanes_used(database, schedule="scalar-by-default"):
    pipeline = before_the_default(schedule)
    compiled = mlirpipe.compile(elementwise, operands(), database=database, pipeline=pipeline)
    torch.testing.assert_close(compiled(*operands()), elementwise(*operands()))
    (kernel,) = compiled.kernels
    return next(n for n in (8, 4, 1) if f'knob<"lanes"> = {n} ' in kernel.schedule)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "réglages ?#%.db"
    return tune_scalar(path), path


@pytest.fixture
def record(tuned):
    return Database(tuned[1]).records()[0]


def test_the_winner_is_reported_and_used_by_compile(tuned):
    report, path = tuned
    (task,) = report.tasks
    assert report.measured
    assert (task.weight, task.flops, task.trials) == (1, 4 * 96 * 208, 2)
    assert task.status == "space spent"
    assert (task.default_seconds, task.best_seconds) == pytest.approx((1e-3, 1e-3 / 8))
    assert (report.untuned_seconds, report.tuned_seconds) == pytest.approx((1e-3, 1e-3 / 8))
    assert lanes_used(path) == task.choices["lanes"] == 8
    assert "space spent" in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_schedule_whose_default_fails_is_an_error_as_in_compile(database):
    @mlirpipe.register_schedule("bad-default")
    def bad_default(s):
        s.require(s.knob("rows", [4, 5, 6]) != 4, "more than four rows")

    pipeline = before_the_default(bad_default)
    with pytest.raises(CompileError, match="more than four rows"):
        mlirpipe.tune(elementwise, operands(), pipeline=pipeline, database=database)


def test_a_second_run_repeats_no_trial_and_keeps_the_record(tuned):
    report = tune_scalar(tuned[1])
    assert report.trials == 0
    assert report.tasks[0].choices["lanes"] == lanes_used(tuned[1]) > 1


@pytest.mark.parametrize("other", [{"hardware": "another CPU"}, {"threads": 7}, {"kernel": "0"}])
def test_a_record_holds_only_where_it_was_measured(other, record, database):
    Database(database).adopt([dataclasses.replace(record, key=record.key._replace(**other))])
    assert lanes_used(database) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"choices": {"lanes": 5}}, "5 is not an option"),
        ({"choices": {"renamed": 8}}, "its schedule has changed"),
        ({"script": "an older schedule"}, "its schedule has changed"),
    ],
)
def test_a_record_that_no_longer_applies_is_skipped(change, cause, record, database):
    Database(database).adopt([dataclasses.replace(record, **change)])
    with pytest.warns(UserWarning, match=f"no longer applies.*{cause}"):
        assert lanes_used(database) == 1


def test_a_missing_database_is_not_made_by_compile(database):
    with pytest.warns(UserWarning, match="there is no tuning database"):
        assert lanes_used(database) == 1
    assert not database.exists()


def test_nothing_is_adopted_unless_the_whole_model_gains(database, monkeypatch):
    time_model, judge_models = LinkedModel.time, racing._Race.of_models

    def of_models(race, picks, deadline):
        def time_with_harm_elsewhere(linked):
            return time_model(linked) | {"a neighbour": 0.0 if linked is race._untuned else 1.0}

        assert any(candidate.choices for candidate in picks.values())
        monkeypatch.setattr(LinkedModel, "time", time_with_harm_elsewhere)
        return judge_models(race, picks, deadline)

    monkeypatch.setattr(racing._Race, "of_models", of_models)
    assert "no faster" in tune_scalar(database).remark
    assert lanes_used(database) == 1


def test_a_schedule_that_loses_in_a_later_spell_is_not_adopted(database, monkeypatch):
    """The clock is made up. From the race's sixth second on, the default is the faster."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: vars(clock).update(now=clock.now + seconds)
    time_model, judge_models = LinkedModel.time, racing._Race.of_models

    def of_models(race, picks, deadline):
        def time_in_spells(linked):
            default = 122e-6 if clock.now < 6 else 55e-6
            return dict.fromkeys(time_model(linked), default if linked is race._untuned else 1e-4)

        assert any(candidate.choices for candidate in picks.values())
        monkeypatch.setattr(LinkedModel, "time", time_in_spells)
        monkeypatch.setattr(racing, "time", clock)
        monkeypatch.setattr(racing, "SPREAD_SECONDS", 8)
        return judge_models(race, picks, deadline)

    monkeypatch.setattr(racing._Race, "of_models", of_models)
    assert "no faster" in tune_scalar(database).remark
    assert lanes_used(database) == 1


@pytest.mark.parametrize(("share", "status"), [(0.99, "little to gain"), (0.5, "out of budget")])
def test_the_search_ends_when_the_roofline_leaves_little(
    share, status, database, monkeypatch, capsys
):
    """The times are made up: a large kernel at `share` of its roofline, and a small one at 10%."""

    def model(x, y):
        return elementwise(x, y), elementwise(x[:2], y[:2]).exp()

    def is_large(use):
        return use.flops > 50_000

    def times(run):
        return {
            key: 1e-3 if is_large(each.use) else 1e-5 for key, each in run.model.kernels.items()
        }

    def roofline(use, *_):
        return Roofline(share * 1e-3 if is_large(use) else 1e-6, 0.0, {})

    monkeypatch.setattr(task_module, "_NEAR", 0.95)
    monkeypatch.setattr(session._Session, "_time_untuned", times)
    monkeypatch.setattr(session, "roofline_of", roofline)
    report = mlirpipe.tune(
        model, operands(), budget=None, trials=1, database=database, progress=True
    )
    assert report.trials == (status == "out of budget")
    assert min(report.tasks, key=lambda task: task.default_seconds).status == status
    assert report.most_saved_seconds == pytest.approx((1 - share) * 1e-3 + 9e-6)
    assert ("ended early" in str(report)) == (status == "little to gain")
    assert "can save at most" in capsys.readouterr().err.splitlines()[0]


def test_the_first_trial_waits_for_few_builds_and_for_no_worker(database, monkeypatch):
    rounds, try_round, compile_model = [], session._Session._try, autotune.subject_of

    def compile_beside_a_worker(*args):
        assert sandbox.children._busy == 1
        return compile_model(*args)

    def count(run, candidates):
        rounds.append(len(candidates))
        try_round(run, candidates)

    monkeypatch.setattr(autotune, "subject_of", compile_beside_a_worker)
    monkeypatch.setattr(session._Session, "_try", count)
    tune_scalar(database, pipeline=before_the_default("many-knobs"), trials=8)
    assert rounds == [2, 2, 4]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(3, 16 * 11)
        self.convolution = torch.nn.Conv2d(16, 16, 3, padding=1)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(11, 11) for _ in range(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        self.calls += 1
        x = self.convolution(self.embedding(tokens).view(1, 9, 11, 16).permute(0, 3, 1, 2))
        x = torch.linalg.qr(x[0, 0]).R + x + torch.rand(1)
        for layer in self.layers:
            x = layer(x).relu()
        return x.abs().log()


@pytest.mark.slow
def test_a_model_with_fallbacks_is_tuned_and_left_as_it_was(database):
    model, tokens = Network().eval(), torch.arange(9) % 3
    state = torch.get_rng_state()
    report = mlirpipe.tune(model, (tokens,), budget=None, trials=14, database=database)
    assert model.calls == 0
    assert torch.equal(state, torch.get_rng_state())
    assert report.trials == 14
    assert [failure for task in report.tasks for failure in task.failures] == []
    assert {"convolution", "layers.0", "layers.2"} <= {s for t in report.tasks for s in t.scopes}
    with warnings.catch_warnings(action="error", category=UserWarning):
        compiled = mlirpipe.compile(model, (tokens,), database=database)
    assert sum(t.weight for t in report.tasks) == sum(k.calls for k in compiled.kernels)
    results = []
    for run in (compiled, model):
        torch.manual_seed(0)
        results.append(run(tokens).exp())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", [lambda x: x, lambda x: None, torch.linalg.qr])
def test_with_nothing_to_tune_no_job_is_run(model, database, monkeypatch):
    monkeypatch.delattr(sandbox, "attend")
    report = mlirpipe.tune(model, (torch.randn(4, 4),), budget=900, database=database)
    assert report.tasks == []
    assert "Nothing to tune" in str(report)


def test_knobs_and_alternatives_of_hand_written_transform_ir_are_searched(database):
    report = tune_scalar(database, pipeline=before_the_default(HAND_WRITTEN))
    assert report.tasks[0].failures == ()
    tried = {(t.choices["shape"], t.choices["rows"]) for t in Database(database).trials()}
    assert tried == {(0, 2), (1, 1), (1, 2)}


@pytest.mark.slow
def test_a_gpu_is_tuned_by_estimate_and_the_same_seed_repeats_it(tmp_path):
    model, x = torch.nn.Linear(128, 256).eval(), torch.randn(231, 128)
    runs = []
    for path in (tmp_path / "first.db", tmp_path / "second.db"):
        report = mlirpipe.tune(model, (x,), target="sm_80", budget=None, trials=20, database=path)
        runs.append([(trial.choices, trial.seconds) for trial in Database(path).trials()])
    assert runs[0] == runs[1]
    assert not report.measured
    assert "estimated" in str(report)
    (task,) = report.tasks
    assert task.failures == ()
    assert task.best_seconds < task.default_seconds

    def compiled():
        return mlirpipe.compile(model, (x,), target="sm_80", emulate=True, database=path)

    (estimate,), tuned = Database(path).records(), compiled()
    assert tuned.kernels[0].schedule == estimate.script
    torch.testing.assert_close(tuned(x), model(x), atol=1e-5, rtol=1e-5)

    on_hardware = estimate.key._replace(hardware="NVIDIA A100")
    older = dataclasses.replace(estimate, key=on_hardware, choices={}, measured=True, adopted=0)
    Database(path).adopt([older])
    assert compiled().kernels[0].schedule != estimate.script, "a measurement comes first"


def test_max_autotune_tunes_each_side_of_a_graph_break_once(database):
    def model(x, y):
        x = elementwise(x, y)
        torch._dynamo.graph_break()
        return elementwise(x[:64], y[:64])

    def run():
        torch._dynamo.reset()
        options = {"budget": 900, "database": database, "pipeline": pipeline}
        fast = torch.compile(model, backend="mlirpipe", options=options)
        torch.testing.assert_close(fast(*operands()), model(*operands()))
        return Database(database).records()

    pipeline = before_the_default("scalar-by-default")
    records = run()
    assert [record.choices["lanes"] > 1 for record in records] == [True, True]
    assert run() == records


def test_the_mode_max_autotune_fills_the_users_database(tmp_path, monkeypatch):
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path))
    torch._dynamo.reset()
    fast = torch.compile(elementwise, backend="mlirpipe", mode="max-autotune")
    torch.testing.assert_close(fast(*operands()), elementwise(*operands()))
    assert len(Database().records()) == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"budget": -1},
        {"budget": "long"},
        {"budget": float("nan")},
        {"trials": 2.5},
        {"search": "best"},
        {"seed": None},
        {"executor": 4},
        {"target": "tpu"},
        {"database": 3},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(bad, database):
    with pytest.raises(InputError, match=next(iter(bad))):
        mlirpipe.tune(elementwise, operands(), **{"database": database} | bad)


def test_the_commands_tune_a_linalg_file_and_move_its_records(tuned, tmp_path, database, capsys):
    def command(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    source, exported = tmp_path / "matmul.mlir", tmp_path / "exported.db"
    source.write_text(MATMUL, encoding="utf-8")
    report = command("tune", source, "--trials", 3, "--budget", 900, "--database", database)
    assert (report["trials"], report["tasks"][0]["flops"]) == (3, 2 * 37 * 48 * 50)
    assert report["tasks"][0]["failures"] == []

    assert command("records", "merge", tuned[1], "--database", database)["records"] == 1
    assert len(command("records", "list", "--database", database)) == 2
    command("records", "export", source, "--database", database, "-o", exported)
    assert [record.name for record in Database(exported).records()] == [report["tasks"][0]["name"]]
    assert main(["records", "list", "--database", str(database)]) == 0
    assert "lanes=" in capsys.readouterr().out


def test_the_commands_refuse_bad_files_in_one_line(tmp_path, database, capsys):
    foreign, broken = tmp_path / "customers.db", tmp_path / "broken.mlir"
    sqlite3.connect(foreign).execute("CREATE TABLE customers (name)").connection.close()
    broken.write_text("func.func @main(")
    for words, cause in [
        (["tune", tmp_path / "missing.mlir", "--database", database], "missing.mlir"),
        (["tune", broken, "--database", database], "broken.mlir"),
        (["tune", broken, "--database", foreign], "not a tuning database"),
        (["records", "merge", foreign, "--database", database], "not a tuning database"),
        (["records", "list", "--database", tmp_path / "absent.db"], "absent.db"),
    ]:
        assert main(list(map(str, words))) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


class Appending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(48, 96)

    def forward(self, x, cache):
        cache[:2] = (y := self.layer(x).softmax(-1))[:2]
        return y


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_run_time_sizes_are_tuned_at_the_example(target, tmp_path):
    model, args = Appending(), (torch.randn(50, 48), torch.zeros(9, 96))
    options = {"target": target, "database": tmp_path / "tuning.db", "dynamic_shapes": True}
    report = mlirpipe.tune(model, args, budget=None, trials=4, **options)
    assert report.trials > 0 and not any(kernel.failures for kernel in report.tasks)
    assert max(kernel.flops or 0 for kernel in report.tasks) // (2 * 48 * 96) == 50
    compiled = mlirpipe.compile(model, args, emulate=target != "cpu", **options)
    x, cache = torch.randn(7, 48), torch.zeros(3, 96)
    torch.testing.assert_close(compiled(x, cache), model(x, cache).detach())


class Scaled(torch.nn.Module):
    def forward(self, x):
        return elementwise(x, x)


class Branches(torch.nn.ModuleList):
    def forward(self, *inputs):
        return [branch(x) for branch, x in zip(self, inputs, strict=True)]


def test_scopes_choose_the_kernels_to_tune(database):
    model, args = Branches([Scaled(), Scaled()]), (operands(96)[0], operands(64)[0])
    options = {"pipeline": before_the_default("scalar-by-default"), "database": database}
    (task,) = mlirpipe.tune(model, args, scopes="1", budget=None, **options).tasks
    assert (task.scopes, task.choices) == (("1",), {"lanes": 8})
    kernels = mlirpipe.compile(model, args, **options).kernels
    assert ['knob<"lanes"> = 8 ' in kernel.schedule for kernel in kernels] == [False, True]
    with pytest.raises(InputError, match="'2' matches no scope"):
        mlirpipe.tune(model, args, scopes=["2"], **options)


@pytest.mark.slow
def test_the_record_of_a_selected_layer_is_not_its_twins(database):
    @mlirpipe.register_schedule
    def scalar_in_the_second(s):
        s.only_in("1")
        scalar_by_default.__wrapped__(s)

    model, args = Branches([Scaled(), Scaled()]), operands()
    options = {"pipeline": before_the_default(scalar_in_the_second), "database": database}
    (task,) = mlirpipe.tune(model, args, scopes=["1"], budget=None, **options).tasks
    assert (task.scopes, task.weight, task.choices) == (("1",), 1, {"lanes": 8})
    first, second = mlirpipe.compile(model, args, **options).kernels
    assert first.schedule == mlirpipe.compile(model, args).kernels[0].schedule
    assert 'knob<"lanes"> = 8 ' in second.schedule
