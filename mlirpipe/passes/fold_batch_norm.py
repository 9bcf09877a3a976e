"""Moves a constant scale behind a contraction into its weights."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Load, find, outer_nodes
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.quantized import widens
from mlirpipe.index_ir.tensor import Computed, Graph
from mlirpipe.mlir.locations import Origin
from mlirpipe.pipeline.graph_pass import GraphPass
from mlirpipe.pipeline.registry import register_pass

LARGEST_SCALE = 2.0**40
"""The largest scale to fold. Beyond it a scaled weight could overflow where the sum does not."""


@register_pass("mlirpipe-fold-batch-norm", anchor="builtin.module")
@dataclass(frozen=True)
class FoldBatchNorm(GraphPass):
    """Rewrite `(conv(x, w) + b) * scale + shift` as `conv(x, w * scale) + (b * scale + shift)`.

    It applies to any f32 or f64 contraction with constant weights and a constant scale for each
    output channel, unless the scale is marked `mlirpipe.exact`. It expects fused input, and leaves
    the products to `mlirpipe-fold-constants`.
    """

    def change(self, graph: Graph, function: ir.Operation) -> None:
        graph.rewrite_each(lambda tensor: _fold(tensor, graph))


def _fold(tensor: Computed, graph: Graph) -> None:
    contraction = contraction_of(tensor)
    if tensor.is_constant or not contraction or not contraction.rhs.is_constant:
        return
    reduction, weight = contraction.reduction, contraction.rhs.narrow
    if weight.dtype not in ("f32", "f64") or reduction.inits[0] is not scalar.zero(weight.dtype):
        return
    if widens(weight):
        return
    channels = [axis for axis in tensor.axes if axis in weight.axes]
    chain = _affine_chain(tensor.body, reduction, frozenset(channels))
    if not any(op.name == "arith.mulf" and isinstance(k, Load) for op, k in chain):
        return
    if not all(_is_safe(k, graph) for op, k in chain if op.name == "arith.mulf"):
        return
    scaled: Expr = weight
    shift: Expr | None = None
    for op, constant in chain:
        if op.name == "arith.mulf":
            scaled = scalar.binary(op.name, scaled, constant, op.origin)
            shift = shift and scalar.binary(op.name, shift, constant, op.origin)
        else:
            shift = scalar.binary(op.name, shift, constant, op.origin) if shift else constant
    last = chain[-1][0]
    weights = _stored(scaled, [*channels, *reduction.over], reduction.origin)
    folded = scalar.replace(reduction, {weight: weights})
    if shift:
        folded = scalar.binary(
            "arith.addf", folded, _stored(shift, channels, last.origin), last.origin
        )
    tensor.body = scalar.replace(tensor.body, {last: folded})


def _is_safe(scale: Expr, graph: Graph) -> bool:
    """Whether `scale` may be folded: an infinite one would turn an infinite sum into NaN."""
    if isinstance(scale, Load):
        return not graph.must_be_exact(scale.tensor)
    return isinstance(scale, Constant) and abs(scale.value) <= LARGEST_SCALE


def _affine_chain(body: Expr, start: Expr, channels: frozenset[Axis]) -> list[tuple[Apply, Expr]]:
    """The sums and products with a constant that follow `start`, each with its constant."""
    chain: list[tuple[Apply, Expr]] = []
    everything = outer_nodes([body])
    while True:
        users = [node for node in everything if start in node.children]
        user = users[0] if len(users) == 1 else None
        if not isinstance(user, Apply) or user.name not in ("arith.addf", "arith.mulf"):
            return chain
        other = user.operands[1] if user.operands[0] is start else user.operands[0]
        is_constant = all(load.tensor.is_constant for load in find(other, Load))
        if not isinstance(other, Load | Constant) or not is_constant or other.axes - channels:
            return chain
        chain.append((user, other))
        start = user


def _stored(element: Expr, axes: list[Axis], origin: Origin) -> Load:
    used = [axis for axis in axes if axis in element.axes]
    tensor = Computed.over(used, element, [origin])
    return tensor.load(axis.index for axis in used)
