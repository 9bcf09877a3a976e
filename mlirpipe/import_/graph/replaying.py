"""Lets a decomposition call the graphs that are among its op's arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from mlirpipe.import_.graph.graph import Body, Graph, is_item, weight
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.sizes.sym_numbers import to_torch
from mlirpipe.import_.sizes.symbols import Unsupported

_LARGEST_LITERAL = 1024
"""A tensor that the body makes with `torch.tensor` is written into the IR, element by element."""


def with_bodies_replayed(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Each `Body` reaches `decomposition` as a function of `call` and `inputs`: see `_replay`."""

    def as_function(arg: Any) -> Any:
        return functools.partial(_replay, arg.graph) if isinstance(arg, Body) else arg

    return lambda *args: decomposition(*map_aggregate(args, as_function))


def _replay(graph: Graph, call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """The graph's one result, where `call(op, *args, **kwargs)` runs each of its ops."""
    values = dict(zip(graph.inputs, inputs, strict=True))

    def value_of(arg: Any) -> Any:
        if not isinstance(arg, fx.Node):
            return to_torch(arg, graph.symbols)
        if item := weight(arg):
            p.require(item.tensor.numel() <= _LARGEST_LITERAL, "its function has a large constant")
            return p.literal(item.tensor)
        return values[arg]

    for node in graph.calls:
        args, kwargs = map_aggregate((node.args, node.kwargs), value_of)
        if is_item(node):
            values[node] = args[0][args[1]]
            continue
        if not isinstance(node.target, OpOverload):
            raise Unsupported("its function does more than call PyTorch's ops")
        on_cpu = {"device": "cpu"} if "device" in kwargs else {}  # As all traced tensors are.
        try:
            values[node] = call(node.target, *args, **kwargs | on_cpu)
        except Unsupported as refusal:
            raise Unsupported(f"its function calls {node.target}: {refusal}") from None
    return value_of(graph.outputs[0])
