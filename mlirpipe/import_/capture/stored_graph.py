"""An ATen graph from AOTAutograd as bytes, with no more than `copying` reads of it."""

import operator
import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx._graph_pickler import GraphPickler
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from mlirpipe.import_.graph.graph import ARITHMETIC_MODULES
from mlirpipe.import_.graph.scopes import module_stack
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.runtime.torch.training import TRAINING_OPS


class _Operand(int):
    """The position of an earlier node."""


class _Node(NamedTuple):
    op: str
    target: Any
    """An ATen op is given by the parts of its name."""
    arguments: Any
    value: int
    """The position of its traced value, which like nodes share."""
    meta: dict[str, Any]


class _Unstorable(Exception):
    pass


@_disable_current_modes()
def to_bytes(module: fx.GraphModule) -> bytes | None:
    """None if it has bodies, custom ops, or sizes that depend on data."""
    places = {node: _Operand(place) for place, node in enumerate(module.graph.nodes)}
    numbers: dict[Hashable, int] = {}
    nodes, values, constants = [], list[Any](), {}
    try:
        for node in places:
            value = None if node.op == "output" else node.meta.get("val")
            if (key := _described(value)) not in numbers:
                numbers[key] = len(values)
                values.append(value)
            if node.op == "get_attr":
                constants[node.target] = operator.attrgetter(node.target)(module)
            arguments = map_arg((node.args, node.kwargs), places.__getitem__)
            nodes.append(_Node(node.op, _target(node), arguments, numbers[key], _place(node)))
        if any(type(constant) is not torch.Tensor for constant in constants.values()):
            return None
        return pickle.dumps((nodes, constants, GraphPickler.dumps(values)))
    except _Unstorable:
        return None


@_disable_current_modes()
def from_bytes(stored: bytes) -> fx.GraphModule:
    nodes, constants, values = pickle.loads(stored)
    values = GraphPickler.loads(values, FakeTensorMode(shape_env=ShapeEnv()))
    graph, made = fx.Graph(), list[fx.Node]()
    for op, target, arguments, value, meta in nodes:
        if isinstance(target, tuple):
            target = operator.attrgetter(".".join(target))(torch.ops)
        args, kwargs = map_aggregate(arguments, lambda a: made[a] if type(a) is _Operand else a)
        made.append(graph.create_node(op, target, args, kwargs, "node"))
        made[-1].meta.update(meta, val=values[value])
    return _LazyGraphModule(constants, graph)


def _target(node: fx.Node) -> Any:
    target = node.target
    is_torchs = isinstance(target, OpOverload) and target.namespace in ("aten", "prims")
    if is_torchs or target in TRAINING_OPS:
        return tuple(str(target).split("."))
    if isinstance(target, str) or getattr(target, "__module__", None) in ARITHMETIC_MODULES:
        return target
    raise _Unstorable


def _place(node: fx.Node) -> dict[str, Any]:
    innermost = {key: (path, None) for key, (path, _) in list(module_stack(node).items())[-1:]}
    return {"nn_module_stack": innermost, "stack_trace": node.meta.get("stack_trace")}


def _described(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, torch.SymInt) and value.node.hint is not None:
        return (value.node.expr,)
    if isinstance(value, torch._subclasses.FakeTensor) and value.layout == torch.strided:
        spec = TensorSpec.of(value)
        return _described(spec.shape), _described(spec.strides), spec.dtype, spec.device
    if value is None or isinstance(value, int | float):
        return repr(value)
    raise _Unstorable
