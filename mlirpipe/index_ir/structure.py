"""Recognises what a tensor or a kernel computes from its accesses alone, never from names."""

from collections.abc import Sequence

from mlirpipe.index_ir.attention import attention_of
from mlirpipe.index_ir.attention_gradient import attention_gradient_of
from mlirpipe.index_ir.contraction import contraction_of, has_window
from mlirpipe.index_ir.expr import (
    CASTS,
    Apply,
    Expr,
    Guard,
    Load,
    Reduce,
    find,
    nodes,
    outer_reductions,
)
from mlirpipe.index_ir.tensor import Computed, Graph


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
    """The tensors that a kernel computes, operands first. The last is its first result."""
    return [tensor for tensor in kernel.computed() if tensor.name]


def can_share_a_loop(group: Sequence[Computed]) -> bool:
    """Whether they index each other by axes that cover whole dims, as upstream's fusion needs."""
    inner = [load for tensor in group for load in tensor.loads if load.tensor in group]
    return all(map(_reads_whole_dims, inner))


def _reads_whole_dims(load: Load) -> bool:
    axes = [index.as_axis for index in load.indices]
    return all(a and a.extent == n for a, n in zip(axes, load.tensor.shape, strict=True))


def kind_of(group: Sequence[Computed]) -> str:
    """A word for what a kernel with these tensors does."""
    contractions = [found for tensor in group if (found := contraction_of(tensor))]
    reductions = outer_reductions(tensor.body for tensor in group)
    if len(contractions) > 1 and attention_gradient_of(group):
        return "attention_gradient"
    if attention_of(group):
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
