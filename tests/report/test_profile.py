"""`compiled.profile`, its trace and its page, and kernels in `torch.profiler`."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from saved_fixture import FOLDER, Fixture, inputs
from torch import nn

import mlirpipe
from mlirpipe.report.text import scope_pattern

HOSTILE = """</pre></title><script>alert("it's")</script><img src=x onerror=alert(1)> loc( é"""


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(24, 24, bias=False) for _ in range(2)))
        self.spectrum = Spectrum()
        self.add_module(HOSTILE, nn.Linear(13, 5, bias=False))

    def forward(self, x):
        return getattr(self, HOSTILE)(self.spectrum(self.layers(x)))  # The line that is linked.


X = torch.randn(9, 24)


@pytest.fixture(scope="module")
def compiled():
    return mlirpipe.compile(Net(), (X,))


@pytest.fixture(scope="module")
def profile(compiled):
    return compiled.profile(X)


@pytest.fixture(scope="module")
def page(profile, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    profile.to_html(path)
    return path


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


def test_the_page_stands_alone_and_its_links_lead_somewhere(page):
    text = page.read_text()
    links = set(re.findall(r' (?:href|src)="([^"]*)"', text))
    assert links <= {f"#{name}" for name in re.findall(r' id="([^"]*)"', text)}
    assert text.count("<script") == 1
    assert "<img" not in text


VISIT = """<script>
const seen = {};
const click = (node) => node.dispatchEvent(new MouseEvent("click", { bubbles: true }));
const visible = (selector) =>
  [...document.querySelectorAll(selector)].filter((node) => node.checkVisibility());
click(document.querySelector("[data-open=true]"));
seen.modules = visible("#modules .name").map((node) => node.textContent);
seen.hidden = visible(".listing").length;
click([...document.querySelectorAll("circle")].find((c) => c.textContent.includes("1/matmul_0")));
seen.schedule = visible(".listing")[0].innerText;
click(visible("[role=tab]").find((tab) => tab.textContent === "linalg"));
seen.linalg = visible(".listing").map((node) => node.innerText);
const link = visible(".listing a")[0];
click(link);
seen.source = visible(link.getAttribute("href"))[0].innerText;
seen.fallbacks = document.querySelector("#fallbacks").innerText;
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_works_in_a_browser(page, tmp_path):
    visited = tmp_path / "visited.html"
    visited.write_text(page.read_text().replace("</body>", f"{VISIT}</body>"))
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path}"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--disable-quic", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", visited.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert seen["modules"] == ["Net", "layers", "0", "1", "spectrum", HOSTILE]
    assert seen["hidden"] == 0
    assert "transform.named_sequence" in seen["schedule"]
    (linalg,) = seen["linalg"]
    assert "linalg.generic" in linalg
    assert "loc(" not in linalg
    assert "The line that is linked" in seen["source"]
    assert "aten.fft_rfft.default" in seen["fallbacks"]


def test_many_scopes_are_spelt_as_a_pattern():
    scopes = [f"layer.{number}.{name}" for number in range(12) for name in ("query", "key")]
    assert scope_pattern([*scopes, "head"]) == "layer.*.{query,key} and 1 more"
    assert scope_pattern([""]) == "(model)"
