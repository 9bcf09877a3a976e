"""The forms that a tile takes at the edges of its tensor, each with code of its own."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlirpipe.cpu.ops.vectorize.memory import MemoryEmitter
from mlirpipe.cpu.ops.vectorize.segments import Segment, segments
from mlirpipe.cpu.ops.vectorize.tile import Tile
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.emitter import Lane, PartialLane
from mlirpipe.index_ir.expr import AxisValues, Expr
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.rounding import ceil_div

_FEW_ROWS = 6
"""Fewer rows than this make one tile. Split further, they would leave the FMA units idle."""


class Variant(NamedTuple):
    points: list[AxisValues]
    """For each of its vectors, the tile's axes, and what is known of the loops around it."""
    is_whole: bool
    """False for the pieces of an edge whose size is known only at run time."""
    share_of_tile: float
    """Its vectors, over those of the largest form."""
    turn: Axis | None
    """The loop in which it takes its columns, if it is too wide to take them at once."""


class Variants:
    """Iterating yields each form with the insertion point in a branch or a loop for that form.

    A static edge is one form. One of a run-time size is done in pieces: along the lanes a masked
    vector at a time, and otherwise an element at a time, or with `halves`, in ever smaller tiles.
    A form of more than `vectors` vectors takes its last dim in turns.
    """

    free_axis: Axis | None = None
    """An axis of the tile that is left as it is, for the caller to loop over."""

    def __init__(
        self, tile: Tile, emitter: MemoryEmitter, lanes: int, halves: bool, vectors: int = 0
    ) -> None:
        self._tile, self._emitter, self._lanes, self._halves = tile, emitter, lanes, halves
        self._vectors = vectors
        self._turn: Axis | None = None
        self._by_width = functools.cache(Lane)

    def each(self, peel: int | None) -> Iterator[Variant]:
        """Yields each form. Along dim `peel`, the tiles between two edges are a form too."""
        tile = self._tile
        along = [a for a in tile.loops if peel is not None and a in tile.position[peel].axes]
        columns = tile.axes[-1].extent if tile.axes else 1
        most = max(1, int(ix.extent(tile.axes[:-1]) * ceil_div(columns, self._lanes)))
        for loops in self._peeled(along[-1]) if along else [{}]:
            sizes = [size.substitute(loops) for size in tile.sizes]
            for choices, is_whole in self._dims(sizes, 0, 1):
                points = (zip(tile.axes, each, strict=True) for each in itertools.product(*choices))
                vectors: list[AxisValues] = [{**dict(point), **loops} for point in points]
                yield Variant(vectors, is_whole, len(vectors) / most, self._turn)

    def _dims(
        self, sizes: list[Index], dim: int, height: int
    ) -> Iterator[tuple[list[list[Index]], bool]]:
        """`height` is the number of points in the dims before `dim`."""
        if dim == len(sizes):
            yield [], True
            return
        axis, lanes = self._tile.axes[dim], self._lanes if dim == len(sizes) - 1 else 1
        is_free = axis is self.free_axis
        forms = [([axis.index], True)] if is_free else self._dim(sizes[dim], axis.extent, lanes)
        for positions, is_whole in forms:
            for turn in self._turns(positions, height) if lanes > 1 else [positions]:
                for others, are_whole in self._dims(sizes, dim + 1, height * len(turn)):
                    yield [turn, *others], is_whole and are_whole

    def _turns(self, vectors: list[Index], height: int) -> Iterator[list[Index]]:
        """A loop over as many of a row's `vectors` as fit beside the other rows, and the rest."""
        width = 1 << max(1, self._vectors // height).bit_length() - 1
        if not self._vectors or len(vectors) <= width:
            yield vectors
            return
        is_ragged = vectors[-1].axes != vectors[0].axes
        turns = (len(vectors) - is_ragged) // width
        for turn in self._loop(turns, ix.constant(0), ix.constant(turns)):
            self._turn = next(iter(turn.axes), None)
            yield [each + turn * (width * self._lanes) for each in vectors[:width]]
        self._turn = None
        if rest := vectors[turns * width :]:
            yield rest

    def _dim(self, size: Index, most: int, lanes: int) -> Iterator[tuple[list[Index], bool]]:
        if not size.sizes:
            options = _possible_values(size)
            for choice in self._emitter.branches([_equal(size, option) for option in options]):
                yield self._positions(ix.constant(0), options[choice], lanes), True
            return
        is_whole = scalar.guard(size - most)
        for choice in self._emitter.branches([is_whole, scalar.TRUE][most <= lanes :]):
            if choice == 0 and most > lanes:
                yield self._positions(ix.constant(0), most, lanes), True
            else:
                yield from ((piece, False) for piece in self._pieces(size, most, lanes))

    def _positions(self, start: Index, count: int, lanes: int) -> list[Index]:
        offsets = range(0, count, lanes)
        return [self._by_width(min(lanes, count - at)).index + start + at for at in offsets]

    def _pieces(self, size: Index, most: int, lanes: int) -> Iterator[list[Index]]:
        zero = ix.constant(0)
        if lanes > 1:
            for step in self._loop(ceil_div(most, lanes), zero, (size + lanes - 1) // lanes):
                lane = PartialLane(lanes, last=size - step * lanes - 1)
                yield [step * lanes + lane.index]
            return
        height, left = most, size
        while height > (_FEW_ROWS if self._halves else 1):
            height = ceil_div(height, 2) if self._halves else 1
            done, left = size - left, left % height
            for start in self._loop(most - height + 1, done, size - left, height):
                yield self._positions(start, height, 1)
        counts = range(height - 1, -1, -1)
        for choice in self._emitter.branches([scalar.guard(left - count) for count in counts]):
            if counts[choice]:
                yield self._positions(size - left, counts[choice], 1)

    def _loop(self, extent: int, start: Index, end: Index, step: int = 1) -> Iterator[Index]:
        """Emits a loop, and yields its variable, which is below `extent`, once inside it."""
        with self._emitter.loop_over(axis := Axis(extent), start, end, step):
            yield axis.index

    def _peeled(self, axis: Axis) -> Iterator[AxisValues]:
        found, is_whole = segments(self._tile.element, axis)
        tests = [scalar.inside(axis.index - start, end - start) for start, end in found]
        choices = (
            self._bisected(axis, found, 0)
            if is_whole
            else self._emitter.branches([*tests, scalar.TRUE])
        )
        for choice in choices:
            if choice == len(found):
                yield {}
                continue
            start, end = found[choice]
            inner = Axis(end - start)
            self._emitter.known[inner] = self._emitter.index(axis.index - start)
            yield {axis: inner.index + start}

    def _bisected(self, axis: Axis, among: Sequence[Segment], first: int) -> Iterator[int]:
        if len(among) == 1:
            yield first
            return
        half = len(among) // 2
        for is_earlier in self._emitter.branches(
            [scalar.guard(axis.index - among[half].start), scalar.TRUE]
        ):
            if is_earlier:
                yield from self._bisected(axis, among[:half], first)
            else:
                yield from self._bisected(axis, among[half:], first + half)


def _possible_values(size: Index) -> list[int]:
    used = list(size.axes)
    grid: dict[ix.Atom, np.ndarray] = dict(
        zip(used, np.ix_(*(np.arange(axis.extent) for axis in used)), strict=True)
    )
    return [int(n) for n in np.unique(size.evaluate(grid.__getitem__))[::-1] if n > 0]


def _equal(index: Index, number: int) -> Expr:
    return scalar.inside(index - number, 1)
