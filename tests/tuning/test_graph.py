"""Rewrites that can be skipped, and the search among them. The races are made up."""

import re

import pytest
import torch
from eager import poisoned
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.cli.main import main
from mlirpipe.passes.forming.skipping import noting_sites, rewrite_of, skip
from mlirpipe.records.database import Database
from mlirpipe.tuning import racing, session
from mlirpipe.tuning.search.task import Task

LAYOUT = "layout of convolution 4x9x20xf32, K=36"


def narrow():
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(2)]
    return nn.Sequential(*layers).eval(), (torch.randn(1, 4, 9, 20),)


def mixed(x, w, filters):
    attended = F.scaled_dot_product_attention(x, x * 2, x + 1)
    return F.conv2d((attended @ w).relu(), filters, padding=1).tanh().amax(2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"target": "sm_80", "emulate": True}], ids=str)
def test_each_rewrite_can_be_skipped_and_the_results_stay(options):
    args = torch.randn(2, 3, 11, 7), torch.randn(7, 19), torch.randn(5, 3, 3, 3)
    usual = mlirpipe.compile(mixed, args, **options)
    with noting_sites() as sites:
        mlirpipe.compile(mlirpipe.import_model(mixed, args), **options)
    for rewrite in ("layout", "attention", "epilogue"):
        module = mlirpipe.import_model(mixed, args)
        skip(module, [name for name in sites if rewrite_of(name) == rewrite])
        compiled = mlirpipe.compile(module, **options)
        assert keys(compiled) != keys(usual)
        with poisoned():
            torch.testing.assert_close(compiled(*args), mixed(*args), atol=1e-4, rtol=1e-4)


def keys(compiled):
    return [kernel._use.source.key for kernel in compiled.kernels]


@pytest.fixture
def races(monkeypatch):
    """Whether the first candidate wins, and whether the last race confirms it. Others lose."""
    outcomes = []

    def duel(rival, holder, warms_up, deadline, spread=0.0):
        wins = len(outcomes) == (1 if spread else 2) and outcomes.pop(0)
        return 1.0 if wins else 3.0, 2.0, wins

    monkeypatch.setattr(racing, "duel", duel)
    monkeypatch.setattr(Task, "room", lambda task, ratio: 0.5)
    monkeypatch.setattr(session._Session, "_next_shares", lambda run: {})
    return outcomes


def tune(database):
    return mlirpipe.tune(*narrow(), budget=None, database=database)


def test_a_graph_that_wins_twice_is_compiled_exported_and_replayed(races, database, tmp_path):
    races += [True, True]
    report = tune(database)
    assert (report.graph.skipped, report.graph.ratio) == ((LAYOUT,), 0.5)
    assert report.untuned_seconds == 2 * report.tuned_seconds
    assert LAYOUT in str(report)

    model, args = narrow()
    tuned = mlirpipe.compile(model, args, database=database)
    assert [task.name for task in report.tasks] == [kernel.name for kernel in tuned.kernels]
    assert keys(tuned) != keys(mlirpipe.compile(model, args))
    with poisoned():
        torch.testing.assert_close(tuned(*args), model(*args))
    deeper = nn.Sequential(*model, model[0])
    assert keys(mlirpipe.compile(deeper, args, database=database)) == keys(
        mlirpipe.compile(deeper, args)
    ), "the record holds only for the model that was timed"

    exported = tmp_path / "exported.db"
    words = ["records", "export", f"{__file__}:narrow", "--database", database, "-o", exported]
    assert main(list(map(str, words))) == 0
    (record,) = Database(exported).records()
    text = str(mlirpipe.import_model(model, args))
    source = tmp_path / "model.mlir"
    source.write_text(re.sub(r"(func.func .*) \{", rf"\1 attributes {{{record.script}}} {{", text))
    assert keys(mlirpipe.compile(source)) == keys(tuned)

    again = tune(database)
    assert again.trials == 0, "no graph is tried twice"
    assert again.graph.skipped == (), "it has lost the next run's race"
    assert keys(mlirpipe.compile(model, args, database=database)) != keys(tuned)


def test_a_graph_that_loses_its_second_race_is_not_adopted(races, database):
    races += [True, False]
    assert tune(database).graph.skipped == ()
    assert not any(record.choices for record in Database(database).records())


def test_a_graph_with_other_results_is_a_failed_trial(races, database, monkeypatch):
    races += [True, True]
    monkeypatch.setattr(racing, "_WRONG", -1.0)
    monkeypatch.setattr(racing, "_DRIFT", -1.0)
    assert tune(database).graph.skipped == ()
    assert [trial.outcome for trial in Database(database).trials()] == ["wrong"] * 2


def test_kernels_near_their_roofline_keep_their_graph(races, database, monkeypatch):
    monkeypatch.setattr(Task, "room", lambda task, ratio: 0.1)
    assert tune(database).trials == 0
