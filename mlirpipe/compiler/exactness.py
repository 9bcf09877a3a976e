"""Marks the weights that must not be rewritten inexactly, as `mlirpipe.exact`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch_mlir import ir

from mlirpipe.compiler.weight_marks import Values, WeightPass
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
from mlirpipe.index_ir.tensor import CallResult, Computed, Graph, Literal, Tensor, in_order
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.passes.fold_batch_norm import LARGEST_SCALE

_SAMPLE = 4096
"""Elements that are nearly always enough to tell learnt weights from masks and counts."""
_PART_ELEMENTS = 1 << 20
"""A larger weight is scanned in parts, so that its temporaries stay small."""


@dataclass(frozen=True, eq=False)
class MarkExactWeights(WeightPass):
    def change(self, graph: Graph, function: ir.Operation) -> None:
        if graph.is_exact or not (suspects := list(_suspects(graph))):
            return
        unsafe = self.verdict(graph, function, lambda values: _Judge(values).unsafe(suspects))
        for constant in unsafe:
            if graph.must_be_exact(constant):
                continue
            sources = in_order([constant])
            arguments = [tensor for tensor in sources if type(tensor) is Tensor]
            for argument in arguments:
                argument.is_exact = True
                position = graph.arguments.index(argument)
                signatures.mark_argument(function, position, {attrs.EXACT: ir.UnitAttr.get()})
            if not arguments or any(isinstance(tensor, Literal) for tensor in sources):
                graph.is_exact, function.attributes[attrs.EXACT] = True, ir.UnitAttr.get()


class _Scaling(NamedTuple):
    """Factors that `mlirpipe-fold-batch-norm` would multiply these weights by."""

    weights: list[Load]
    scales: list[Load | Constant]
    dtype: str


def _suspects(graph: Graph) -> Iterator[Tensor | _Scaling]:
    """The filters that Winograd might be used for, and the scales that might be folded."""
    for tensor in graph.computed():
        if tensor.is_constant or tensor.dtype not in ("f32", "f64"):
            continue
        contraction = contraction_of(tensor)
        if contraction and contraction.is_windowed and contraction.rhs.is_constant:
            yield from (load.tensor for load in find(contraction.rhs.element, Load))
        for node in outer_nodes([tensor.body]):
            if isinstance(node, Apply) and node.name == "arith.mulf":
                weights, scales = _weights_and_scales(node, tensor)
                if any(isinstance(scale, Load) for scale in scales):
                    yield _Scaling(weights, scales, node.dtype)


class _Judge:
    """Tells from the weights' values where a rewrite would change more than rounding."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._ranges: dict[Expr, tuple[float, float]] = {}

    def unsafe(self, suspects: Sequence[Tensor | _Scaling]) -> tuple[Tensor, ...]:
        """The filters and scales that are unsafe, of those whose weights are all known."""
        found: list[Tensor] = []
        for each in suspects:
            if isinstance(each, Tensor):
                found += [] if _suits_winograd(self._value(each)) else [each]
            elif not self._can_fold(each):
                found += [scale.tensor for scale in each.scales if isinstance(scale, Load)]
        return tuple(
            constant
            for constant in dict.fromkeys(found)
            if all(t in self._values for t in in_order([constant]) if type(t) is Tensor)
        )

    def _can_fold(self, scaling: _Scaling) -> bool:
        is_safe = all(self._range(scale)[1] <= LARGEST_SCALE for scale in scaling.scales)
        limits = torch.finfo(DTYPES[scaling.dtype])
        for weight in scaling.weights:
            least, most = self._range(weight)
            for low, high in map(self._range, scaling.scales):
                least, most = least * low, most * high
                is_safe = is_safe and limits.tiny <= least and most <= limits.max
        return is_safe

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
    least, most = sizes.aminmax()
    return least if least else sizes.masked_fill_(sizes == 0, math.inf).amin(), most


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
