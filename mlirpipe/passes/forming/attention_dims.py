"""Merges the dims of attention that fusion split, as it does with the pixels of an image."""

import functools
import itertools
from collections.abc import Sequence

from mlirpipe.index_ir import axes, scalar
from mlirpipe.index_ir.attention import Dim, attention_of
from mlirpipe.index_ir.expr import Expr, Reduce, outer_reductions
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.tensor import Computed


def merged(stages: Sequence[Computed]) -> list[Computed]:
    """`stages` over fewer axes, if they are attention. Their loads still name the old tensors."""
    attention = attention_of(stages)
    if attention is None or attention.tensors != list(stages):
        return list(stages)
    runs = [run for run in _runs(attention.rows) + _runs(attention.keys) if len(run) > 1]
    return [
        functools.reduce(_merge, ([dim[stage] for dim in run] for run in runs), stage)
        for stage in stages
    ]


def _runs(dims: list[Dim]) -> list[list[Dim]]:
    """`dims` in groups of neighbours that can become one dim."""
    runs = [dims[:1]]
    for outer, inner in itertools.pairwise(dims):
        if not all(_can_merge(stage, outer[stage], inner[stage]) for stage in outer):
            runs.append([])
        runs[-1].append(inner)
    return runs


def _can_merge(stage: Computed, outer: Axis, inner: Axis) -> bool:
    lists = [stage.axes, *(reduction.over for reduction in outer_reductions([stage.body]))]
    are_neighbours = any((outer, inner) in itertools.pairwise(each) for each in lists)
    return are_neighbours and len(axes.merge_contiguous([outer, inner], [stage.body])[0]) == 1


def _merge(stage: Computed, run: list[Axis]) -> Computed:
    def regrouping(among: Sequence[Axis]) -> axes.Regrouping:
        return axes.merge_contiguous(among, [stage.body], apart=set(among) - set(run))

    def in_reduction(node: Expr) -> Expr | None:
        if isinstance(node, Reduce) and run[0] in node.over:
            return scalar.reindex_reduction(node, *regrouping(node.over))
        return None

    if run[0] in stage.axes:
        return axes.regrouped(stage, regrouping(stage.axes))
    return Computed(stage.axes, scalar.rewrite(stage.body, {}, in_reduction), stage.origins)
