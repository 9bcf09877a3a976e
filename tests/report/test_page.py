"""The HTML report, used in a browser on a wide screen and a narrow one."""

import re
import shutil

import pytest
import torch
from browser import Browser
from profiled import HOSTILE, Net, X
from saved_fixture import FOLDER, inputs
from torch import nn

import mlirpipe

WIDTHS = [1280, 640]
SPECIAL = ["bessel_j0", "i0e", "i1e", "airy_ai", "spherical_bessel_j0", "scaled_modified_bessel_k1"]


class Special(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.a_projection_with_a_name_as_long_as_some_have = nn.Linear(24, 24, bias=False)
        self.function = getattr(torch.special, name)

    def forward(self, x):
        return self.function(self.a_projection_with_a_name_as_long_as_some_have(x))


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """In the page of many fallbacks, equal matmuls crowd one spot of the roofline."""
    many = nn.Sequential(nn.Linear(24, 24, bias=False), nn.Dropout(), *map(Special, SPECIAL * 2))
    args, kwargs = inputs()
    profiles = {
        "model": mlirpipe.compile(Net(), (X,)).profile(X),
        "saved": mlirpipe.load(FOLDER / "v1-cpu.mlp").profile(*args, **kwargs),
        "fallbacks": mlirpipe.compile(many, (X,)).profile(X),
    }
    paths = {name: tmp_path_factory.mktemp("page") / f"{name}.html" for name in profiles}
    for name, profile in profiles.items():
        profile.to_html(paths[name])
    return paths


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    browser = Browser(tmp_path_factory.mktemp("browser"))
    yield browser
    browser.close()


def kernel_id(browser, name):
    return browser.value(
        f"all('.kernel').find((e) => e.querySelector('.name').lastChild.innerText == {name!r}).id"
    )


def is_on_screen(browser, selector):
    box = browser.value(f"all({selector!r})[0].getBoundingClientRect().toJSON()")
    return -1 <= box["top"] < 690


@pytest.mark.parametrize("name", ["model", "saved", "fallbacks"])
def test_the_page_stands_alone_and_its_links_lead_somewhere(name, pages):
    text = pages[name].read_text()
    ids = re.findall(r' id="([^"]*)"', text)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r' (?:href|src)="([^"]*)"', text)) <= {f"#{name}" for name in ids}
    assert text.count("<script") == 1
    assert "<img" not in text


def test_a_dot_leads_to_its_kernel_and_its_ir_to_the_source(browser, pages):
    browser.open(pages["model"], 1280)
    assert browser.texts(".listing") == []
    kernel = kernel_id(browser, "1/matmul_0")
    browser.click(f"#{kernel.replace('kernel', 'dot')} circle")
    assert "transform.named_sequence" in browser.texts(".listing")[0]
    browser.click(f"#{kernel} [role=tab]:nth-child(2)")
    (linalg,) = browser.texts(".listing")
    assert "linalg.matmul" in linalg or "linalg.generic" in linalg
    assert "loc(" not in linalg
    browser.click(".listing a")
    assert "The line that is linked" in browser.texts(":target")[0]
    assert is_on_screen(browser, ":target")
    assert "aten.fft_rfft.default" in browser.texts("#fallbacks")[0]


def test_modules_have_classes_eagers_time_and_a_row_for_their_own_ops(browser, pages):
    browser.open(pages["model"], 1280)
    browser.click("[data-open=true]")
    assert browser.texts("#modules .name > span") == [
        "Net",
        "layers",
        "0",
        "1",
        "spectrum",
        HOSTILE,
    ]
    assert browser.texts("#modules small") == [
        "Sequential",
        "Linear",
        "Linear",
        "Spectrum",
        "Linear",
    ]
    heading, *times = browser.texts("#modules .row > :nth-child(3)")
    assert heading == "Eager" and all(re.fullmatch(r"[\d.,]+ [mu]s", each) for each in times)

    browser.open(pages["fallbacks"], 1280)
    browser.click("[data-open=true]")
    own = [row.split("\n") for row in browser.texts("#modules .row") if "(own ops)" in row]
    assert len(own) == 12
    assert all(row[1].endswith("s") and "aten.special_" in row[-1] for row in own)
    assert browser.texts(".file b") == ["test_page.py"], "torch's own files are not linked"


def test_a_shared_kernel_lists_every_module_that_runs_it(browser, pages):
    browser.open(pages["model"], 1280)
    browser.click(f"#{kernel_id(browser, 'matmul_0')} .name > :last-child")
    assert browser.texts(".scopes a") == ["layers.0", "layers.1"]
    assert browser.texts(".body td:nth-child(2)") == ["layers.*"]
    browser.click("[data-open=false]")
    browser.click(".scopes a:last-child")
    assert browser.texts(":target .name") == ["1 Linear"]


def test_tabs_follow_the_arrow_keys(browser, pages):
    browser.open(pages["model"], 1280)
    browser.click(f"#{kernel_id(browser, 'matmul_0')} .name > :last-child")
    browser.click("[role=tab]")
    for key, stage in [
        *[("ArrowRight", "linalg"), ("ArrowRight", "scheduled"), ("Home", "schedule")],
        *[("ArrowLeft", "asm"), ("ArrowRight", "schedule"), ("End", "asm")],
    ]:
        browser.press(key)
        assert browser.value("all('.listing').map((e) => e.dataset.stage)") == [stage]
        assert browser.value("document.activeElement.innerText") == stage


@pytest.mark.parametrize("width", WIDTHS)
def test_rows_and_dots_lead_to_each_other_and_back_returns(width, browser, pages):
    browser.open(pages["fallbacks"], width)
    link = ".kernel a.rank"
    browser.scroll_to(link)
    number, start = browser.texts(link)[0], browser.value("scrollY")
    browser.click(link)
    assert browser.texts(".dot:target text") == [number]
    assert is_on_screen(browser, ":target") and browser.value("scrollY") != start
    browser.back()
    assert browser.value("scrollY") == start

    browser.scroll_to(".dot circle")
    start = browser.value("scrollY")
    browser.click(".dot circle")
    assert browser.value("all('.kernel[open]').map((e) => e.id)") == [f"kernel-{number}"]
    assert is_on_screen(browser, ":target") and browser.value("scrollY") != start
    browser.back()
    assert browser.value("scrollY") == start


COVERED_DOTS = """
all(".dot circle").filter((circle) => {
  circle.scrollIntoView({ block: "center" });
  const box = circle.getBoundingClientRect();
  return [[0.5, 0.5], [0.2, 0.5], [0.8, 0.5], [0.5, 0.2], [0.5, 0.8]].some(([x, y]) => {
    const top = document.elementFromPoint(box.x + x * box.width, box.y + y * box.height);
    return top?.closest(".dot") !== circle.parentElement;
  });
}).map((circle) => circle.parentElement.id)"""
CUT_OFF = """
for (const details of document.querySelectorAll("details")) details.open = true;
all("body *").filter((element) => {
  if (element.closest(".listing > *")) return false;
  const box = element.getBoundingClientRect();
  const spills = element.matches(".row > *, td") && element.scrollWidth > element.clientWidth + 1;
  return spills || box.left < 0 || box.right > document.documentElement.clientWidth;
}).map((element) => element.outerHTML.slice(0, 100))"""


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["model", "saved", "fallbacks"])
def test_nothing_is_covered_or_cut_off(name, width, browser, pages):
    browser.open(pages[name], width)
    assert browser.texts("h2")[0] == "Largest losses"
    assert browser.texts(".dot text") == browser.texts(".legend .rank") != []
    assert browser.value(COVERED_DOTS) == []
    assert browser.value(CUT_OFF) == []
    assert ("A saved program holds no IR." in browser.texts(".body p")) == (name == "saved")
