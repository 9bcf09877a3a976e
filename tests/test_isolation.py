"""Compiling leaves other threads alone, and can be interrupted."""

import gc
import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from eager import assert_same
from torch import nn

import mlirpipe
from mlirpipe.compiler import subgraph_compiler
from mlirpipe.import_.graph import delegation


class Pausing(nn.Module):
    """Runs `meanwhile` in another thread, in the middle of each trace."""

    def __init__(self, meanwhile):
        super().__init__()
        self.rnn, self.norm = nn.LSTM(3, 4), nn.BatchNorm1d(4)
        self.meanwhile, self.tracing_thread = meanwhile, threading.get_ident()

    def forward(self, x):
        self.hidden = self.rnn(x)[0]
        if threading.get_ident() == self.tracing_thread:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.meanwhile).result()
        return self.norm(self.hidden)


def test_the_model_runs_in_one_thread_while_another_traces_it():
    results, x = [], torch.randn(3, 3)
    model = Pausing(lambda: results.append(model(x).detach())).eval()
    compiled = mlirpipe.compile(model, (x[:2],))
    actual = compiled(x)
    assert len(results) >= 2
    assert_same([actual] * len(results), results)
    assert type(model.hidden) is torch.Tensor
    assert {"rnn", "norm"} == set(compiled.summary.by_scope())


def test_other_threads_keep_their_logs_stderr_and_warning_filters(caplog):
    stderr, seen = sys.stderr, []

    def meanwhile():
        for name in ("server", "torch._subclasses.fake_tensor"):
            logger = logging.getLogger(name)
            logger.addHandler(caplog.handler)
            logger.error("from %s", name)
            logger.removeHandler(caplog.handler)
        warnings.filterwarnings("ignore", "added meanwhile")
        seen.append(sys.stderr is stderr and gc.isenabled())

    mlirpipe.import_model(Pausing(meanwhile).eval(), (torch.randn(2, 3),))
    assert set(seen) == {True}
    assert {"from server", "from torch._subclasses.fake_tensor"} <= set(caplog.messages)
    assert any(rule[1] and rule[1].pattern == "added meanwhile" for rule in warnings.filters)


@pytest.mark.parametrize(
    "function", [lambda x: x if x.sum() > 0 else -x, lambda x: x.numpy(), lambda x: x @ x]
)
def test_a_failed_trace_prints_nothing(function, capfd):
    with pytest.raises(mlirpipe.Error):
        mlirpipe.compile(function, (torch.randn(2, 3),))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("place", ["model", "decomposition", "passes", "passes under dynamo"])
def test_ctrl_c_is_never_a_fallback(monkeypatch, place, wrapped):
    def interrupt(*_args, **_kwargs):
        if wrapped:
            raise RuntimeError("exception in callback") from KeyboardInterrupt()
        raise KeyboardInterrupt

    model, x = nn.Linear(3, 2).requires_grad_(False), torch.randn(4, 3)
    torch._dynamo.reset()
    owner, name = {"model": (nn.Linear, "forward"), "decomposition": (delegation, "trace")}.get(
        place, (subgraph_compiler, "compile_module")
    )

    def run():
        if place.endswith("dynamo"):
            return torch.compile(model, backend="mlirpipe")(x)
        return mlirpipe.compile(model, (x,))(x)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(owner, name, interrupt)
        run()
    assert_same(run(), model(x))
    assert not mlirpipe.summaries()[-1].fallbacks
