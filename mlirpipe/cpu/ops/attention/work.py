"""Attention as one expression, with a role for each of its axes."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, structure
from mlirpipe.index_ir.attention import (
    OnlineForm,
    attention_of,
    online_form,
    statistics_of,
    visibility,
)
from mlirpipe.index_ir.contraction import factors
from mlirpipe.index_ir.expr import AxisValues, Expr, Load, Reduce, find
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor
from mlirpipe.index_ir.views import with_inlined
from mlirpipe.sizes import is_static, typical

ZERO = scalar.zero("f32")


@dataclass(frozen=True)
class Work:
    result: Computed
    """The kernel's result, with all stages inlined. Its last axis runs along a value vector."""
    form: OnlineForm
    query: Expr
    key: Expr
    keys: Axis
    axes: tuple[Axis, ...]
    """The axes of `result`. In attention over a window, its rows and columns are merged in one."""
    flat: AxisValues
    """Each axis that was merged into `keys` or one of `axes`, as an index of the merged axis."""
    is_exact: bool
    """When false, a NaN among hidden keys may go unseen, and a denormal weight may become zero."""
    statistics: tuple[Computed, ...] = ()
    """The kernel's other results, over `rows` and `batch`: maxima and sums, for a backward pass."""

    @classmethod
    def of(cls, graph: Graph) -> "Work | None":
        stages = structure.stages(graph)
        attention = attention_of(stages)
        if attention is None or attention.tensors != stages:
            return None
        result = with_inlined(stages[-1], stages)
        form = online_form(attention, result.body)
        if form is None or form.factor is not None or not (pair := factors(form.dots)):
            return None
        over, column = form.weighted.over, result.axes[-1]
        query, key = sorted((side.element for side in pair), key=lambda side: over[0] in side.axes)
        keys, axes = over[0], result.axes
        flat: dict[Axis, Index] = {}
        if len(over) > 1:
            queries = [axis for axis in axes[:-1] if axis not in key.axes | form.value.axes]
            keys, row = Axis(extent(over)), Axis(extent(queries))
            for merged, parts in ((keys, over), (row, queries)):
                flat.update(ix.point_at(parts, merged.index))
            axes = (*(axis for axis in axes[:-1] if axis not in queries), row, column)
            moved: dict[str, Any] = {
                n: scalar.rewrite(getattr(form, n), flat) for n in ("score", "dots", "value")
            }
            form, query, key = (
                replace(form, **moved),
                *(scalar.rewrite(x, flat) for x in (query, key)),
            )
        work = cls(result, form, query, key, keys, axes, flat, graph.is_exact)
        is_plain = form.dots.inits[0] is ZERO and form.weighted.inits[0] is ZERO
        is_apart = keys not in query.axes and column not in form.score.axes
        is_whole = is_plain and is_apart and not find(work.epilogue(ZERO, ZERO, ZERO), Reduce)
        if not (is_whole and is_static(work.depth, column.extent)):
            return None
        statistics = statistics_of(attention, form, graph.results[1:])
        if statistics is None or (statistics and flat):
            return None
        return replace(work, statistics=tuple(statistics))

    @property
    def column(self) -> Axis:
        return self.result.axes[-1]

    @property
    def depth(self) -> int:
        """The length of a query."""
        return extent(self.form.dots.over)

    @functools.cached_property
    def rows(self) -> list[Axis]:
        """The axes that share keys and values: queries, and grouped heads. The longest is last."""
        shared = self.key.axes | self.form.value.axes | {self.column}
        found = [axis for axis in self.axes if axis not in shared]
        return sorted(found, key=lambda axis: typical(axis.extent))

    @property
    def batch(self) -> list[Axis]:
        return [axis for axis in self.axes[:-1] if axis not in self.rows]

    @functools.cached_property
    def visible(self) -> Expr:
        return scalar.TRUE if self.is_exact else visibility(self.form.score)

    def at_depth(self, position: Index) -> AxisValues:
        return ix.point_at(self.form.dots.over, position)

    def score(self, dot: Expr, point: AxisValues) -> Expr:
        return scalar.replace(
            scalar.rewrite(self.form.score, point), {scalar.rewrite(self.form.dots, point): dot}
        )

    def epilogue(self, weighted: Expr, row_max: Expr, row_sum: Expr) -> Expr:
        """The result, given what the loop over the keys has accumulated."""
        form = self.form
        if form.divisor is not None:
            weighted = scalar.binary("arith.divf", weighted, form.divisor, form.weighted.origin)
        body = scalar.replace(self.result.body, {form.weighted: weighted})
        return form.given(body, row_max, row_sum)

    def stored(self, result: Tensor, point: AxisValues, *totals: Expr) -> tuple[Load, Expr]:
        """The place and the value of the result at `point`, given the totals of `epilogue`."""
        pair = result.load(self.result.indices), self.epilogue(*totals)
        place, value = (scalar.rewrite(scalar.rewrite(each, self.flat), point) for each in pair)
        assert isinstance(place, Load)
        return place, value
