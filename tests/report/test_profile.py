"""`compiled.profile`, its trace, and kernels in `torch.profiler`."""

import html
import json
import re
from dataclasses import replace

import pytest
import torch
from profiled import HOSTILE, Net, X
from saved_fixture import FOLDER, Fixture, inputs
from torch import nn

import mlirpipe
from mlirpipe.compiler.building import KernelBuilder
from mlirpipe.report.events import Event
from mlirpipe.report.profile import Profile
from mlirpipe.report.text import scope_pattern
from mlirpipe.runtime.program.summary import Summary
from mlirpipe.schedule.target import Peaks
from mlirpipe.tuning.measuring.roofline import limits, roofline_of


@pytest.fixture(scope="module")
def compiled():
    return mlirpipe.compile(Net(), (X,))


@pytest.fixture(scope="module")
def profile(compiled):
    return compiled.profile(X)


def test_each_scope_has_its_time_and_flops(profile):
    rows = profile.by_scope()
    flops = {scope: row.flops for scope, row in rows.items()}
    layer = 2 * 9 * 24 * 24
    assert flops == {
        "layers.0": layer,
        "layers.1": layer,
        "spectrum": None,
        HOSTILE: 2 * 9 * 13 * 5,
    }
    assert profile.measured
    assert all(row.seconds > 0 for row in rows.values())
    assert rows["spectrum"].fallback_seconds == rows["spectrum"].seconds
    assert rows["layers.0"].bytes >= 4 * (2 * 9 * 24 + 24 * 24)
    assert rows["layers.0"].roofline_share > 0
    assert profile.by_scope(1)["layers"].flops == 2 * layer
    for depth in (0, 1, None):
        seconds = sum(row.seconds for row in profile.by_scope(depth).values())
        assert seconds == pytest.approx(profile.total.seconds)


def test_kernels_of_different_subgraphs_stay_apart(profile):
    calls = {name: row.calls for name, row in profile.by_kernel().items()}
    fallbacks = {"aten.fft_rfft.default": 1, "aten.abs.default": 1}
    assert calls == {"matmul_0": 2, "1/matmul_0": 1, **fallbacks}
    assert re.search(r"matmul_0 +2 .* layers\.\*", str(profile))


def test_profiling_changes_neither_buffers_nor_inputs():
    args, kwargs = inputs()
    loaded = mlirpipe.load(FOLDER / "v1-cpu.mlp")
    assert "dense" in loaded.profile(*args, **kwargs).by_scope()
    torch.testing.assert_close(loaded(*args, **kwargs), Fixture()(*args, **kwargs))
    x = torch.ones(3)
    mlirpipe.compile(lambda x: x.add_(1), (x,)).profile(x)
    assert x.tolist() == [1, 1, 1]


def test_a_model_with_no_work_has_a_profile(tmp_path):
    profile = mlirpipe.compile(nn.Identity(), (X,)).profile(X)
    assert profile.by_scope() == {}
    assert "0 kernels" in str(profile)
    profile.to_html(tmp_path / "page.html")
    assert "Identity" in (tmp_path / "page.html").read_text()


def test_gpu_times_are_labelled_as_estimates_beside_the_counts(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64)).half(), torch.randn(32, 64).half()
    profile = mlirpipe.compile(model, (x,), target="sm_80", emulate=True).profile(x)
    counts = profile.by_scope()["0"].counts
    assert not profile.measured
    assert counts["mma_flops"] >= 2 * 32 * 64 * 64
    assert counts["registers"] > 0
    assert counts["sectors"] >= counts["minimum_sectors"] > 0
    assert "ESTIMATED" in str(profile)
    profile.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(part in page for part in ("estimates", "bank conflicts", "gpu.func", "mma.sync"))
    assert all(f"<dt>{term}" in page.partition('id="terms"')[2] for term in ("sectors", "mma", "?"))
    assert profile.total.eager_seconds is None


def test_the_trace_nests_kernels_in_their_modules(profile, tmp_path):
    profile.to_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    names = [span["name"] for span in spans]
    assert names[:6] == ["layers", "layers.0", "matmul_0", "layers.1", "matmul_0", "spectrum"]
    assert spans[0]["dur"] == pytest.approx(spans[2]["dur"] + spans[4]["dur"])
    assert spans[5]["ts"] == pytest.approx(spans[0]["dur"])


def test_torch_profiler_sees_each_kernel_by_scope(compiled):
    with torch.profiler.profile() as recording:
        result = compiled(X)
    names = [event.name for event in recording.events() if event.name.startswith("mlirpipe::")]
    assert names == [f"mlirpipe::{s} [matmul_0]" for s in ("layers.0", "layers.1", HOSTILE)]
    assert torch.equal(result, compiled(X))


def test_each_row_says_what_binds_it():
    peaks = Peaks(100e9, 100e9, 10e9, 50e9, cache_bytes=1 << 20, measured=True)

    def bound(flops, moved, weights=0):
        least = limits(peaks, (flops or 0) / 100e9, moved, weights, model_bytes=1 << 30)
        event = Event("op", (), 1.0, flops, moved, limits=least)
        profile = Profile("", "cpu", True, Summary(0, ()), [event], "", peaks, [], {})
        return profile.total.bound, profile.total.flops_per_byte

    assert bound(5000, 1000) == ("compute", 5)
    assert bound(1000, 1000) == ("cache", 1)
    assert bound(5000, 1000, weights=900) == ("memory", 5)
    assert bound(5 << 22, 1 << 22) == ("memory", 5)
    assert bound(None, 1000) == (None, None)


@pytest.mark.parametrize(
    ("layer", "shape", "spared"),
    [(nn.Linear(96, 64), (50, 96), 1), (nn.Conv2d(32, 32, 3), (1, 32, 14, 14), 4)],
)
def test_the_profile_allows_a_kernel_the_compute_time_that_the_tuner_does(layer, shape, spared):
    x = torch.randn(shape)
    compiled = mlirpipe.compile(layer, (x,))
    profile, kernel = compiled.profile(x), max(compiled.kernels, key=lambda kernel: kernel.flops)
    (event,) = profile.by_kernel()[kernel.name].events
    tuners = roofline_of(kernel._use, profile._peaks, frozenset(), 0).compute_seconds
    assert event.limits["compute"] == pytest.approx(tuners)
    assert tuners * profile._peaks.flops_per_second == pytest.approx(
        kernel.flops / spared, rel=0.02
    )


def test_the_three_largest_losses_are_put_in_words():
    """The times are made up, so the order is known."""
    layer = nn.Linear(24, 24)

    def model(x):
        return torch.fft.rfft(layer(x).softmax(1)), x.T.contiguous()

    profile = mlirpipe.compile(model, (X,)).profile(X)
    seconds = {"aten.fft_rfft.default": 3.0, "copy_0": 2.0, "matmul_0": 4.0, "softmax_0": 1.0}
    events = [replace(event, seconds=seconds[event.name]) for event in profile._events]
    profile = replace(profile, _events=events)
    roof, fallback, layout = profile.losses
    assert (roof.kind, fallback.kind, layout.kind) == ("roof", "fallback", "layout")
    assert [loss.seconds for loss in profile.losses] == pytest.approx([4, 3, 2], rel=1e-3)
    assert re.search(r"matmul_0 .* bound by .* flops for each byte.*mlirpipe tune", str(roof))
    assert profile.summary.fallbacks[0].reason in fallback.finding
    assert "changes a layout" in layout.finding
    assert str(profile).index("Largest losses") < str(profile).index("  scope ")
    assert profile.to_dict()["losses"][1]["kernel"] == "aten.fft_rfft.default"


def test_eagers_time_stands_beside_each_scope(profile):
    own = [row.eager_seconds for row in profile.by_scope().values()]
    assert len(own) == 4 and min(own) > 0
    assert profile.total.eager_seconds > profile.by_scope(1)["layers"].eager_seconds > sum(own[:2])
    assert re.search(r"Eager takes.*scope +eager +time", str(profile), re.DOTALL)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout, self.seen = nn.Linear(24, 24), nn.Dropout(), []

    def forward(self, x, *, scale):
        self.seen.append(scale)
        return self.dropout(self.dense(self.dense(x.mul_(scale))))


def test_timing_eager_leaves_the_model_and_the_inputs_alone():
    model, x = Twice(), X.clone()
    compiled = mlirpipe.compile(model, (x,), {"scale": 2})
    seen, rows = list(model.seen), compiled.profile(x, scale=2).by_scope()
    assert rows["dense"].eager_seconds > 0 and rows["dense@1"].eager_seconds > 0
    assert model.seen == seen and "forward" not in vars(model.dense)
    assert torch.equal(x, X)


def test_a_function_is_timed_whole_and_a_model_with_state_not_at_all():
    norm = nn.BatchNorm1d(24)
    assert mlirpipe.compile(lambda x: norm(x), (X,)).profile(X).total.eager_seconds is None
    assert norm.num_batches_tracked == 0
    norm.eval()
    profile = mlirpipe.compile(lambda x: norm(x), (X,)).profile(X)
    assert profile.total.eager_seconds > 0
    assert [row.eager_seconds for row in profile.by_scope().values()] == [None]


def test_a_model_that_eager_can_no_longer_run_is_profiled_with_a_warning():
    model = nn.Sequential(nn.Linear(24, 24, bias=False))
    compiled = mlirpipe.compile(model, (X,))
    model.append(nn.Linear(5, 5))
    with pytest.warns(UserWarning, match="eager was not timed.*shapes"):
        assert compiled.profile(X).total.eager_seconds is None


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_a_kernel_is_built_once_for_the_first_page_and_never_again(
    target, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path))
    compiled = mlirpipe.compile(torch.relu, (X,), target=target, emulate=target != "cpu")
    profile, builds, scheduled = compiled.profile(X), [], KernelBuilder._scheduled
    monkeypatch.setattr(KernelBuilder, "_scheduled", lambda *a: builds.append(a) or scheduled(*a))
    profile.to_html(tmp_path / "first.html", progress=True)
    assert "1 of 1" in capsys.readouterr().err
    profile.to_html(tmp_path / "second.html")
    assert len(builds) == 1
    page, (kernel,) = (tmp_path / "second.html").read_text(), compiled.kernels
    assert page == (tmp_path / "first.html").read_text()
    assert all(kernel.ir(stage) in html.unescape(page) for stage in ("llvm", "asm"))


def test_many_scopes_are_spelt_as_a_pattern():
    scopes = [f"layer.{number}.{name}" for number in range(12) for name in ("query", "key")]
    assert scope_pattern([*scopes, "head"]) == "layer.*.{query,key} and 1 more"
    assert scope_pattern([""]) == "(model)"
