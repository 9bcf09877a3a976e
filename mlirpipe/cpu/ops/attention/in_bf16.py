"""Attention for a block of queries, with both products done by a dot instruction for bf16.

That takes pairs along its sum: of a head's dims for the scores, and of keys for the values. The
softmax stays in f32, and its weights are rounded as they are stored.
"""

import itertools
from collections.abc import Sequence

from mlirpipe.cpu.machines import dots
from mlirpipe.cpu.ops.attention.loops import START
from mlirpipe.cpu.ops.attention.many_queries import Item
from mlirpipe.cpu.ops.attention.work import ZERO, Work
from mlirpipe.cpu.ops.vectorize.dot_steps import DOT, word_at
from mlirpipe.cpu.ops.vectorize.registers import Values
from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Accumulator, Apply, Expr, Load, Reduce
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.integers import pair_of_bf16, with_number
from mlirpipe.index_ir.quantized import is_widened_bf16
from mlirpipe.mlir import builder

_HALF_A_STEP = 1 << 15
"""Added to the bits of an f32, so that their upper half is the nearest bf16."""


def suits(work: Work) -> bool:
    operands = work.query, work.key, work.form.value
    return all(map(is_widened_bf16, operands)) and work.depth % 2 == 0 and not work.is_exact


def _nearest(weight: Expr) -> Expr:
    """This can lose a NaN, which still reaches the result through the sum of the weights."""
    bits = with_number("addi", scalar.apply("arith.bitcast", (weight,), "i32"), _HALF_A_STEP)
    return scalar.apply("arith.bitcast", (bits,), "f32")


class ItemInBf16(Item):
    span = 2
    """The terms of a sum that one instruction adds."""

    def _allocate_operands(self, keys: int, columns: int) -> tuple[Stored, Stored, Stored]:
        code, depth = self.code, self.work.depth
        self.weights = code.allocate(self.blocks.keys // 2, self.width, dtype="i32")
        return (
            code.allocate(self.blocks.tiles, depth // 2, self.width, dtype="i32"),
            code.allocate(keys + self.key_rows, depth, dtype="bf16"),
            code.allocate(self.blocks.keys // 2, columns, dtype="i32"),
        )

    def _put_queries(self, tile: Index, start: Index, lane: Index, dims: Sequence[Expr]) -> None:
        words = map(pair_of_bf16, dims[::2], dims[1::2])
        self.code.store(
            (self.queries.load([tile, start // 2 + n, lane]), word) for n, word in enumerate(words)
        )

    def _key(self, key: Index, dim: Index) -> Load:
        return self.keys.load([key, dim])

    def _put_step(self, operand: Stored, place: Sequence[Index], terms: Sequence[Expr]) -> None:
        self.code.store([(operand.load(place), pair_of_bf16(*terms))])

    def _steps(self, count: Index) -> Index:
        return (count + self.span - 1) // self.span

    def _up_to(self, count: Index, keys: Sequence[Index], terms: Sequence[Expr]) -> list[Expr]:
        """The `terms` of one step's `keys`. A ragged last step has zeros from `count` on."""
        if self.work.keys.extent % self.span == 0:
            return list(terms)
        later = zip(keys[1:], terms[1:], strict=True)
        return [terms[0], *(scalar.select(scalar.guard(count - k - 1), x, ZERO) for k, x in later)]

    def _copy(self, first: Index, start: Index, end: Index) -> None:
        code, work = self.code, self.work
        with code.loop(self._steps(end), self._steps(start)) as step:
            keys = [step * self.span + n for n in range(self.span)]
            points = [
                {**self.point, work.keys: (first + key).at_most(work.keys.extent - 1)}
                for key in keys
            ]
            code.store(
                (
                    self._key(key, at),
                    scalar.rewrite(work.key.children[0], {**point, **work.at_depth(at)}),
                )
                for key, point in zip(keys, points, strict=True)
                for at in code.vectors(work.depth)
            )
            for at in code.vectors(work.column.extent):
                values = [scalar.rewrite(work.form.value, {**p, work.column: at}) for p in points]
                self._put_step(self.values, [step, at], self._up_to(end, keys, values))

    def _dot(self, tile: Index, key: Index, lane: Index) -> Expr:
        step, origin = Axis(self.work.depth // 2), self.work.form.dots.origin
        words = (
            word_at(self.keys.load([key, step.index * 2])),
            self.queries.load([tile, step.index, lane]),
        )
        update = Apply(DOT, (Accumulator(0, "f32"), *words), "f32", self.blocks.dot, origin)
        return Reduce((step,), (ZERO,), (update,), origin)

    def _exponentiate(self, tile: Index, count: Index, maxima: Values) -> None:
        super()._exponentiate(tile, count, maxima)
        with self.code.loop(self._steps(count)) as step:
            keys = [step * self.span + n for n in range(self.span)]
            for lane in self.lanes:
                weights = self._up_to(count, keys, [self.scores.load([k, lane]) for k in keys])
                self._put_step(self.weights, [step, lane], list(map(_nearest, weights)))

    def _add_values(
        self,
        tile: Index,
        start: Index,
        count: Index,
        rows: Sequence[Index],
        columns: Sequence[Index],
    ) -> None:
        code, dot = self.code, dots.named(self.blocks.dot)
        cells = list(itertools.product(rows, columns))
        places, olds = zip(*(self._rescaled(tile, *cell) for cell in cells), strict=True)

        def step(pair: Index, totals: Values) -> Values:
            weights = code.values([self.weights.load([pair, row]) for row in rows])
            values = code.values([self.values.load([start // 2 + pair, at]) for at in columns])
            return [
                dots.add_products(dot, total, builder.create("vector.broadcast", v.type, [w]), v)
                for total, (w, v) in zip(totals, itertools.product(weights, values), strict=True)
            ]

        totals = code.fold(START, self._steps(count), code.values(olds), step)
        for place, total in zip(places, totals, strict=True):
            code.put(place, total)
