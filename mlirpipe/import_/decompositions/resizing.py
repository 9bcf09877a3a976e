"""Nearest-neighbour, linear and cubic resizing, and their gradients, one dimension at a time.

Which pixel is the nearest, in eager, depends on its rounding, and on shortcuts that only some of
its kernels take. So at fixed sizes the picks are read off eager itself. At run-time sizes they are
computed, under guards that leave out the sizes at which those kernels disagree.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from mlirpipe.import_.decompositions.indexing import select
from mlirpipe.import_.decompositions.table import decomposes, widen, with_size
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import aten
from mlirpipe.import_.sizes.sym_numbers import likely, surely
from mlirpipe.import_.sizes.symbols import Unsupported
from mlirpipe.sizes import is_static

_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)
_VECTOR_CHANNELS = 4
"""From this many channels on, eager has a separate kernel for channels-last tensors."""
_FIRST_DISPUTED_FACTOR = 20
"""In the mode `nearest-exact`, eager's kernels break a tie differently at a factor of 20.5."""
_CUBIC_SLOPE = -0.75
"""The constant of cubic convolution that eager uses."""

Scales = Sequence[float | None]
Taps = list[tuple[Tensor, Tensor]]
"""The positions that a result is made from, each with its weight."""


@dataclass(frozen=True)
class _Line:
    """How one dimension of `size` pixels becomes `count` pixels."""

    dim: int
    size: int
    count: int
    scale: float | None
    align_corners: bool

    def lengths(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return p.full([], self.size, dtype), p.full([], self.count, dtype)

    def step(self, dtype: torch.dtype) -> Tensor:
        """How far apart in the source two neighbours of the result are."""
        old, new = self.lengths(dtype)
        if self.align_corners:
            return (old - 1) / (new - 1).clamp(min=1)
        return p.full([], 1 / self.scale, dtype) if self.scale else old / new

    def places(self, at: Tensor, dtype: torch.dtype) -> Tensor:
        """Where in the source the centres of the result's pixels `at` lie."""
        at, step = p.cast(at, dtype), self.step(dtype)
        return at * step if self.align_corners else (at + 0.5) * step - 0.5

    def repeats(self) -> int | None:
        """How often each pixel is the nearest, if no rounding can make that uneven."""
        if surely(self.size == 1):
            return self.count
        exact = (n for n in _EXACT_FACTORS if self.scale in (None, n))
        return next((n for n in exact if surely(self.count == n * self.size)), None)

    def readers(self, span: int) -> Tensor:
        """For each source pixel, a run of results that has all that read it, and some more.

        A result reads `span` pixels. The run may go beyond either end of the result.
        """
        up, down, centre = self.count, self.size, 1
        if self.align_corners:
            up, down, centre = self.count - 1, torch.sym_max(self.size - 1, 1), 0
        elif self.scale:
            p.require(self.count == torch.sym_int(self.size * self.scale), "its scale does not fit")
            up, down = Fraction(self.scale).limit_denominator().as_integer_ratio()
        own: Tensor = p.iota(self.size)
        first = ((2 * own + centre - span) * up - centre * down) // (2 * down)
        # Rounding can tip the nearest pixel. Other taps fade to nothing at the ends of the run.
        return first[:, None] + p.iota(-(-span * up // down) + 1 + (span == 1))

    def along(self, table: Tensor, tensor: Tensor) -> Tensor:
        """`table`, shaped to broadcast over the later dimensions of `tensor`."""
        return p.reshape(table, [*table.shape] + [1] * (tensor.dim() - 1 - self.dim))


def _lines(
    sizes: Sequence[int], counts: Sequence[int], scales: Scales, align_corners: bool = False
) -> list[_Line]:
    """`sizes` has the batch and the channels too. Scales may be left out."""
    rows = zip(sizes[2:], counts, [*scales, *[None] * len(counts)], strict=False)
    return [_Line(dim, *row, align_corners) for dim, row in enumerate(rows, 2)]


def _nearest_taps(is_exact: bool, line: _Line, at: Tensor, dtype: torch.dtype) -> Taps:
    step, steps = line.step(torch.float32), p.cast(at, torch.float32)
    if line.scale and not is_exact:  # Eager ignores the scale if the size stays or doubles.
        old, new = line.lengths(torch.float32)
        step = torch.where((new == old) | (new == 2 * old), old / new, step)
    places = (steps + 0.5 if is_exact else steps) * step
    return [(p.cast(places, torch.int64).clamp(max=line.size - 1), p.full([], 1, dtype))]


def _linear_taps(line: _Line, at: Tensor, dtype: torch.dtype) -> Taps:
    keeps_size = torch.eq(*line.lengths(dtype))  # Eager then ignores the scale.
    places = torch.where(keeps_size, p.cast(at, dtype), line.places(at, dtype).clamp(min=0))
    below = p.cast(places, torch.int64).clamp(max=line.size - 1)
    above = torch.where(keeps_size, below, below + 1).clamp(max=line.size - 1)
    share = (places - below).clamp(0, 1)
    return [(below, 1 - share), (above, share)]


def _cubic_taps(line: _Line, at: Tensor, dtype: torch.dtype) -> Taps:
    places, a = line.places(at, dtype), _CUBIC_SLOPE
    below = p.cast(places.floor(), torch.int64).clamp(max=line.size - 1)
    share = (places - below).clamp(0, 1)
    near = [((a + 2) * x - (a + 3)) * x * x + 1 for x in (share, 1 - share)]
    far = [((a * x - 5 * a) * x + 8 * a) * x - 4 * a for x in (share + 1, 2 - share)]
    weights = enumerate([far[0], *near, far[1]], -1)
    return [((below + offset).clamp(0, line.size - 1), weight) for offset, weight in weights]


def _nearest(
    op: OpOverload, is_exact: bool, tensor: Tensor, counts: Sequence[int], *scales: float | None
) -> Tensor:
    result = tensor
    for line in _lines(tensor.shape, counts, scales):
        dim, size, repeats = line.dim, line.size, line.repeats()
        if repeats is None:
            is_fixed = is_static(*p.sizes_of([size, *counts]))
            if not is_fixed and _kernels_agree(line, is_exact, tensor.dtype):
                ((picks, _),) = _nearest_taps(is_exact, line, p.iota(line.count), torch.float32)
            else:
                picks, repeats = _eager_picks(op, tensor, line, [*map(int, counts)])
        if repeats is None:
            result = select(result, dim, picks, check="")
        else:  # A view, which needs no table.
            copies = with_size(result.shape, dim, size, repeats)
            repeated = p.expand(result.unsqueeze(dim + 1), copies)
            result = p.reshape(repeated, with_size(result.shape, dim, size * repeats))
    return result


def _kernels_agree(line: _Line, is_exact: bool, dtype: torch.dtype) -> bool:
    """Whether all of eager's kernels pick as `_nearest_taps` does."""
    if dtype == torch.float64:  # Some of them then compute positions in float64.
        return False
    if is_exact:
        return bool(line.count <= _FIRST_DISPUTED_FACTOR * line.size)
    return not line.scale or all(line.scale == n or line.count != n * line.size for n in (1, 2))


def _eager_picks(
    op: OpOverload, source: Tensor, line: _Line, counts: list[int]
) -> tuple[Tensor, int | None]:
    """The position that eager reads for each result, and how often it reads each, if evenly."""
    rank, dim, size = len(counts), line.dim, int(line.size)
    # Eager picks a 2-d kernel by the result's height and width. Elsewhere one line is enough.
    counts = counts if rank == 2 else with_size([1] * rank, dim - 2, counts[dim - 2])
    scales = [line.scale if each == dim else None for each in range(2, rank + 2)]
    dtype = torch.float64 if source.dtype == torch.float64 else torch.float32
    may_be_vectorised = rank > 1 and not surely(source.shape[1] < _VECTOR_CHANNELS)
    with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
        numbers = torch.arange(size, device="cpu")
        probes = [numbers.to(dtype).view(with_size([1] * (rank + 2), dim, size))]
        if may_be_vectorised:
            probes.append(torch.stack([probes[0][:, 0]] * _VECTOR_CHANNELS, -1).movedim(-1, 1))
        place = tuple(slice(None) if each == dim else 0 for each in range(rank + 2))
        first, *others = (op(probe, counts, *scales)[place].long() for probe in probes)
        if not all(first.equal(other) for other in others):
            raise Unsupported(
                "which pixels it picks depends on how its input is laid out in memory"
            )
        repeats = len(first) // size
        is_even = first.equal(numbers.repeat_interleave(repeats))
    return p.literal(first), repeats if is_even else None


def _in_cheapest_order(lines: list[_Line], shrinks: Callable[[_Line], Any]) -> list[_Line]:
    """Only the last dim's pass gathers, so it gets the fewest pixels."""
    *outer, last = lines
    before = [line for line in outer if likely(shrinks(line))]
    after = [line for line in outer if not likely(shrinks(line))]
    return [*before, last, *reversed(after)]


def _interpolate(
    taps_of: Callable[..., Taps],
    tensor: Tensor,
    counts: Sequence[int],
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    p.require(tensor.is_floating_point(), "PyTorch rounds its integers in a way of its own")
    result, lines = widen(tensor), _lines(tensor.shape, counts, scales, align_corners)
    for line in _in_cheapest_order(lines, lambda line: line.count < line.size):
        terms = [
            select(result, line.dim, index, check="") * line.along(weight, result)
            for index, weight in taps_of(line, p.iota(line.count), result.dtype)
        ]
        result = reduce(torch.add, terms)
    return p.cast(result, tensor.dtype)


def _collect(taps_of: Callable[..., Taps], span: int, gradient: Tensor, line: _Line) -> Tensor:
    """Each source pixel collects from the results that read it, so nothing is scattered."""
    if span == 1 and (repeats := line.repeats()) is not None:
        copies = with_size(gradient.shape, line.dim, line.size, repeats)
        return p.reshape(gradient, copies).sum(line.dim + 1)
    run, own = line.readers(span), p.iota(line.size)[:, None]
    at = run.clamp(0, line.count - 1)
    taps = [(index == own, weight) for index, weight in taps_of(line, at, gradient.dtype)]
    is_read = reduce(torch.logical_or, (hits for hits, _ in taps)) & (at == run)
    shares = select(gradient, line.dim, at, check="")
    if span > 1:
        weights = reduce(torch.add, (torch.where(hits, weight, 0) for hits, weight in taps))
        shares = shares * line.along(weights, gradient)
    return torch.where(line.along(is_read, gradient), shares, 0).sum(line.dim + 1)


def _backward(
    taps_of: Callable[..., Taps],
    span: int,
    gradient: Tensor,
    counts: Sequence[int],
    sizes: Sequence[int],
    *options: Any,
) -> Tensor:
    align_corners, *scales = (False, *options) if span == 1 else options
    result, lines = widen(gradient), _lines(sizes, counts, scales, align_corners)
    # Eager's cubic gradient ignores the scales if no size changes, though its result did not.
    if taps_of is _cubic_taps and any(scales) and all(line.count == line.size for line in lines):
        return p.same(gradient)
    for line in _in_cheapest_order(lines, lambda line: line.size < line.count):
        result = _collect(taps_of, span, result, line)
    return p.cast(result, gradient.dtype)


def by_counts_or_factors(
    resize: Callable[..., Tensor], tensor: Tensor, counts: Sequence[int] | None, *options: Any
) -> Tensor:
    """A `vec` overload, whose last option is the scale factors, in terms of the default one."""
    *flags, factors = options
    if factors:
        pairs = zip(tensor.shape[2:], factors, strict=True)
        counts = [size * int(n) if n == int(n) else torch.sym_int(size * n) for size, n in pairs]
    return resize(tensor, counts, *flags, *(factors or ()))


COMPILED_RESIZES: list[str] = []


def _register(name: str, resize: Callable[..., Tensor], backward: Callable[..., Tensor]) -> None:
    COMPILED_RESIZES.append(name)
    decomposes(getattr(aten, name).default)(resize)
    decomposes(getattr(aten, name).vec)(partial(by_counts_or_factors, resize))
    decomposes(getattr(aten, f"{name}_backward").default)(backward)


for _rank in (1, 2, 3):
    for _name, _is_exact in ("upsample_nearest{}d", False), ("_upsample_nearest_exact{}d", True):
        _register(
            _name.format(_rank),
            partial(_nearest, getattr(aten, _name.format(_rank)).default, _is_exact),
            partial(_backward, partial(_nearest_taps, _is_exact), 1),
        )
for _name, _taps_of, _span in (
    ("upsample_linear1d", _linear_taps, 2),
    ("upsample_bilinear2d", _linear_taps, 2),
    ("upsample_trilinear3d", _linear_taps, 2),
    ("upsample_bicubic2d", _cubic_taps, 4),
):
    _register(_name, partial(_interpolate, _taps_of), partial(_backward, _taps_of, _span))
