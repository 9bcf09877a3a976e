"""Gives the ops that read memory directly, such as `as_strided`, the layout that eager has.

Tracing predicts strides from PyTorch's decompositions, and eager's kernels do not always agree.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from mlirpipe.errors import CompileError
from mlirpipe.import_.failures import reraise_interrupt
from mlirpipe.import_.graph.graph import (
    Graph,
    at_example,
    call_key,
    example_spec,
    is_item,
    origin,
    result_specs,
    spec,
    spec_of,
    symbols_of,
)
from mlirpipe.import_.graph.layouts import laid_out_like
from mlirpipe.runtime.torch.specs import TensorSpec

aten = torch.ops.aten
_READS_LAYOUT = {
    aten.as_strided,
    aten.as_strided_copy,
    aten.as_strided_scatter,
    aten._reshape_alias_copy,
    aten.resize,
    aten.resize_as,
    aten.set,
    torch.ops.prims.as_strided,
}


def reads_layout(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _READS_LAYOUT


def use_eager_strides(graph: Graph) -> None:
    """Correct the specs of all that such ops are computed from, by running each op once."""
    readers = [node for node in graph.calls if reads_layout(node)]
    sources = {reader.args[0]: (reader, spec(reader.args[0])) for reader in readers}
    needed = set(sources)
    for node in reversed(graph.calls):
        needed.update(node.all_input_nodes if node in needed else ())
    graph.symbols.exclude_one(number for node in needed for number in symbols_of(node))
    known: dict[Hashable, Any] = {}
    for node in (node for node in graph.calls if node in needed):
        if is_item(node) and type(spec(node.args[0])) is tuple:
            node.meta["spec"] = spec(node.args[0])[node.args[1]]
        elif _may_differ(node):
            if (key := call_key(node)) not in known:
                known[key] = _eager_spec(node)
            node.meta["spec"] = known[key]
    for source, (reader, traced) in sources.items():
        if graph.trusts_traced_strides and _steps(traced, source) != _steps(spec(source), source):
            raise CompileError(
                f"{origin(reader)} reads a tensor that PyTorch traces with the strides "
                f"{traced.strides} but computes with {spec(source).strides}; "
                "call contiguous() on that tensor first"
            )


def _may_differ(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    specs = [*result_specs(node), *map(spec, node.all_input_nodes)]
    if not all(isinstance(item, TensorSpec) for item in specs):
        return False
    return not all(at_example(item, node).empty("meta").is_contiguous() for item in specs)


def _eager_spec(node: fx.Node) -> Any:
    def zeros(operand: Any) -> Any:
        if not isinstance(operand, fx.Node):
            return at_example(operand, node)
        tensor = example_spec(operand).empty()
        tensor.untyped_storage().fill_(0)
        return tensor

    # A generator cannot be set aside for one thread, so random ops are not run.
    if torch.Tag.nondeterministic_seeded in node.target.tags and not node.target._can_decompose():
        return spec(node)
    try:
        args, kwargs = map_aggregate((node.args, node.kwargs), zeros)
        real = spec_of(node.target(*args, **kwargs))
    except Exception as error:  # Zeros do not suit every op, such as an integer division.
        reraise_interrupt(error)
        return spec(node)
    pairs: list[Any] = list(
        zip(real if type(real) is tuple else [real], result_specs(node), strict=True)
    )
    if not all(found and found[:2] == at_example(traced, node)[:2] for found, traced in pairs):
        return spec(node)
    specs = [
        traced if found == at_example(traced, node) else laid_out_like(traced, found)
        for found, traced in pairs
    ]
    return tuple(specs) if type(real) is tuple else specs[0]


def _steps(tensor: Any, node: fx.Node) -> Any:
    """The strides that matter: those of the dimensions with several elements."""
    if not isinstance(tensor, TensorSpec):
        return None
    shape, _, strides, _ = at_example(tensor, node)
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
