"""Opens weights that are tensor subclasses, as torchao's are, into the plain tensors inside."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from mlirpipe.import_.failures import reraise_interrupt
from mlirpipe.import_.graph.graph import Graph, Weight, add_weight, weight
from mlirpipe.import_.graph.identity import is_wrapper

_ACCESS = "export.access_subclass_inner_tensor.default"


def with_wrappers_traced(program: ExportedProgram) -> fx.GraphModule:
    """The program's graph, in which an op on such a weight is replaced by those that it runs."""
    module, specs = program.graph_module, program.graph_signature.input_specs
    inputs = zip(module.graph.find_nodes(op="placeholder"), specs, strict=True)
    weights = [node for node, item in inputs if item.kind != InputKind.USER_INPUT]
    wrappers = {node for node in weights if _can_open(node)}
    users = {user for node in wrappers for user in node.users if str(user.target) != _ACCESS}
    if not users:
        return module
    graph, values = fx.Graph(), dict[fx.Node, Any]()
    for node in module.graph.nodes:
        result = _traced(node, wrappers, graph, values.__getitem__) if node in users else None
        values[node] = graph.node_copy(node, values.__getitem__) if result is None else result
    twin = copy.copy(module)
    twin.graph = graph
    return twin


def _can_open(node: fx.Node) -> bool:
    """A weight that is written or viewed must stay one object."""

    def only_reads(user: fx.Node) -> bool:
        results = pytree.tree_leaves(user.meta.get("val"))
        is_pure = isinstance(user.target, OpOverload) and not user.target._schema.is_mutable
        return is_pure and not any(torch.is_tensor(r) and is_wrapper(r) for r in results)

    return is_traceable_wrapper_subclass(node.meta.get("val")) and all(map(only_reads, node.users))


def _traced(
    node: fx.Node, wrappers: set[fx.Node], graph: fx.Graph, copied: Callable[[fx.Node], Any]
) -> Any:
    """Adds the ops that `node` runs to `graph`. None if the subclass cannot be traced."""
    parts = [
        (operand, name)
        for operand in node.all_input_nodes
        for name in (operand.meta["val"].__tensor_flatten__()[0] if operand in wrappers else [""])
    ]
    examples = [getattr(n.meta["val"], name) if name else n.meta["val"] for n, name in parts]

    def call(*given: Any) -> Any:
        def rebuilt(operand: fx.Node) -> Any:
            own = {name: x for (n, name), x in zip(parts, given, strict=True) if n is operand}
            if operand not in wrappers:
                return own[""]
            old = operand.meta["val"]
            context = old.__tensor_flatten__()[1]
            return type(old).__tensor_unflatten__(own, context, old.shape, old.stride())

        args, kwargs = map_arg((node.args, node.kwargs), rebuilt)
        return node.target(*args, **kwargs)

    try:
        with torch._guards.detect_fake_mode(examples), torch.no_grad():
            traced = make_fx(call)(*examples).graph
    except Exception as error:  # It runs the subclass's own code, which may raise anything.
        reraise_interrupt(error)
        return None
    if traced.find_nodes(op="get_attr", sort=False):
        return None
    values = {}
    for placeholder, (operand, name) in zip(traced.nodes, parts, strict=False):
        values[placeholder] = copied(operand)
        if name:
            access = torch.ops.export.access_subclass_inner_tensor.default
            values[placeholder] = graph.call_function(access, (copied(operand), name))
            values[placeholder].meta["val"] = getattr(operand.meta["val"], name)
    for inner in traced.nodes:
        inner.meta = node.meta | {"val": inner.meta.get("val")}
    return graph.graph_copy(traced, values)


def open_wrappers(graph: Graph) -> None:
    """Make each tensor that the graph takes out of a weight a weight of its own."""
    opened: dict[tuple[fx.Node, str], fx.Node] = {}
    for node in graph.calls:
        outer = weight(node.args[0]) if str(node.target) == _ACCESS else None
        if outer is None or outer.is_state:
            continue
        if node.args not in opened:
            name = outer.name and f"{outer.name}.{node.args[1]}"
            with graph.nodes.inserting_after(node.args[0]):
                inner = Weight(name, getattr(outer.tensor, node.args[1]))
                opened[node.args] = add_weight(graph.nodes, inner)
        graph.replace(node, opened[node.args])
