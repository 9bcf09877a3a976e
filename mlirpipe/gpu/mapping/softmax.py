"""The online softmax of attention, on the scores that one thread holds."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING

from torch_mlir import ir

from mlirpipe.gpu.mapping.contraction import finished
from mlirpipe.gpu.mapping.products import Grid, Layout, zeros
from mlirpipe.gpu.mapping.thread import Thread, Values, add_each, axis_values
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attention import HIDDEN, ORDERED_EQUAL
from mlirpipe.index_ir.expr import Expr
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create

if TYPE_CHECKING:
    from mlirpipe.gpu.mapping.attention import AttentionWork


@dataclass(frozen=True)
class OnlineSoftmax:
    """A softmax over tiles of keys. Its state is each row's maximum and sum, and accumulators."""

    work: "AttentionWork"
    thread: Thread
    scoring: Layout
    weighting: Layout
    point: dict[Axis, Index]
    first_row: Index

    def empty(self) -> Values:
        thread, rows = self.thread, len(self.scoring.own_rows)
        statistics = [thread.value(HIDDEN)] * rows + [thread.value(scalar.zero("f32"))] * rows
        return statistics + zeros(thread, self.weighting, "f32")

    def step(self, first_key: Index, dots: Values, state: Values) -> tuple[Grid, Values, Values]:
        """Take in a tile of keys. Returns its weights, the rows' statistics and accumulators."""
        maxima, row_sums, accumulators = self._parts(state)
        weights = []
        for row, scores in enumerate(self._scores(first_key, dots)):
            maximum = reduce(_maximum, scores, maxima[row])
            maximum = self.thread.combine_lanes("arith.maximumf", maximum, self.scoring.row_lanes)
            shift = _shift_for(maximum)
            rescale, *own = (_exp_of_difference(value, shift) for value in (maxima[row], *scores))
            maxima[row] = maximum
            row_sums[row] = reduce(_add, own, builder.binary("arith.mulf", row_sums[row], rescale))
            accumulators[row] = [
                builder.binary("arith.mulf", value, rescale) for value in accumulators[row]
            ]
            weights.append(list(map(self._narrowed, self._with_factors(first_key, row, own))))
        return weights, maxima + row_sums, self.weighting.pack(accumulators)

    def merge(self, earlier: Values, later: Values) -> Values:
        """The state after two blocks of keys, each of which was summed against its own maximum."""
        maxima, row_sums, accumulators = [], [], []
        sides = (zip(*self._parts(state), strict=True) for state in (earlier, later))
        for rows in zip(*sides, strict=True):
            maximum = _maximum(rows[0][0], rows[1][0])
            shift, rescaled = _shift_for(maximum), []
            for own_maximum, row_sum, own in rows:
                rescale = _exp_of_difference(own_maximum, shift)
                rescaled.append([builder.binary("arith.mulf", v, rescale) for v in (row_sum, *own)])
            row_sum, *own = add_each(*rescaled)
            maxima.append(maximum)
            row_sums.append(row_sum)
            accumulators.append(own)
        return maxima + row_sums + self.weighting.pack(accumulators)

    def totals(self, state: Values) -> tuple[Values, Values, Values]:
        """After the last key: the maxima, the sums of whole rows, and the accumulators."""
        rows, lanes = len(self.scoring.own_rows), self.weighting.row_lanes
        sums = [
            self.thread.combine_lanes("arith.addf", own, lanes) for own in state[rows : 2 * rows]
        ]
        return state[:rows], sums, state[2 * rows :]

    def store_statistics(self, maxima: Values, row_sums: Values) -> None:
        """The first thread of each row writes what a backward pass needs of it."""
        thread, work, rows = self.thread, self.work, self.work.query.outer
        if not work.statistics:
            return
        with thread.when(scalar.inside(thread.id % self.weighting.row_lanes, 1)):
            for row, *totals in zip(self.scoring.own_rows, maxima, row_sums, strict=True):
                with thread.within([self.first_row + row], [extent(rows)]) as (inside,):
                    point = self.point | axis_values(rows, inside)
                    for task in work.statistics:
                        body = work.form.given(task.body, *map(thread.hold, totals))
                        replace(task, body=body).store(thread, [point])

    def _parts(self, state: Values) -> tuple[Values, Values, Grid]:
        rows = len(self.scoring.own_rows)
        return state[:rows], state[rows : 2 * rows], self.weighting.unpack(state[2 * rows :])

    def _scores(self, first_key: Index, dots: Values) -> Grid:
        thread, form, product = self.thread, self.work.form, self.scoring
        keys = extent(self.work.key.outer)

        def score(row: Index, column: Index, dot: ir.Value) -> Expr:
            point = self._at(row, key := first_key + column)
            value = scalar.replace(form.score, {form.dots: finished(form.dots, thread.hold(dot))})
            return scalar.select(scalar.inside(key, keys), scalar.rewrite(value, point), HIDDEN)

        return [
            thread.values(
                [score(row, *pair) for pair in zip(product.own_columns, own, strict=True)]
            )
            for row, own in zip(product.own_rows, product.unpack(dots), strict=True)
        ]

    def _at(self, row: Index, key: Index) -> dict[Axis, Index]:
        """Beyond the last query or key, that one."""
        places = (self.work.query.outer, self.first_row + row), (self.work.key.outer, key)
        point = dict(self.point)
        for axes, position in places:
            point |= axis_values(axes, position.clamp(0, extent(axes) - 1))
        return point

    def _with_factors(self, first_key: Index, row: int, weights: Values) -> Values:
        if (factor := self.work.form.factor) is None:
            return weights
        own_row = self.scoring.own_rows[row]
        points = (self._at(own_row, first_key + column) for column in self.scoring.own_columns)
        factors = self.thread.values([scalar.rewrite(factor, point) for point in points])
        return [builder.binary("arith.mulf", *pair) for pair in zip(weights, factors, strict=True)]

    def _narrowed(self, weight: ir.Value) -> ir.Value:
        kind = builder.element_type(self.work.value.dtype)
        return weight if weight.type == kind else create("arith.truncf", kind, [weight])


def _maximum(left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.binary("arith.maximumf", left, right)


def _add(left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.binary("arith.addf", left, right)


def _shift_for(maximum: ir.Value) -> ir.Value:
    """The row maximum, or zero while every key is hidden: -inf minus -inf would be NaN."""
    is_hidden = builder.compare("arith.cmpf", ORDERED_EQUAL, maximum, -math.inf)
    return builder.select(is_hidden, builder.constant(maximum.type, 0.0), maximum)


def _exp_of_difference(value: ir.Value, shift: ir.Value) -> ir.Value:
    """`exp(value - shift)` by the hardware's `exp2`: two instructions, where `exp` is eight."""
    scaled = builder.binary(
        "arith.mulf", builder.binary("arith.subf", value, shift), math.log2(math.e)
    )
    return create("math.exp2", value.type, [scaled])
