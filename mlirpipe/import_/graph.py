"""The user's graph in the one form that the rest of the import reads.

It is an FX graph of ATen ops as the user wrote them. Each node has an origin and a spec; weights
are placeholders that have a `Weight`.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate, map_arg

from mlirpipe.import_.identity import is_wrapper
from mlirpipe.import_.scopes import ScopeNamer, origin_of_node
from mlirpipe.mlir.locations import Origin
from mlirpipe.runtime.program import Signature, TensorSpec
from mlirpipe.runtime.structure import flatten

aten = torch.ops.aten
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (int, float, bool)

Spec = TensorSpec | tuple["Spec", ...] | str | None
"""What a node returns. A string says why that is nothing that could be compiled."""


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: torch.Tensor
    is_state: bool = False
    """The model writes to it, so it is not a constant."""


@dataclass
class Graph:
    nodes: fx.Graph
    inputs: list[fx.Node]
    outputs: list[Any]
    """Nodes and plain values."""
    writes: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """The new value of each input or buffer that the model changes in place."""
    signature: Signature | None = None
    rebinds: set[fx.Node] = field(default_factory=set)
    """Those of `writes` that take over the new value's memory, as after `x.data = y`."""
    moves: dict[str, torch.Tensor | None] = field(default_factory=dict)
    """By path, the buffers that are in another slot after the call: see `state`."""
    needs_strides: bool = False
    """Whether the trace is known to hold only for its inputs' strides."""
    trusts_traced_strides: bool = False
    """Whether some of the ops' arguments may have been computed from strides while tracing."""

    @property
    def output_nodes(self) -> list[fx.Node]:
        return [item for item in self.outputs if isinstance(item, fx.Node)]

    @property
    def results(self) -> list[fx.Node]:
        """All that a call must compute."""
        return [*self.output_nodes, *self.writes.values()]

    @property
    def calls(self) -> list[fx.Node]:
        return [node for node in self.nodes.nodes if node.op == "call_function"]


def spec(node: fx.Node) -> Any:
    return node.meta["spec"]


def origin(node: fx.Node) -> Origin:
    return node.meta["origin"]


def weight(node: fx.Node) -> Weight | None:
    return node.meta.get("weight")


def add_weight(nodes: fx.Graph, item: Weight) -> fx.Node:
    node = nodes.placeholder("value")
    node.meta.update(spec=spec_of(item.tensor), origin=Origin(), weight=item)
    return node


def is_item(node: fx.Node) -> bool:
    """Whether the node picks one result of an op that has several."""
    return node.target is operator.getitem


def result_specs(node: fx.Node) -> list[Any]:
    """One spec for each result."""
    found = spec(node)
    return list(found) if type(found) is tuple else [found]


def operands(node: fx.Node) -> list[fx.Node]:
    """The nodes that the arguments mention, with repeats."""
    found: list[fx.Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def argument(node: fx.Node, name: str) -> Any:
    for position, formal in enumerate(node.target._schema.arguments):
        if formal.name == name:
            given = position < len(node.args)
            return node.args[position] if given else node.kwargs.get(name, formal.default_value)
    return None


def call_key(node: fx.Node) -> Hashable:
    """Equal for calls that do the same thing. It is text, so that 1, 1.0 and True differ."""
    return node.target, repr(map_arg((node.args, node.kwargs), lambda operand: repr(spec(operand))))


def run_on_meta(
    function: Any, node: fx.Node, value_of: Callable[[fx.Node], Any] | None = None
) -> tuple[list[torch.Tensor], Any]:
    """Call `function` with the node's arguments as tensors with no data. Returns those too.

    They follow the operands' specs, unless `value_of` makes them.
    """
    inputs = []

    def stand_in(arg: Any) -> Any:
        if isinstance(arg, fx.Node):
            inputs.append(value_of(arg) if value_of else spec(arg).empty("meta"))
            return inputs[-1]
        return torch.device("meta") if isinstance(arg, torch.device) else arg

    args, kwargs = map_aggregate((node.args, node.kwargs), stand_in)
    return inputs, function(*args, **kwargs)


def spec_of(value: Any) -> Spec:
    if isinstance(value, tuple | list):
        return tuple(spec_of(item) for item in value)
    if not isinstance(value, torch.Tensor):
        return None if value is None else "it computes a Python value, not a tensor"
    if value.layout != torch.strided or value.is_nested:
        return "sparse and nested tensors are not supported"
    if any(isinstance(size, _SYMBOLIC) for size in (*value.shape, *value.stride())):
        return "a tensor's shape depends on the data"
    if is_wrapper(value):
        return f"a tensor is a {type(value).__name__}, which implements its own ops"
    return TensorSpec.of(value)


def is_dynamic(module: fx.GraphModule) -> bool:
    values = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return any(value is not None and isinstance(spec_of(value), str) for value in values)


def copy_graph(
    module: fx.GraphModule, name_scope: ScopeNamer, examples: Sequence[Any] = ()
) -> Graph:
    """Copy a traced graph. Symbolic sizes become those of `examples`, one for each input."""
    copier = _Copier(name_scope, specialise=bool(examples))
    placeholders = module.graph.find_nodes(op="placeholder")
    values = examples or [node.meta.get("val") for node in placeholders]
    inputs = [copier.placeholder(value) for value in values]
    known = [
        value if examples and isinstance(value, _NUMBERS) else node
        for node, value in zip(inputs, values, strict=True)
    ]
    result = copier.inline(module, known)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    return Graph(copier.graph, inputs, outputs)


def extract_writes(graph: Graph) -> None:
    """Turn the `copy_` and `set_` calls with which AOTAutograd updates inputs into `writes`."""
    for node in graph.calls:
        is_write = node.target in (aten.copy_.default, aten.set_.source_Tensor)
        if is_write and node.args[0] in graph.inputs:
            target, value = node.args[:2]
            graph.writes[target] = value
            if node.target is aten.set_.source_Tensor:
                graph.rebinds.add(target)
            graph.outputs = [value if item is node else item for item in graph.outputs]
            node.replace_all_uses_with(value)
            graph.nodes.erase_node(node)


def remove_dead_calls(graph: Graph) -> None:
    """Ops that return nothing, and random ones, run for their effects and stay."""
    needed = set(graph.results)
    for node in reversed(graph.calls):
        is_op = isinstance(node.target, OpOverload)
        random = is_op and torch.Tag.nondeterministic_seeded in node.target.tags
        pure = is_item(node) or (is_op and not random and node.target._schema.returns)
        if pure and not node.users and node not in needed:
            graph.nodes.erase_node(node)


class _Copier:
    def __init__(self, name_scope: ScopeNamer, specialise: bool) -> None:
        self.graph = fx.Graph()
        self.name_scope = name_scope
        self.fake_mode: Any = FakeTensorMode() if specialise else None

    def placeholder(self, value: Any) -> fx.Node:
        node = self.graph.placeholder("value")
        node.meta.update(spec=spec_of(value), origin=Origin())
        return node

    def inline(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                values[node] = self._call(node, args, kwargs)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            body = copy_graph(value, self.name_scope)
            is_single = not isinstance(value.graph.output_node().args[0], tuple | list)
            result = flatten(
                torch.empty(0) if is_single else (torch.empty(0),) * len(body.outputs), [], []
            )
            body.signature = Signature(None, (), result)
            return Body(body)
        if not isinstance(value, torch.Tensor):
            return value
        return add_weight(self.graph, Weight("", value))

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is aten._assert_tensor_metadata.default or _bounds_masked_select(node):
            return None
        if is_item(node) and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        if (position := _plain_region(node)) is not None:
            module = operator.attrgetter(node.args[position].target)(node.graph.owning_module)
            return self.inline(module, args[position + 1 :])
        value = node.meta.get("val")
        if self.fake_mode is not None and _has_symbols(value):
            value = self._with_known_sizes(node, args, kwargs)
        if isinstance(value, _NUMBERS):
            return value
        if node.target is aten._assert_scalar.default and args[0] is True:
            return None
        copy = self.graph.call_function(node.target, args, kwargs)
        copy.meta.update(spec=spec_of(value), origin=origin_of_node(node, self.name_scope))
        if _has_symbols(value):
            copy.meta["traced"] = value
        if is_item(copy) and type(spec(args[0])) is tuple:
            copy.meta["spec"] = spec(args[0])[args[1]]
        return copy

    def _with_known_sizes(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """The node's value now that the inputs' sizes are known, unless it depends on data."""
        value = node.meta["val"]
        given: list[Any] = []
        map_aggregate((args, kwargs), given.append)
        nodes = [arg for arg in given if isinstance(arg, fx.Node)]
        if (
            is_item(node)
            or free_unbacked_symbols(value)
            or any(isinstance(arg, Body) for arg in given)
        ):
            return value
        if not all(isinstance(spec(operand), TensorSpec) for operand in nodes):
            return value
        with self.fake_mode:
            args, kwargs = map_arg((args, kwargs), lambda operand: spec(operand).empty())
            return node.target(*args, **kwargs)


@dataclass(frozen=True, repr=False, eq=False)
class Body:
    """A graph that is an argument, such as a branch of `torch.cond`."""

    graph: Graph


def _plain_region(node: fx.Node) -> int | None:
    """The position of the body, if the node only sets the grad mode or turns autocast off."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return 1
    if name == "wrap_with_autocast" and not node.args[2]:
        return 4
    return None


def _has_symbols(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(_has_symbols(item) for item in value)
    return value is not None and isinstance(spec_of(value), str)


def _bounds_masked_select(node: fx.Node) -> bool:
    """Whether this is export's size check on a `masked_select`, which ignores broadcasting."""
    if node.target is not aten._assert_scalar.default:
        return False
    for target in (operator.le, aten.sym_size.int, aten.masked_select.default):
        node = node.args[0]
        if getattr(node, "target", None) is not target:
            return False
    return True
