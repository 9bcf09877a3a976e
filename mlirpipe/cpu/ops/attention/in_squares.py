"""Attention in bf16, by an instruction that multiplies two rows, two columns and four terms.

Every operand is copied as [steps of four terms, rows or columns, 4], so that one load gives the
instruction two of them. An accumulator is a square: two columns of one row, then of the next.
"""

import itertools
from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import vector

from mlirpipe.cpu.machines import dots
from mlirpipe.cpu.ops.attention.in_bf16 import ItemInBf16
from mlirpipe.cpu.ops.attention.loops import START
from mlirpipe.cpu.ops.attention.many_queries import Blocks
from mlirpipe.cpu.ops.attention.work import Work
from mlirpipe.cpu.ops.vectorize.memory import at_lane
from mlirpipe.cpu.ops.vectorize.registers import Values
from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import Lane, lane_of
from mlirpipe.index_ir.expr import Expr, Load
from mlirpipe.index_ir.index import Index, constant
from mlirpipe.index_ir.integers import pair_of_bf16
from mlirpipe.mlir import builder

_SPAN, _OPERAND_BYTES = 4, 16

_Operands = Callable[[Index], list[Load]]
"""For a step, where each two rows, or each two columns, start."""


def suits(work: Work, blocks: Blocks) -> bool:
    has_squares = bool(blocks.dot and dots.named(blocks.dot).matrix)
    return has_squares and work.depth % _SPAN == 0 and blocks.keys % _SPAN == 0


class ItemInSquares(ItemInBf16):
    span, rows_at_once = _SPAN, 2

    def _allocate_operands(self, keys: int, columns: int) -> tuple[Stored, Stored, Stored]:
        code, of_depth, of_keys = self.code, self.work.depth // _SPAN, self.blocks.keys // _SPAN
        self.weights = code.allocate(of_keys, self.width, 2, dtype="i32")
        return (
            code.allocate(self.blocks.tiles, of_depth, self.width, 2, dtype="i32"),
            code.allocate(of_depth, keys + self.key_rows, _SPAN, dtype="bf16"),
            code.allocate(of_keys, columns, 2, dtype="i32"),
        )

    def _key(self, key: Index, dim: Index) -> Load:
        return self.keys.load([dim // _SPAN, key, dim % _SPAN])

    def _put_step(self, operand: Stored, place: Sequence[Index], terms: Sequence[Expr]) -> None:
        code, lane = self.code, lane_of(place[-1].axes) or Lane(1)
        words = code.values(list(map(pair_of_bf16, terms[::2], terms[1::2])))
        both = vector.interleave(*(code.broadcast(word, lane) for word in words))
        start = operand.load([*place[:-1], _first_of(place[-1]), START]).address
        vector.store(both, code.buffer(operand), [code.index(start)])

    def _put_queries(self, tile: Index, start: Index, lane: Index, dims: Sequence[Expr]) -> None:
        self._put_step(self.queries, [tile, start // _SPAN, lane], dims)

    def _multiply(self, tile: Index, start: Index, count: Index) -> None:
        with self.code.loop((count + self.key_rows - 1) // self.key_rows) as group:
            keys = [group * self.key_rows + n for n in range(self.key_rows)]
            places = [self.scores.load(cell) for cell in itertools.product(keys, self.lanes)]
            self._store_product(
                places,
                [self.code.splat(0.0)] * len(places),
                constant(self.work.depth // _SPAN),
                lambda step: [self.keys.load([step, start + key, START]) for key in keys[::2]],
                lambda step: [self.queries.load([tile, step, n, START]) for n in _twos(self.lanes)],
            )

    def _add_values(
        self,
        tile: Index,
        start: Index,
        count: Index,
        rows: Sequence[Index],
        columns: Sequence[Index],
    ) -> None:
        # The buffers have whole vectors, and what a ragged one has beyond its end is never read.
        columns = [_first_of(each) + self.code.lane.index for each in columns]
        cells, first = itertools.product(rows, columns), start // _SPAN
        places, olds = zip(*(self._rescaled(tile, *cell) for cell in cells), strict=True)
        self._store_product(
            places,
            self.code.values(olds),
            self._steps(count),
            lambda step: [self.weights.load([step, row, START]) for row in rows[::2]],
            lambda step: [self.values.load([first + step, n, START]) for n in _twos(columns)],
        )

    def _store_product(
        self, places: Sequence[Load], olds: Values, steps: Index, left: _Operands, right: _Operands
    ) -> None:
        """Adds it to `olds`. Those and `places` have a vector for each four columns, row by row."""
        code, instruction = self.code, dots.named(self.blocks.dot).matrix
        across = len(right(START)) // 2
        rows = [olds[at : at + across] for at in range(0, len(olds), across)]
        squares = [
            dots.zip_halves(*pair, half)
            for upper, lower in zip(rows[::2], rows[1::2], strict=True)
            for pair in zip(upper, lower, strict=True)
            for half in (0, 1)
        ]

        def step(number: Index, totals: Values) -> Values:
            twos = list(map(self._read, left(number)))
            # Column by column, so that each soon frees its register.
            for column, operand in enumerate(map(self._read, right(number))):
                for at, two in zip(range(column, len(totals), 2 * across), twos, strict=True):
                    totals[at] = dots.add_square(instruction, totals[at], two, operand)
            return totals

        squares = code.fold(START, steps, squares, step)
        for n, place in enumerate(places):
            row, column = divmod(n, across)
            at = 2 * (row // 2 * across + column)
            code.put(place, dots.zip_halves(squares[at], squares[at + 1], row % 2))

    def _read(self, first: Load) -> ir.Value:
        count, element = _OPERAND_BYTES // BYTES[first.dtype], builder.element_type(first.dtype)
        kind = ir.VectorType.get([count], element)
        return self.code.read_contiguous(first.tensor, first.address, kind)


def _first_of(lanes: Index) -> Index:
    lane = lane_of(lanes.axes)
    return at_lane(lanes, lane, 0) if lane else lanes


def _twos(vectors: Sequence[Index]) -> list[Index]:
    """The first of each two lanes."""
    return [_first_of(each) + n for each in vectors for n in (0, 2)]
