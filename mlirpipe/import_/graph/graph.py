"""The user's graph in the one form that the rest of the import reads.

It is an FX graph of ATen ops as the user wrote them. Each node has an origin and a spec; weights
are placeholders that have a `Weight`. A number that is computed from sizes is no node: it stands in
arguments and outputs as a `Symbolic` or a `Formula`.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_aggregate, map_arg

from mlirpipe.import_.graph.identity import is_wrapper
from mlirpipe.import_.graph.layouts import dense_in
from mlirpipe.import_.sizes.sym_numbers import evaluate
from mlirpipe.import_.sizes.symbols import DEPENDS_ON_DATA, Symbols, Unsupported
from mlirpipe.import_.sizes.traced_sizes import TracedSizes, numbers_in, sources_of
from mlirpipe.mlir.locations import Origin
from mlirpipe.runtime.program.program import Program, Signature, Source
from mlirpipe.runtime.program.summary import Summary
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size

aten = torch.ops.aten
ARITHMETIC_MODULES = ("_operator", "math", "builtins", "torch")
"""Those of the plain functions with which a trace computes sizes and picks results."""
FLEX_ATTENTION = torch.ops.higher_order.flex_attention
_REBINDING = ("aten.set_.source_Tensor", "aten.shallow_copy_data_.default")
"""What `x.data = y` is traced as, in torch 2.13 and in 2.14."""

Spec = TensorSpec | tuple["Spec", ...] | str | None
"""What a node returns. A string says why that is nothing that could be compiled."""


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: torch.Tensor
    is_state: bool = False
    """The model writes to it, so it is not a constant."""


class Nodes(fx.Graph):
    def __init__(self, symbols: Symbols) -> None:
        super().__init__()
        self.symbols = symbols


@dataclass
class Graph:
    nodes: Nodes
    inputs: list[fx.Node]
    outputs: list[Any]
    """Nodes and plain values."""
    writes: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """The new value of each input or buffer that the model changes in place."""
    signature: Signature | None = None
    rebinds: dict[fx.Node, OpOverload] = field(default_factory=dict)
    """The op for each of `writes` that takes over its new value's memory, as in `x.data = y`."""
    moves: dict[str, torch.Tensor | None] = field(default_factory=dict)
    """By path, the buffers that are in another slot after the call: see `state/buffers.py`."""
    needs_strides: bool = False
    """Whether the trace is known to hold only for its inputs' strides."""
    trusts_traced_strides: bool = False
    """Whether some of the ops' arguments may have been computed from strides while tracing."""
    frees_inputs: bool = False
    """Whether inputs can be freed after their last use, as those of a backward graph can."""
    ties_like_inputs: bool = True
    """Whether many inputs of one shape are taken to stay so: see `equalities`."""
    int_inputs: dict[int, Size] = field(default_factory=dict)
    """By position, the inputs that are sizes."""

    @property
    def symbols(self) -> Symbols:
        return self.nodes.symbols

    def interface(self) -> Program:
        """A program with no instructions yet, that takes what the graph takes."""
        specs = [spec(node) if isinstance(spec(node), TensorSpec) else None for node in self.inputs]
        shapes = [(n, list(enumerate(item.shape))) for n, item in enumerate(specs) if item]
        ints: list[Any] = [(n, [(None, size)]) for n, size in self.int_inputs.items()]
        bound: set[int] = set()
        found = [s for n, sizes in [*shapes, *ints] for s in sources_of(sizes, n, bound)]
        guards = (guard for guard in self.symbols.guards if numbers_in(guard.margin) <= bound)
        return Program(
            tuple(item and item.layout for item in specs),
            {},
            (),
            (),
            Summary(0, ()),
            sources=tuple(found),
            guards=tuple(guards),
            example_sizes=tuple(self.symbols.examples),
        )

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Put `new` in every use of `old`, which is then erased."""
        old.replace_all_uses_with(new)
        self.outputs = [new if item is old else item for item in self.outputs]
        self.writes = {key: new if item is old else item for key, item in self.writes.items()}
        self.nodes.erase_node(old)

    @property
    def output_nodes(self) -> list[fx.Node]:
        return [item for item in self.outputs if isinstance(item, fx.Node)]

    @property
    def results(self) -> list[fx.Node]:
        """All that a call must compute."""
        return [*self.output_nodes, *self.writes.values()]

    @property
    def used_weights(self) -> list[Weight]:
        """The weights that a call reads or writes."""
        needed = {*self.writes, *self.results}
        return [item for n in self.nodes.nodes if (item := weight(n)) and (n.users or n in needed)]

    @property
    def calls(self) -> list[fx.Node]:
        return [node for node in self.nodes.nodes if node.op == "call_function"]


def spec(node: fx.Node) -> Any:
    return node.meta["spec"]


def origin(node: fx.Node) -> Origin:
    return node.meta["origin"]


def weight(node: fx.Node) -> Weight | None:
    return node.meta.get("weight")


def sources(node: fx.Node) -> list[Source]:
    """The symbols that are read from the node's result, whose register is not known yet."""
    return node.meta.get("sources", [])


def predecessors(node: fx.Node) -> list[fx.Node]:
    """Its operands, and the ops that give or check the symbols that it needs."""
    return node.all_input_nodes + node.meta.get("after", [])


def symbols_of(node: fx.Node) -> set[int]:
    """The symbols in the node's arguments and in the shapes of its results."""
    if not node.graph.symbols.examples:
        return set()
    found = [n for item in result_specs(node) if isinstance(item, TensorSpec) for n in item.shape]
    map_aggregate((node.args, node.kwargs), found.append)
    return numbers_in(*found)


def at_example(item: Any, node: fx.Node) -> Any:
    """A spec, or an argument of `node`, with the sizes of the example call."""
    symbols = node.graph.symbols
    if type(item) is tuple:
        return tuple(at_example(part, node) for part in item)
    if isinstance(item, TensorSpec):
        return item.at(symbols.examples) if symbols.examples else item
    return evaluate(item, symbols.example)


def example_spec(node: fx.Node) -> Any:
    return at_example(spec(node), node)


def add_weight(nodes: fx.Graph, item: Weight) -> fx.Node:
    node = nodes.placeholder("value")
    node.meta.update(spec=spec_of(item.tensor), origin=Origin(), weight=item)
    return node


def is_item(node: fx.Node) -> bool:
    """Whether the node picks one result of an op that has several."""
    return node.target is operator.getitem


def add_call(user: fx.Node, target: Any, args: tuple[Any, ...], result: Spec) -> fx.Node:
    """A node at the graph's insertion point that does a part of the work of `user`."""
    node = user.graph.call_function(target, args)
    node.meta.update(spec=result, origin=origin(user), is_added=True)
    return node


def add_dense_call(
    user: fx.Node, target: Any, args: tuple[Any, ...], shape: Sequence[Size], dtype: torch.dtype
) -> fx.Node:
    """As `add_call`, for a contiguous result on the device of the result of `user`."""
    device = result_specs(user)[0].device
    node = add_call(user, target, args, dense_in(TensorSpec(tuple(shape), dtype, (), device), None))
    if not node.all_input_nodes:
        node.kwargs = {"device": device}
    return node


def is_call(node: Any, *packets: Any) -> bool:
    """Whether the node calls any overload of these ops."""
    return getattr(getattr(node, "target", None), "overloadpacket", None) in packets


def is_added(node: fx.Node) -> bool:
    """Whether the import has added the node, which is then left out of the summary."""
    return node.meta.get("is_added", False)


def is_complex_view(node: fx.Node) -> bool:
    """Whether the node only views a complex tensor whose parts kernels read or write."""
    return node.meta.get("is_complex_view", False)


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

    They follow the operands' specs in the example call, unless `value_of` makes them.
    """
    inputs = []

    def stand_in(arg: Any) -> Any:
        if isinstance(arg, fx.Node):
            inputs.append(value_of(arg) if value_of else example_spec(arg).empty("meta"))
            return inputs[-1]
        return torch.device("meta") if isinstance(arg, torch.device) else at_example(arg, node)

    args, kwargs = map_aggregate((node.args, node.kwargs), stand_in)
    return inputs, function(*args, **kwargs)


def spec_of(value: Any, sizes: TracedSizes | None = None) -> Spec:
    """`sizes` translates those that are symbolic."""
    if isinstance(value, tuple | list):
        return tuple(spec_of(item, sizes) for item in value)
    if not isinstance(value, torch.Tensor):
        return None if value is None else "it computes a Python value, not a tensor"
    if value.layout != torch.strided or value.is_nested:
        return "sparse and nested tensors are not supported"
    if is_wrapper(value):
        return f"a tensor is a {type(value).__name__}, which implements its own ops"
    found = TensorSpec.of(value)
    if not any(isinstance(size, torch.SymInt) for size in found.shape + found.strides):
        return found
    if sizes is None:
        return DEPENDS_ON_DATA
    try:
        shape = tuple(map(sizes.size, found.shape))
    except Unsupported:
        return DEPENDS_ON_DATA
    return found._replace(shape=shape, strides=tuple(map(sizes.stride, found.strides)))


def extract_writes(graph: Graph) -> None:
    """Turn the calls with which AOTAutograd updates inputs into `writes`."""
    for node in graph.calls:
        rebinds = str(node.target) in _REBINDING
        if (rebinds or node.target is aten.copy_.default) and node.args[0] in graph.inputs:
            target, value = node.args[:2]
            graph.writes[target] = value
            if rebinds:
                graph.rebinds[target] = node.target
            graph.replace(node, value)


def remove_dead_calls(graph: Graph) -> None:
    """Ops that return nothing, write an operand or are random run for their effects and stay."""
    needed = set(graph.results)
    for node in reversed(graph.calls):
        is_op = isinstance(node.target, OpOverload)
        random = is_op and torch.Tag.nondeterministic_seeded in node.target.tags
        schema = node.target._schema if is_op and not random else None
        pure = is_item(node) or (schema and schema.returns and not schema.is_mutable)
        if pure and not node.users and node not in needed and not sources(node):
            graph.nodes.erase_node(node)


@dataclass(frozen=True, repr=False, eq=False)
class Body:
    """A graph that is an argument, such as a branch of `torch.cond`."""

    graph: Graph
