"""Recognises what a tensor or a kernel computes from its accesses alone, never from names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import (
    CASTS,
    Apply,
    Constant,
    Expr,
    Guard,
    Load,
    Reduce,
    find,
    nodes,
    outer_reductions,
)
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor

_PRODUCTS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}


@dataclass(frozen=True)
class Contraction:
    """`sum(lhs * rhs)`, in which each element of an operand serves several results.

    The rhs is the weight, if there is one. Either load may be widened before the product.
    """

    reduction: Reduce
    lhs: Load
    rhs: Load
    rows: tuple[Axis, ...]
    """The axes of the lhs alone."""
    columns: tuple[Axis, ...]
    """The axes of the rhs alone."""
    batch: tuple[Axis, ...]

    @property
    def depth(self) -> int:
        return extent(self.reduction.over)

    @property
    def is_windowed(self) -> bool:
        """Whether it is a convolution with a window wider than one element."""
        return has_window(self.lhs, self.reduction)


def extent(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def without_casts(expr: Expr) -> Expr:
    while isinstance(expr, Apply) and expr.name in CASTS:
        expr = expr.operands[0]
    return expr


def guarded(expr: Expr) -> tuple[Guard, Expr, Constant] | None:
    """The parts of `select(guard, value, constant)`, which is how a causal mask is written."""
    match expr:
        case Apply("arith.select", (Guard() as guard, value, Constant() as otherwise)):
            return guard, value, otherwise
    return None


def factors(reduction: Reduce) -> tuple[Load, Load] | None:
    """The two loads of a sum of products."""
    combiner, term = reduction.combining or ("", reduction)
    term = (guarded(term) or (None, term))[1]
    if not isinstance(term, Apply) or term.name != _PRODUCTS.get(combiner):
        return None
    left, right = map(without_casts, term.operands)
    return (left, right) if isinstance(left, Load) and isinstance(right, Load) else None


def has_window(load: Load, reduction: Reduce) -> bool:
    """Whether neighbouring results read overlapping parts of the tensor."""
    for index in load.indices:
        for part in (index, *(a.operand for a in index.atoms() if isinstance(a, ix.Clamp))):
            steps = {axis: c for axis, c in part.terms.items() if isinstance(axis, Axis)}
            span = sum(c * (axis.extent - 1) for axis, c in steps.items() if axis in reduction.over)
            if any(0 < c <= span for axis, c in steps.items() if axis not in reduction.over):
                return True
    return False


def contraction_of(tensor: Computed, arguments_are_weights: bool = False) -> Contraction | None:
    """The contraction that `tensor` is computed from; the first, if it has several."""
    reduction = next(iter(outer_reductions([tensor.body])), None)
    pair = factors(reduction) if reduction else None
    if reduction is None or pair is None or pair[0].axes == pair[1].axes:
        return None

    def weightiness(load: Load) -> tuple[bool, ...]:
        other = pair[0] if load is pair[1] else pair[1]
        is_given = arguments_are_weights and type(load.tensor) is Tensor
        owns_last_axis = bool(tensor.axes) and tensor.axes[-1] in load.axes - other.axes
        is_image = has_window(load, reduction)
        return not is_image, load.tensor.is_constant, is_given, owns_last_axis, load is pair[1]

    lhs, rhs = sorted(pair, key=weightiness)
    rows = tuple(axis for axis in tensor.axes if axis in lhs.axes - rhs.axes)
    columns = tuple(axis for axis in tensor.axes if axis in rhs.axes - lhs.axes)
    batch = tuple(axis for axis in tensor.axes if axis not in rows + columns)
    return Contraction(reduction, lhs, rhs, rows, columns, batch)


def arithmetic(expr: Expr) -> list[Apply]:
    """The ops of `expr` that do more than choose or convert values."""
    logic = [node for node in find(expr, Apply) if node.name not in CASTS]
    return [op for op in logic if op.name != "arith.select" and not _only_of_guards(op)]


def _only_of_guards(expr: Expr) -> bool:
    if isinstance(expr, Apply):
        return all(map(_only_of_guards, expr.operands))
    return isinstance(expr, Guard)


def only_moves_data(tensor: Computed) -> bool:
    """Whether it is a copy, a pad or a concatenation."""
    return not arithmetic(tensor.body) and not find(tensor.body, Reduce)


def stages(kernel: Graph) -> list[Computed]:
    """The tensors that a kernel computes, operands first. The last is its result."""
    return [tensor for tensor in kernel.computed() if tensor.name]


def shared_rows(group: Sequence[Computed]) -> list[dict[Computed, Axis]]:
    """The axes along which the tensors of `group`, operands first, can be computed piece by piece.

    For each, the axis that stands for it in every tensor: an element of one reads only the
    elements of the others that have the same position along it.
    """
    rows = [{group[-1]: axis} for axis in group[-1].axes]
    members = set(group)
    for reader in reversed(group):
        for load in reader.loads:
            if isinstance(load.tensor, Computed) and load.tensor in members:
                rows = [row for row in rows if _follow(row, row[reader], load, load.tensor)]
    return rows


def _follow(row: dict[Computed, Axis], axis: Axis, load: Load, source: Computed) -> bool:
    dims = [dim for dim, index in enumerate(load.indices) if axis in index.axes]
    if len(dims) != 1 or load.indices[dims[0]].as_axis is not axis:
        return False
    return row.setdefault(source, source.axes[dims[0]]) is source.axes[dims[0]]


def reads_whole_dims(load: Load) -> bool:
    """Whether each index is an axis that covers its dim, as upstream's fusion needs."""
    axes = [index.as_axis for index in load.indices]
    return all(a and a.extent == n for a, n in zip(axes, load.tensor.shape, strict=True))


def kind_of(group: Sequence[Computed]) -> str:
    """A word for what a kernel with these stages does."""
    contractions = [found for stage in group if (found := contraction_of(stage))]
    reductions = outer_reductions(stage.body for stage in group)
    if len(contractions) > 1:
        return "attention"
    if contractions:
        return "convolution" if contractions[0].is_windowed else "matmul"
    if any(has_window(load, r) for r in reductions for load in find(r, Load)):
        return "pooling"
    if reductions and len(group) > 1 and not outer_reductions([group[-1].body]):
        names = {node.name for node in nodes(s.body for s in group) if isinstance(node, Apply)}
        return "softmax" if "math.exp" in names else "norm"
    if reductions:
        return "reduction"
    return "copy" if all(map(only_moves_data, group)) else "elementwise"
