"""The HTML report, used in a browser on a wide screen and a narrow one."""

import math
import re
import shutil
from dataclasses import replace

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


class Attention(nn.Module):
    def forward(self, x):
        heads = x.view(1, 9, 3, 8).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return mixed.transpose(1, 2).reshape(9, 24)


class Block(nn.Module):
    """The slow matmul takes in attention's last views. PyTorch makes two views, for two reasons."""

    def __init__(self):
        super().__init__()
        self.attention, self.token_type_embeddings = Attention(), nn.Linear(24, 8192, bias=False)

    def forward(self, x):
        spectrum = torch.fft.rfft(x).view(3, -1)
        return self.token_type_embeddings(self.attention(x)), torch.fft.irfft(spectrum).flatten()


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """In the crowd, thirty ops have almost the same place on the roofline."""
    many = nn.Sequential(nn.Linear(24, 24, bias=False), nn.Dropout(), *map(Special, SPECIAL * 2))
    args, kwargs = inputs()
    profiles = {
        "model": mlirpipe.compile(Net(), (X,)).profile(X),
        "saved": mlirpipe.load(FOLDER / "v1-cpu.mlp").profile(*args, **kwargs),
        "block": mlirpipe.compile(Block(), (X,)).profile(X),
        "fallbacks": mlirpipe.compile(many, (X,)).profile(X),
    }
    event = replace(profiles["model"].total.events[0], plan=None)
    crowd = [replace(event, name=f"op_{n}", seconds=event.seconds * 1.01**n) for n in range(30)]
    profiles["crowd"] = replace(profiles["model"], _events=crowd)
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


@pytest.mark.parametrize("width", WIDTHS)
def test_back_returns_to_the_link_though_something_above_has_opened(width, browser, pages):
    browser.open(pages["fallbacks"], width)
    kernel, trail = kernel_id(browser, "matmul_1"), []
    browser.click("[data-open=false]")
    # The second link leads to where the address is already. The third opens the module tree.
    links = [f".file a[href='#{kernel}']"] * 2 + [f"#{kernel} .scopes a:last-child"]
    for link in links:
        trail.append(browser.scroll_to(link)["y"])
        browser.click(link)
        assert is_on_screen(browser, ":target")
    for link, middle in zip(links[::-1], trail[::-1], strict=True):
        browser.back()
        assert browser.value(f"document.activeElement === all({link!r})[0]")
        box = browser.value("document.activeElement.getClientRects()[0].toJSON()")
        assert box["y"] + box["height"] / 2 == pytest.approx(middle, abs=2)
        if link == links[-1]:
            browser.press("Tab")
            assert browser.value(f"document.activeElement === all('#{kernel} td a')[0]")


def test_all_that_pytorch_runs_has_a_reason_and_a_count(browser, pages):
    browser.open(pages["block"], 1280)
    for name, mark, words in [
        ("aten.view.default", ["PyTorch"], "1 such op: complex64 tensors are not supported"),
        ("aten.flatten.using_ints (view)", [], "1 call of what PyTorch does between kernels"),
    ]:
        kernel = kernel_id(browser, name)
        browser.click(f"#{kernel} .name > :last-child")
        assert browser.texts(f"#{kernel} .badge") == mark
        assert words in browser.texts(f"#{kernel} .reason")[0]
    marked = len(browser.texts("#kernels .badge"))
    assert marked == len(browser.texts("#fallbacks td:first-child a")) == 3
    assert browser.texts("#modules .badge") == ["3 in PyTorch"]
    assert any(note.startswith("(view) marks") for note in browser.texts(".note"))


def test_a_modules_row_leads_first_to_its_own_kernel(browser, pages):
    browser.open(pages["block"], 1280)
    row = browser.value("all('#modules .row').find((e) => /^attention/.test(e.innerText)).id")
    own, other = browser.texts(f"#{row} a")
    assert own.endswith("attention_0") and other.endswith("matmul_0")
    assert browser.texts(f"#{row} .minor") == [other]


@pytest.mark.parametrize("width", WIDTHS)
def test_headings_stay_in_view_and_cover_no_target(width, browser, pages):
    browser.open(pages["fallbacks"], width)
    browser.click("[data-open=true]")
    browser.click(".legend a.code")
    heading, target = (
        f"all('{s}')[0].getBoundingClientRect()" for s in ("#kernels .head", ":target")
    )
    assert browser.value(f"{heading}.bottom <= {target}.top")
    for section in ("#modules", "#kernels"):
        browser.value(f"scrollBy(0, all('{section} .rows')[0].getBoundingClientRect().top + 150)")
        on_top = "document.elementFromPoint(innerWidth / 2, 5).closest('.head')"
        assert browser.value(f"{on_top} === all('{section} .head')[0]")


BROKEN_WORDS = r"""
for (const details of document.querySelectorAll("details")) details.open = true;
for (const tab of all("[role=tab]:nth-child(2)")) tab.click();
const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
while (texts.nextNode()) {
  const node = texts.currentNode, range = new Range();
  if (!node.parentElement.checkVisibility() || node.parentElement.matches(".listing pre")) continue;
  for (const word of node.data.matchAll(/(--)?\w{2,}/g)) {
    range.setStart(node, word.index);
    range.setEnd(node, word.index + word[0].length);
    if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
  }
}
broken"""


@pytest.mark.parametrize("width", [1280, 900, 640])
@pytest.mark.parametrize("name", ["block", "fallbacks"])
def test_no_name_or_line_number_breaks_in_the_middle(name, width, browser, pages):
    browser.open(pages[name], width)
    assert browser.value(BROKEN_WORDS) == []
    assert browser.value(CUT_OFF) == []


def test_every_dot_is_at_its_values_however_crowded(browser, pages):
    browser.open(pages["crowd"], 1280)
    assert browser.value(COVERED_DOTS) == []
    ticks = browser.value("""all("#roofline .grid").map(({ x1, x2, y1, nextElementSibling }) =>
        [x1.baseVal.value, x2.baseVal.value, y1.baseVal.value, nextElementSibling.textContent])""")
    across = [(x, text) for x, end, _, text in ticks if x == end]
    up = [(y, text) for x, end, y, text in ticks if x != end]

    def value_at(place, axis):
        (first, low), (second, _) = axis[:2]
        return float(low.replace(",", "")) * math.pow(10, (place - first) / (second - first))

    dots = browser.value("""all(".mark circle").map((circle) =>
        [circle.cx.baseVal.value, circle.cy.baseVal.value, circle.parentElement.textContent])""")
    assert len(dots) == 30
    for x, y, text in dots:
        rate, intensity = re.search(r"([\d.]+) GFLOP/s at ([\d.]+)", text).groups()
        said = pytest.approx([float(intensity), float(rate)], rel=0.02, abs=0.006)
        assert [value_at(x, across), value_at(y, up)] == said


def test_the_prefix_of_a_kernel_is_explained(browser, pages):
    browser.open(pages["model"], 1280)
    assert browser.texts(".note")[0].startswith("1/matmul_0 is a kernel of subgraph 1. Fallbacks")
