"""Computes with the real and imaginary parts of complex tensors, as rotary embeddings need.

Where a real tensor is taken from a complex one, the arithmetic behind that is done on the parts.
What has no rule here stays in PyTorch, and is read through `view_as_real`.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg

from mlirpipe.import_.graph.aliasing import Views
from mlirpipe.import_.graph.graph import (
    Graph,
    add_call,
    add_dense_call,
    is_call,
    is_complex_view,
    origin,
    remove_dead_calls,
    spec,
)
from mlirpipe.runtime.torch.specs import TensorSpec

aten = torch.ops.aten
Parts = tuple[Any, Any]
"""The real part and the imaginary one: nodes, or for an operand that is a number, numbers."""

_MOVES = (
    *(aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.permute, aten.transpose, aten.t, aten.slice, aten.select, aten.narrow, aten.flip),
    *(aten.index, aten.index_select, aten.gather, aten.cat, aten.stack, aten.repeat, aten.neg),
    *(
        aten.clone,
        aten.contiguous,
        aten.alias,
        aten.detach,
        aten.resolve_conj,
        aten.lift_fresh_copy,
    ),
)
"""These do the same to each part."""
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_CONJUGATES = (aten._conj, aten.conj, aten.conj_physical, aten._conj_physical)
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_READERS = (aten.view_as_real.default, aten.real.default, aten.imag.default)


def split_complex(graph: Graph) -> None:
    readers = [
        node for node in graph.calls if node.target in _READERS and _is_complex(node.args[0])
    ]
    if not readers:
        return
    views, parts = Views(), dict[fx.Node, Parts]()
    returned = set().union(*map(views.aliased, graph.output_nodes))
    # A result that is a view of an input has to stay one.
    readers = [
        n for n in readers if not is_complex_view(n) and not (n in returned and views.bases(n))
    ]
    needed = {reader.args[0] for reader in readers}
    for node in reversed(graph.calls):
        if node in needed and _has_rule(node):
            needed.update(filter(_is_complex, node.all_input_nodes))
    for node in [node for node in graph.nodes.nodes if node in needed or node in readers]:
        with graph.nodes.inserting_before(node.next):
            if node not in needed:
                _read(graph, node, parts[node.args[0]])
            elif _has_rule(node):
                parts[node] = _Splitter(node, parts).split()
            else:
                parts[node] = _stored_parts(node)
    for node in [node for node in parts if _has_rule(node) and node not in views]:
        _rejoin(graph, node, parts[node])
    for node in graph.calls:
        if (
            _is_complex(node)
            and isinstance(node.target, OpOverload)
            and node.target.is_view
            and node in views
        ):
            _free(node)
    remove_dead_calls(graph)


def _is_complex(item: Any) -> bool:
    found = spec(item) if isinstance(item, fx.Node) else None
    return isinstance(found, TensorSpec) and found.dtype in (torch.complex64, torch.complex128)


def _has_rule(node: fx.Node) -> bool:
    if not all(isinstance(spec(item), TensorSpec) for item in node.all_input_nodes):
        return False
    if is_call(node, aten.cat, aten.stack):
        return all(map(_is_complex, node.args[0]))
    if is_call(node, aten.to, aten._to_copy, aten.type_as):
        return spec(node.args[0]).device == spec(node).device
    if is_call(node, aten.add, aten.sub):
        return node.target in _SUMS and not node.kwargs
    if node.target is aten.div.Tensor:
        return not _is_complex(node.args[1]) and not isinstance(node.args[1], complex)
    others = (aten.view_as_complex, aten.complex, aten.polar, aten.mul, aten.exp)
    return node.target in _VIEWS or is_call(node, *_MOVES, *_CONJUGATES, *others)


def _as_pairs(node: fx.Node) -> TensorSpec:
    shape, dtype, strides, device = spec(node)
    return TensorSpec((*shape, 2), dtype.to_real(), (*(2 * n for n in strides), 1), device)


def _free(view: fx.Node) -> fx.Node:
    view.meta.update(is_added=True, is_complex_view=True)
    return view


def _stored_parts(node: fx.Node) -> Parts:
    plain = _free(add_call(node, aten.resolve_conj.default, (node,), spec(node)))
    pairs = _free(add_call(node, aten.view_as_real.default, (plain,), _as_pairs(node)))
    return _unpaired(node, pairs)


def _rejoin(graph: Graph, node: fx.Node, parts: Parts) -> None:
    """For the node's other users, such as a backward pass that it is saved for."""
    with graph.nodes.inserting_after(max(*parts, node)):
        pairs = add_call(node, aten.stack.default, ([*parts], -1), _as_pairs(node))
    with graph.nodes.inserting_after(pairs):
        graph.replace(
            node, _free(add_call(node, aten.view_as_complex.default, (pairs,), spec(node)))
        )


def _unpaired(user: fx.Node, pairs: fx.Node) -> Parts:
    shape, dtype, strides, device = spec(pairs)
    part = TensorSpec(shape[:-1], dtype, strides[:-1], device)
    real, imaginary = (add_call(user, aten.select.int, (pairs, -1, n), part) for n in range(2))
    return real, imaginary


def _read(graph: Graph, reader: fx.Node, parts: Parts) -> None:
    if reader.target is aten.view_as_real.default:
        result = add_call(reader, aten.stack.default, ([*parts], -1), spec(reader))
    else:
        part = parts[reader.target is aten.imag.default]
        result = add_call(reader, aten.clone.default, (part,), spec(reader))
    result.meta["is_added"] = False
    graph.replace(reader, result)


class _Splitter:
    """Adds the ops that give the parts of one complex node."""

    def __init__(self, node: fx.Node, parts: dict[fx.Node, Parts]) -> None:
        self._node, self._parts, self._dtype = node, parts, spec(node).dtype.to_real()

    def split(self) -> Parts:
        real, imaginary = self._split()
        if origin(real) == origin(self._node):
            real.meta["is_added"] = False  # It stands for the user's op in the summary.
        return real, imaginary

    def _split(self) -> Parts:
        node, call = self._node, self._call
        if node.target in _VIEWS or is_call(node, *_MOVES):
            return self._moved(0), self._moved(1)
        if is_call(node, aten.view_as_complex):
            return _unpaired(node, node.args[0])
        if is_call(node, aten.complex):
            real, imaginary = map(self._whole, node.args)
            return real, imaginary
        if is_call(node, aten.polar):
            return self._polar(*map(self._whole, node.args))
        a, b = self._operand(node.args[0])
        if is_call(node, aten.exp):
            return self._polar(call(aten.exp.default, a), b)
        if is_call(node, *_CONJUGATES):
            return a, call(aten.neg.default, b)
        if is_call(node, aten.to, aten._to_copy, aten.type_as):
            return a, b
        c, d = self._operand(node.args[1])
        if is_call(node, aten.div):
            return call(aten.div.Tensor, a, c), call(aten.div.Tensor, b, c)
        if node.target in _SUMS:
            return call(node.target, a, c), call(node.target, b, d)
        times = functools.partial(call, aten.mul.Tensor)
        real = call(aten.sub.Tensor, times(a, c), times(b, d))
        return real, call(aten.add.Tensor, times(a, d), times(b, c))

    def _call(self, op: Any, *args: Any) -> fx.Node:
        return add_dense_call(self._node, op, args, spec(self._node).shape, self._dtype)

    def _moved(self, part: int) -> fx.Node:
        node = self._node
        args = map_arg(
            node.args, lambda item: self._parts[item][part] if _is_complex(item) else item
        )
        moved = self._call(aten.reshape.default if node.target in _VIEWS else node.target, *args)
        moved.kwargs, moved.meta["after"] = node.kwargs, node.meta.get("after", [])
        return moved

    def _polar(self, length: fx.Node, angle: fx.Node) -> Parts:
        real, imaginary = (
            self._call(aten.mul.Tensor, length, self._call(op, angle))
            for op in (aten.cos.default, aten.sin.default)
        )
        return real, imaginary

    def _operand(self, item: Any) -> Parts:
        """As in eager, a real operand is first made complex."""
        if _is_complex(item):
            real, imaginary = map(self._whole, self._parts[item])
            return real, imaginary
        if isinstance(item, fx.Node):
            return (real := self._whole(item)), self._call(aten.zeros_like.default, real)
        return (item.real, item.imag) if isinstance(item, complex) else (item, 0.0)

    def _whole(self, part: fx.Node) -> fx.Node:
        """A real operand with the shape and the precision of the result."""
        if spec(part).dtype != self._dtype:
            arguments = aten.to.dtype, (part, self._dtype), spec(part).shape, self._dtype
            part = add_dense_call(self._node, *arguments)
        shape = spec(self._node).shape
        return (
            part if spec(part).shape == shape else self._call(aten.expand.default, part, [*shape])
        )
