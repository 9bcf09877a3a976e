"""Default schedules for ranges of run-time sizes, since no one tile suits both 16 rows and 16,000.

A kernel's sizes are followed from their least values upwards. Of the defaults that static kernels
of those sizes would get, the fewest are kept that are nearly as quick, by a rough estimate.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Protocol, TypeVar

from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.rows import Rows, RowWork
from mlirpipe.gpu.mapping.runs import MAX_WIDTH
from mlirpipe.gpu.tilings import LAUNCH_CLOCKS, Shape, default_attention_choice, usual
from mlirpipe.gpu.work import classify, split_around_attention
from mlirpipe.index_ir.tensor import Graph
from mlirpipe.records.decisions import Choices
from mlirpipe.records.ranges import Bounds, Range
from mlirpipe.runtime.gpu.specs import WARP_SIZE, GpuSpec
from mlirpipe.schedule.choices import current_record
from mlirpipe.sizes import Floor, Size, is_static, symbol, terms_of, typical

Setting = TypeVar("Setting", bound=Hashable)

UNTILED, _LONGEST_HEAD = "untiled", "longest_head"
"""Choices that only a range makes. They are no knobs, so no record can apply them to all sizes."""
_HEADS, _USUAL_TILE = (64, 128), 64
"""The bounds on a head size that varies, and the queries and keys in a tile of those builds."""
_MOST_EXTRA_BUILDS = 3
"""Beside the build for the usual sizes. Each takes as long to compile as that does."""
_TOLERANCE = 0.1
"""A kernel gets no more builds once no size is estimated to lose this share of its time."""
_DOUBT = 0.03
"""What any setting but a size's own default is taken to lose, since the estimate is rough."""
_GROWTHS = sorted({1, *(step << n for step in (2, 3) for n in range(18))})
"""The factors by which sizes are tried. Ranges end at these, and so at whole tiles."""
_PLENTY = 1 << 26
"""So many results keep any GPU busy with its largest tiles."""
_FEWEST_PIXELS = 32
"""A size that a stride has divided is taken to count pixels, of which there are never very few."""
_SHORT_ROW, _SHORT_ROW_LANES, _LONG_ROW = 16, 2, 1024
"""A short row would leave half a warp idle, and a long one takes it 32 steps."""
_FEW_QUERIES = 16
"""As in decoding, they fit one tile, and only the keys can be shared among blocks."""


class Defaults(Protocol[Setting]):
    """How the schedule of one kernel follows its shape."""

    @property
    def shape(self) -> Shape: ...

    def at(self, shape: Shape) -> Setting: ...

    def clocks(self, setting: Setting, shape: Shape) -> float: ...

    def choices(self, setting: Setting) -> Choices: ...


def offer_for_matmul(defaults: Defaults[Setting], task: Task) -> None:
    """Ranges of the number of results, or of K if that alone varies. Call it before any knob.

    A single row, as in decoding, gets no tiles.
    """
    if not _wants_ranges(shape := defaults.shape):
        return
    varying = [size for size in shape if not is_static(size)]
    if varying in ([shape.rows], [shape.columns]) and _least(varying[0]) == 1:
        work = classify(task, may_tile=False)
        if isinstance(work, RowWork) and work.is_contiguous:
            _add({varying[0]: Range(1, 2)}, {UNTILED: 1})
    by_k = is_static(shape.tiles(1, 1))
    _offer(defaults, shape, lambda each: each.k if by_k else each.tiles(1, 1))


def offer_for_attention(defaults: Defaults[Setting]) -> None:
    """Ranges of the number of queries in all heads. A few queries go by their keys instead."""
    if not _wants_ranges(shape := defaults.shape):
        return
    decoding = shape._replace(batch=_least(shape.batch), rows=_least(shape.rows))
    has_few = shape.rows <= _FEW_QUERIES and not is_static(shape.columns)
    if has_few or is_static(shape.batch, shape.rows):
        return _offer(defaults, decoding, lambda each: each.columns)
    if not is_static(shape.rows) and shape.rows != shape.columns and decoding.rows <= _FEW_QUERIES:
        few = {shape.rows: Range(0, _FEW_QUERIES + 1)}
        _offer(defaults, decoding, lambda each: each.columns, few, most=2)
    return _offer(defaults, shape, lambda each: each.batch * each.rows)


def offer_for_rows(default: Rows, lanes: Sequence[int]) -> None:
    """A warp for each row would mostly idle on short ones, and take many steps on long ones."""
    length = default.work.reduced
    if _wants_ranges([length]) and default.work.is_contiguous and default.lanes == WARP_SIZE:
        _add({length: Range(1, _SHORT_ROW + 1)}, {"lanes": _SHORT_ROW_LANES})
        if default.threads in lanes:
            _add({length: Range(_LONG_ROW)}, {"lanes": default.threads})


def offer_for_heads(graph: Graph, spec: GpuSpec) -> None:
    """Attention whose head size varies is one launch only where that size has a bound."""
    for longest in _HEADS if _wants_ranges([each.size for each in graph.arguments]) else ():
        if not (fused := split_around_attention(graph, longest)):
            return
        work, busy = fused[1], Shape(spec.multiprocessors, _USUAL_TILE, _USUAL_TILE, longest)
        choice = default_attention_choice(work, spec, busy)
        if is_static(*work.heads) or not choice:
            return
        bounds: dict[Size, Range] = {}
        for size in (size for size in work.heads if not is_static(size)):
            bounds |= {size: Range(1, longest + 1), size % MAX_WIDTH: Range(0, 1)}
        _add(bounds, {_LONGEST_HEAD: longest, **choice._asdict()})


def longest_head() -> int:
    return int(current_record().choices.get(_LONGEST_HEAD, 0))


def _wants_ranges(sizes: Sequence[Size]) -> bool:
    record = current_record()
    # The choices would also reach the knobs of a user's schedule that ran before.
    return record.ranges == [] and not record.decisions and not is_static(*sizes)


def _add(bounds: Bounds, choices: Choices) -> None:
    ranges = current_record().ranges
    assert ranges is not None
    ranges.append((bounds, choices))


def _offer(
    defaults: Defaults[Setting],
    shape: Shape,
    measure: Callable[[Shape], Size],
    within: Bounds | None = None,
    most: int = _MOST_EXTRA_BUILDS,
) -> None:
    """Cut the values of `measure` into ranges. Those that the usual build serves are left out."""
    size = measure(defaults.shape)
    shapes = list({measure(each): each for each in _growing(shape)}.values())
    built = defaults.at(defaults.shape.usual)
    served = zip(_settings(defaults, shapes, built, most), map(measure, shapes), strict=True)
    runs = [
        (setting, max(value for _, value in run))
        for setting, run in itertools.groupby(served, lambda pair: pair[0])
    ]
    least = 1
    for number, (setting, greatest) in enumerate(runs, 1):
        own = Range(least, greatest + 1 if number < len(runs) else None)
        if setting != built or within:
            _add({**(within or {}), size: own}, defaults.choices(setting))
        least = greatest + 1


def _settings(
    defaults: Defaults[Setting], shapes: Sequence[Shape], built: Setting, most: int
) -> list[Setting]:
    """A setting for each shape: `built`, or one of at most `most` others."""
    own = list(map(defaults.at, shapes))

    def loss(setting: Setting, best: Setting, shape: Shape) -> float:
        ours, least = (LAUNCH_CLOCKS + defaults.clocks(each, shape) for each in (setting, best))
        return 0 if setting == best else max(ours / least - 1, _DOUBT)

    losses = {
        setting: [loss(setting, *pair) for pair in zip(own, shapes, strict=True)]
        for setting in (built, *own)
    }

    def losses_with(kept: Sequence[Setting]) -> list[float]:
        return list(map(min, zip(*(losses[setting] for setting in kept), strict=True)))

    kept: tuple[Setting, ...] = (built,)
    others = list(losses)[1:]
    while len(kept) <= most and max(losses_with(kept)) > _TOLERANCE:
        sets = ((built, *more) for more in itertools.combinations(others, len(kept)))
        kept = min(sets, key=lambda each: sum(losses_with(each)))
    return [min(kept, key=lambda setting: losses[setting][n]) for n in range(len(shapes))]


def _growing(shape: Shape) -> Iterator[Shape]:
    """Each run-time side grows alike. A batch that varies grows once they have a usual length."""
    longest = 1 if is_static(*shape[1:]) else usual(symbol(0))
    for growth in _GROWTHS:
        of_sides = growth if is_static(shape.batch) else min(growth, longest)
        factors = max(growth // longest, 1), of_sides, of_sides, of_sides
        grown = Shape(*map(_grown, shape, factors))
        yield grown
        if grown.tiles(1, 1) > _PLENTY:
            return


def _grown(size: Size, factor: int) -> int:
    return size if is_static(size) else _least(size) * factor


def _least(size: Size) -> int:
    is_strided = any(isinstance(atom, Floor) for monomial in terms_of(size) for atom in monomial)
    return max(typical(size, 1), _FEWEST_PIXELS if is_strided else 1)
