"""Looks at the values of a module's weights, and marks those that must not be rewritten inexactly.

Passes see only IR, so what they need to know of the values is written into it, as `mlirpipe.exact`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import signatures
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.evaluate import evaluate
from mlirpipe.index_ir.expr import (
    Apply,
    Constant,
    Expr,
    Load,
    Reduce,
    find,
    is_constant,
    outer_nodes,
)
from mlirpipe.index_ir.symbols import argument_attributes
from mlirpipe.index_ir.tensor import CallResult, Computed, Graph, Literal, Tensor, in_order
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.passes.fold_batch_norm import LARGEST_SCALE
from mlirpipe.pipeline.graph_pass import GraphPass

_SAMPLE = 4096
"""Elements that are nearly always enough to tell learnt weights from masks and counts."""
_PART_ELEMENTS = 1 << 20
"""A larger weight is scanned in parts, so that its temporaries stay small."""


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
        judge = _Judge(values)
        for constant in () if graph.is_exact else dict.fromkeys(judge.unsafe_constants(graph)):
            sources = in_order([constant])
            arguments = [tensor for tensor in sources if type(tensor) is Tensor]
            if graph.must_be_exact(constant) or not values.keys() >= set(arguments):
                continue
            for argument in arguments:
                argument.is_exact = True
                position = graph.arguments.index(argument)
                signatures.mark_argument(function, position, {attrs.EXACT: ir.UnitAttr.get()})
            if not arguments or any(isinstance(tensor, Literal) for tensor in sources):
                graph.is_exact, function.attributes[attrs.EXACT] = True, ir.UnitAttr.get()


class _Judge:
    """Tells from the weights' values where a rewrite would change more than rounding."""

    def __init__(self, values: Mapping[Tensor, torch.Tensor]) -> None:
        self._values = values
        self._ranges: dict[Expr, tuple[float, float]] = {}

    def unsafe_constants(self, graph: Graph) -> Iterator[Tensor]:
        """The filters that do not suit Winograd, and the scales that must not be folded."""
        for tensor in graph.computed():
            if tensor.is_constant or tensor.dtype not in ("f32", "f64"):
                continue
            contraction = contraction_of(tensor)
            if contraction and contraction.is_windowed and contraction.rhs.is_constant:
                filters = (load.tensor for load in find(contraction.rhs.element, Load))
                yield from (each for each in filters if not _suits_winograd(self._value(each)))
            for node in outer_nodes([tensor.body]):
                if isinstance(node, Apply) and node.name == "arith.mulf":
                    yield from self._unsafe_scales(node, tensor)

    def _unsafe_scales(self, product: Apply, tensor: Computed) -> list[Tensor]:
        weights, scales = _weights_and_scales(product, tensor)
        tensors = [scale.tensor for scale in scales if isinstance(scale, Load)]
        if not tensors:
            return []
        is_safe = all(self._range(scale)[1] <= LARGEST_SCALE for scale in scales)
        limits = torch.finfo(DTYPES[product.dtype])
        for weight in weights:
            least, most = self._range(weight)
            for low, high in map(self._range, scales):
                least, most = least * low, most * high
                is_safe = is_safe and limits.tiny <= least and most <= limits.max
        return [] if is_safe else tensors

    def _range(self, factor: Load | Constant) -> tuple[float, float]:
        """Its least magnitude but zero, and its greatest. NaN if they are not known."""
        if isinstance(factor, Constant):
            return abs(factor.value) or math.inf, abs(factor.value)
        if factor not in self._ranges:
            value = self._value(factor.tensor)
            if value is None or not value.is_floating_point():
                return math.nan, math.nan
            parts = torch.atleast_1d(value).chunk(1 + value.numel() // _PART_ELEMENTS)
            least, most = map(torch.stack, zip(*map(_magnitudes, parts), strict=True))
            self._ranges[factor] = float(least.amin()), float(most.amax())
        return self._ranges[factor]

    def _value(self, constant: Tensor) -> torch.Tensor | None:
        sources = in_order([constant])
        arguments = [tensor for tensor in sources if type(tensor) is Tensor]
        is_opaque = any(isinstance(tensor, CallResult) for tensor in sources)
        if is_opaque or not self._values.keys() >= set(arguments):
            return None
        given = [self._values[argument].detach().cpu() for argument in arguments]
        try:
            return evaluate(Graph(arguments, [constant]), given)[0]
        except CompileError:
            return None


def _magnitudes(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    sizes = values.abs()
    most = sizes.amax()
    return sizes.masked_fill_(sizes == 0, math.inf).amin(), most


def _weights_and_scales(
    product: Apply, tensor: Computed
) -> tuple[list[Load], list[Load | Constant]]:
    """Follows sums and products with constants back from `product`, which is part of `tensor`.

    Returns the weights of the contraction that they start at, if any, and the factors in order.
    """
    scales: list[Load | Constant] = []
    node: Expr = product
    while True:
        match node:
            case Load(Computed() as source):
                node, tensor = source.body, source
            case Apply("arith.addf" | "arith.mulf" as name, operands):
                fixed = [side for side in operands if is_constant(side)]
                if name == "arith.mulf":
                    scales[:0] = [side for side in fixed if isinstance(side, Load | Constant)]
                if len(fixed) != 1:
                    return [], scales
                (node,) = (side for side in operands if side is not fixed[0])
            case Reduce() if (found := contraction_of(tensor)) and found.rhs.is_constant:
                return [x for x in find(found.rhs.element, Load) if not _is_narrow(x)], scales
            case _:
                return [], scales


def _is_narrow(weight: Load) -> bool:
    """Whether it is stored as integers or in 16 bits, so that no scale is folded into it."""
    stored = max(in_order([weight.tensor]), key=lambda each: (not each.operands, each.size))
    return stored.dtype in ("i8", "f16", "bf16")


def _suits_winograd(weights: torch.Tensor | None) -> bool:
    if weights is None or not weights.sum().isfinite():
        return False
    sample = weights[(0,) * (weights.dim() > 1)].reshape(-1)[:_SAMPLE]
    if _has_mixed_signs_and_fractions(sample) and sample.all():
        return True
    # A tap that is zero throughout, as in a causal filter, takes a pixel out of the window.
    taps = weights.flatten(0, 1).any(0) if weights.dim() > 2 else weights.any()
    return _has_mixed_signs_and_fractions(weights) and bool(taps.all())


def _has_mixed_signs_and_fractions(weights: torch.Tensor) -> bool:
    """Without both, a sum can be exact in eager, where Winograd's is not."""
    return bool(weights.amin() < 0 < weights.amax()) and bool((weights != weights.round()).any())
