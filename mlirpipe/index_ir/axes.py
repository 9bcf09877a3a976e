"""Splits, merges and reorders the axes of tensors and reductions. The values stay the same."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Expr, Guard, Load, Position, Reduce, find, nodes
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Computed, reshaped
from mlirpipe.sizes import Size, is_multiple, typical

Regrouping = tuple[tuple[Axis, ...], dict[Axis, Index]]
"""New axes, and the old ones in terms of them."""


def linear_shape(addresses: Sequence[Index], size: Size) -> tuple[Size, ...]:
    """The finest shape of `size` elements in which these linear addresses have linear indices."""
    strides = [size]
    steps = (c if c >= 0 else -c for address in addresses for c in address.terms.values())
    for stride in sorted(dict.fromkeys(steps), key=typical, reverse=True):
        is_new = stride not in (1, size) and is_multiple(strides[-1], stride)
        if is_new and all((address // stride).is_linear for address in addresses):
            strides.append(stride)
    pairs = itertools.pairwise([*strides, 1])
    return tuple(outer // inner for outer, inner in pairs if outer != 1)


def split_divided(axes: Sequence[Axis], roots: Iterable[Expr]) -> Regrouping | None:
    """Split an axis whose quotient or remainder indexes a load, so that neither is needed."""
    loads = [node for node in nodes(roots) if isinstance(node, Load)]
    for atom in (atom for load in loads for index in load.indices for atom in index.atoms()):
        if not isinstance(atom, ix.Quotient | ix.Remainder):
            continue
        for position, axis in enumerate(axes):
            step = atom.operand.terms.get(axis, 0)
            inner = atom.divisor // step if step > 0 and is_multiple(atom.divisor, step) else 1
            if inner not in (1, axis.extent) and is_multiple(axis.extent, inner):
                high, low = Axis(axis.extent // inner), Axis(inner)
                split = (*axes[:position], high, low, *axes[position + 1 :])
                return split, {axis: high.index * inner + low.index}
    return None


def merge_contiguous(
    axes: Sequence[Axis], roots: Iterable[Expr], apart: Collection[Axis] = ()
) -> Regrouping:
    """Merge each run of neighbouring axes that every access steps through as one."""
    indices = []
    for node in nodes(roots):
        if isinstance(node, Load):
            indices.append(node.address)
        elif isinstance(node, Guard | Position):
            indices.append(node.index)

    def is_one(outer: Axis, inner: Axis) -> bool:
        if outer in apart or inner in apart:
            return False
        return all(_steps_as_one(index, outer, inner) for index in indices)

    runs: list[list[Axis]] = []
    for axis in axes:
        if runs and is_one(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged: list[Axis] = []
    values: dict[Axis, Index] = {}
    for run in runs:
        extents = [axis.extent for axis in run]
        merged.append(run[0] if len(run) == 1 else Axis(math.prod(extents)))
        if len(run) > 1:
            values.update(zip(run, ix.delinearize(merged[-1].index, extents), strict=True))
    return tuple(merged), values


def _steps_as_one(index: Index, outer: Axis, inner: Axis) -> bool:
    # The loads behind a datum are checked on their own.
    nested = [a.operand for a in index.atoms() if not isinstance(a, Axis | ix.Datum)]
    if any(outer in part.terms or inner in part.terms for part in nested):
        return False
    return index.terms.get(outer, 0) == index.terms.get(inner, 0) * inner.extent


def regrouped(tensor: Computed, regrouping: Regrouping) -> Computed:
    """The same elements in the same order, over other axes."""
    axes, values = regrouping
    return Computed(axes, scalar.rewrite(tensor.body, values), tensor.origins)


def view_as(old: Computed, new: Computed) -> Computed | None:
    """What `Graph.rewrite_each` needs in order to put the reshaped `new` in the place of `old`."""
    if new.shape == old.shape:
        old.axes, old.body = new.axes, new.body
        return None
    return reshaped(new, old.shape, old.origins)


def merge_reduction_axes(reduction: Reduce) -> Reduce:
    return scalar.reindex_reduction(reduction, *merge_contiguous(reduction.over, reduction.updates))


def by_stride(axes: Sequence[Axis], load: Load) -> tuple[Axis, ...]:
    """`axes` in the order that they have in the memory that `load` reads, if it has them all."""
    strides = {axis: rough_stride(load.address, axis, data_step=1) for axis in axes}
    if not all(strides.values()):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -strides[axis]))


def rough_stride(index: Index, axis: Axis, data_step: int = 0) -> float:
    """About how far a step along `axis` moves `index`, away from any edge.

    An index that is looked up along `axis`, as in resizing or pooling, moves by `data_step`.
    """
    total = 0.0
    for atom, coefficient in index.terms.items():
        if atom is axis:
            total += abs(typical(coefficient))
        elif isinstance(atom, ix.Datum):
            is_table = all(load.tensor.is_constant for load in find(atom.value, Load))
            follows = axis in atom.value.axes and (is_table or len(atom.value.axes) == 1)
            total += abs(typical(coefficient)) * data_step * follows
        elif not isinstance(atom, Axis):
            divisor = max(1, typical(atom.divisor)) if isinstance(atom, ix.Quotient) else 1
            total += (
                abs(typical(coefficient)) * rough_stride(atom.operand, axis, data_step) / divisor
            )
    return total
