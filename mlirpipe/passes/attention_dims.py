"""Merges the dims of attention that fusion split, as it does with the pixels of an image."""

import functools
import itertools
from collections.abc import Sequence

from mlirpipe.index_ir import axes, scalar, structure
from mlirpipe.index_ir.expr import Expr, Reduce, outer_reductions
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.tensor import Computed

_Dim = dict[Computed, Axis]
"""The axis that stands for it in each stage."""


def has_one_dim_of_keys(stages: Sequence[Computed]) -> bool:
    """Whether it has, or will have after `merged`."""
    keys = _keys(stages)
    return bool(keys) and len(_runs(keys)) == 1


def merged(stages: Sequence[Computed]) -> list[Computed]:
    """The same tensors over fewer axes. They still load from the old ones."""
    runs = _runs(structure.shared_rows(stages)) + _runs(_keys(stages))
    runs = [run for run in runs if len(run) > 1]
    return [
        functools.reduce(_merge, ([dim[stage] for dim in run] for run in runs), stage)
        for stage in stages
    ]


def _keys(stages: Sequence[Computed]) -> list[_Dim]:
    """The dims of the scores that the softmax runs along."""
    rows, found = structure.shared_rows(stages), []
    for stage in stages:
        own = [axis for axis in stage.axes if all(axis is not row[stage] for row in rows)]
        reductions = outer_reductions([stage.body])
        found.append(reductions[0].over if reductions and stage is not stages[0] else own)
    if len(found[0]) == 1:
        return [{stages[0]: found[0][0]}]
    if len(set(map(len, found))) > 1:
        return []
    return [dict(zip(stages, dim, strict=True)) for dim in zip(*found, strict=True)]


def _runs(dims: list[_Dim]) -> list[list[_Dim]]:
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
