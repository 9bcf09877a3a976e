"""Finds the running sums that are zero at every run-time size, because they count no element.

transformers looks for packed sequences by counting where its positions do not rise by one. With a
static length that is folded. Without, it would hide that the mask which it goes into is causal.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from mlirpipe.import_.graph.eager import why_eager
from mlirpipe.import_.graph.graph import Graph, argument, is_call, remove_dead_calls, spec
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size, Symbolic, is_static

aten = torch.ops.aten
_SIGNS = {aten.add: 1, aten.sub: -1}


class _Progression(NamedTuple):
    """Integers that are `first + step * i` at position `i` of the last dim, in every row."""

    first: Size
    step: Size


def fold_empty_counts(graph: Graph) -> None:
    known: dict[Any, _Progression] = {}
    folded = False
    for node in graph.calls:
        result = spec(node)
        if not isinstance(result, TensorSpec) or not result.shape or why_eager(node):
            continue
        if node.target is aten.cumsum.default and known.get(node.args[0]) == (0, 0):
            if not is_static(*result.shape):
                node.target, node.args, folded = aten.zeros.default, (list(result.shape),), True
                node.kwargs = {"dtype": result.dtype, "device": result.device}
        elif found := _progression(node, known):
            known[node] = found
    if folded:
        remove_dead_calls(graph)


def _progression(node: fx.Node, known: dict[Any, _Progression]) -> _Progression | None:
    def of(item: Any) -> _Progression | None:
        return _Progression(item, 0) if type(item) in (int, Symbolic) else known.get(item)

    if node.target is aten.ne.Scalar:
        left, right = map(of, node.args)
        return _Progression(0, 0) if left and left == right else None
    if spec(node).dtype != torch.int64:
        return None
    if node.target in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        start, step = argument(node, "start") or 0, argument(node, "step") or 1
        return _Progression(start, step) if of(start) and of(step) else None
    if node.target is aten.cat.default and _is_last(node, argument(node, "dim")):
        return _joined(node.args[0], known)
    if not is_call(node, *_SIGNS, aten.unsqueeze, aten.expand, aten.slice, aten.diff):
        return None
    if not (source := of(node.args[0])):
        return None
    if is_call(node, *_SIGNS):
        other, sign = of(node.args[1]), _SIGNS[node.target.overloadpacket]
        if other and argument(node, "alpha") == 1 and all(_fills(x, node) for x in node.args[:2]):
            return _Progression(source.first + sign * other.first, source.step + sign * other.step)
        return None
    if is_call(node, aten.unsqueeze, aten.expand):
        is_added_last = is_call(node, aten.unsqueeze) and _is_last(node, node.args[1])
        return source if _fills(node.args[0], node) and not is_added_last else None
    if not _is_last(node, argument(node, "dim")):
        return None
    if is_call(node, aten.slice):
        start = argument(node, "start") or 0
        is_plain = type(start) is int and start >= 0 and argument(node, "step") == 1
        return source._replace(first=source.first + start * source.step) if is_plain else None
    parts = [argument(node, name) for name in ("prepend", "self", "append")]
    whole = _joined([part for part in parts if part is not None], known)
    return _Progression(whole.step, 0) if whole and argument(node, "n") == 1 else None


def _joined(parts: list[fx.Node], known: dict[Any, _Progression]) -> _Progression | None:
    """Their concatenation, if each goes on where the one before it ends."""
    if not all(part in known for part in parts):
        return None
    (first, step), length = known[parts[0]], 0
    for part in parts:
        if known[part] != (first + step * length, step):
            return None
        length += spec(part).shape[-1]
    return _Progression(first, step)


def _is_last(node: fx.Node, dim: int) -> bool:
    return dim in (-1, len(spec(node).shape) - 1)


def _fills(operand: Any, node: fx.Node) -> bool:
    """Whether `operand` is a number, or is not broadcast along the last dim of `node`."""
    return not isinstance(operand, fx.Node) or spec(operand).shape[-1] == spec(node).shape[-1]
