"""Looks at the values of a module's weights, and marks those that must not be rewritten inexactly.

Passes see only IR, so what they need to know of the values is written into it, as `mlirpipe.exact`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import signatures
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.evaluate import evaluate
from mlirpipe.index_ir.expr import Apply, Load, find, outer_nodes
from mlirpipe.index_ir.symbols import argument_attributes
from mlirpipe.index_ir.tensor import CallResult, Graph, Literal, Tensor, in_order
from mlirpipe.passes.fold_batch_norm import LARGEST_SCALE
from mlirpipe.pipeline.graph_pass import GraphPass

_SAMPLE = 4096
"""Elements that are nearly always enough to tell learnt weights from masks and counts."""


@dataclass(frozen=True, eq=False)
class MarkExactWeights(GraphPass):
    weights: Mapping[str, torch.Tensor]
    """By `mlirpipe.name`."""

    def change(self, graph: Graph, function: ir.Operation) -> None:
        described = zip(graph.arguments, argument_attributes(function), strict=False)
        names = {
            tensor: marks[attrs.NAME].value for tensor, marks in described if attrs.NAME in marks
        }
        values = {
            tensor: self.weights[name] for tensor, name in names.items() if name in self.weights
        }
        for constant, is_filter in dict.fromkeys(_rewritable_constants(graph)):
            sources = in_order([constant])
            arguments = [tensor for tensor in sources if type(tensor) is Tensor]
            if graph.must_be_exact(constant) or not values.keys() >= set(arguments):
                continue
            if _may_be_rewritten(constant, {each: values[each] for each in arguments}, is_filter):
                continue
            for argument in arguments:
                argument.is_exact = True
                position = graph.arguments.index(argument)
                signatures.mark_argument(function, position, {attrs.EXACT: ir.UnitAttr.get()})
            if not arguments or any(isinstance(tensor, Literal) for tensor in sources):
                graph.is_exact, function.attributes[attrs.EXACT] = True, ir.UnitAttr.get()


def _rewritable_constants(graph: Graph) -> Iterator[tuple[Tensor, bool]]:
    """The filters of convolutions, with True, and the scales that might be folded, with False."""
    for tensor in graph.computed():
        if tensor.is_constant or tensor.dtype not in ("f32", "f64"):
            continue
        contraction = contraction_of(tensor)
        if contraction and contraction.is_windowed and contraction.rhs.is_constant:
            yield from ((load.tensor, True) for load in find(contraction.rhs.element, Load))
        for node in outer_nodes([tensor.body]):
            if isinstance(node, Apply) and node.name == "arith.mulf":
                scales = [side for side in node.operands if isinstance(side, Load)]
                yield from ((load.tensor, False) for load in scales if load.tensor.is_constant)


def _may_be_rewritten(
    constant: Tensor, values: dict[Tensor, torch.Tensor], is_filter: bool
) -> bool:
    if any(isinstance(tensor, CallResult) for tensor in in_order([constant])):
        return False
    given = [value.detach().cpu() for value in values.values()]
    try:
        (value,) = evaluate(Graph(list(values), [constant]), given)
    except CompileError:
        return False
    if not is_filter:
        return bool(value.abs().amax() <= LARGEST_SCALE)
    if not value.sum().isfinite():
        return False
    sample = value[(0,) * (value.dim() > 1)].reshape(-1)[:_SAMPLE]
    return _has_mixed_signs_and_fractions(sample) or _has_mixed_signs_and_fractions(value)


def _has_mixed_signs_and_fractions(weights: torch.Tensor) -> bool:
    """Without both, a sum can be exact in eager, where Winograd's is not."""
    return bool(weights.amin() < 0 < weights.amax()) and bool((weights != weights.round()).any())
