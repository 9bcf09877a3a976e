"""Rounds the operands of layers to the precisions that the user has asked for."""

from dataclasses import dataclass, field
from typing import Literal

from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, repeats, scalar
from mlirpipe.index_ir.contraction import Contraction
from mlirpipe.index_ir.expr import Expr, Load, Reduce
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.selection import scopes_in
from mlirpipe.index_ir.tensor import CallResult, Computed, Graph
from mlirpipe.mlir import builder
from mlirpipe.mlir.locations import Origin
from mlirpipe.passes.forming.stacks import read_stacks_in_place
from mlirpipe.passes.fuse import Fuse
from mlirpipe.passes.quantizing import layers
from mlirpipe.passes.quantizing.rounding import Rounder, as_f32, padded_to_blocks
from mlirpipe.pipeline.graph_pass import GraphPass
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.precisions import BF16, BLOCK, INT4, INT8, INT8_CHANNELS, KINDS, Kind, Precisions

Products = Literal["bytes", "bytes-and-bf16", "tensor-cores"]
"""What a target multiplies faster than f32."""
USUAL: Products = "bytes-and-bf16"


@register_pass("mlirpipe-quantize", anchor="builtin.module")
@dataclass(frozen=True)
class Quantize(GraphPass):
    """Round the operands of matmuls, convolutions, attention and embeddings, scope by scope.

    It follows the module's `mlirpipe.quantize`, which `quantize=` sets, and then `kinds`. With
    neither it does nothing. Sums stay in f32, and weights are rounded by constant tensors.
    """

    kinds: tuple[str, ...] = field(
        default=(),
        metadata={"help": "each is KIND or PATTERN=KIND; the last that matches wins"},
    )
    products: Products = field(
        default=USUAL, metadata={"help": "what the target multiplies faster than f32"}
    )

    def precisions(self, module: ir.OpView | ir.Operation) -> Precisions:
        return precisions_of(module) + Precisions.parse(self.kinds)

    def is_idle(self, module: ir.OpView) -> bool:
        return not self.kinds and not self.precisions(module)

    def prepare(self, module: ir.OpView) -> None:
        if self.kinds:
            Precisions.parse(self.kinds).check(scopes_in(module))
        Fuse().prepare(module)

    def change(self, graph: Graph, function: ir.Operation) -> None:
        precisions, rounder = self.precisions(function.parent), Rounder()
        kernels = set(map(builder.name_of, functions.kernels(function.parent)))

        def holds_layers(result: CallResult) -> bool:
            return result.call.callee not in kernels

        is_outer, select = attrs.REPEATED not in function.attributes, precisions.kind_of
        kind_of = select if is_outer else repeats.split_by_scope(function, select)
        read_stacks_in_place(graph)
        delicate = layers.delicate(graph, holds_layers if is_outer else None)
        for tensor in graph.computed():
            layer, row = layers.layer_of(tensor), layers.table_of(tensor)
            if not (origin := layer.reduction.origin if layer else row and _origin_of(tensor)):
                continue
            kind, rounder.origin = KINDS[kind_of(origin.scope)], origin
            if kind == KINDS[INT4] and tensor in delicate:
                kind = KINDS[INT8_CHANNELS]
            if layer and kind.weights:
                self._round_layer(tensor, layer, kind, rounder)
            elif row and kind.weights:
                tensor.body = scalar.replace(tensor.body, {row: _rounded_row(row, kind, rounder)})

    def _round_layer(self, tensor: Computed, layer: Contraction, kind: Kind, r: Rounder) -> None:
        channel = layers.channel_of(layer) if kind.weights != BF16 else None
        if channel:
            new = self._in_integers(layer, channel, kind, r)
        elif kind.inputs == BF16 or (kind.inputs and self.products != "bytes"):
            new = self._in_bf16(layer, r)
        else:
            return
        tensor.body = scalar.replace(tensor.body, {layer.reduction: new})

    def _in_bf16(self, layer: Contraction, rounder: Rounder) -> Expr:
        sides = [layer.lhs, layer.rhs]
        if not layer.rhs.can_be_packed_once and not layers.gains_from_bf16(layer):
            return layer.reduction
        if self.products != "tensor-cores":  # The CPU's attention rounds probabilities itself.
            sides = [side for side in sides if not layers.is_probability(side)]
        elif layer.lhs.dtype == layer.rhs.dtype == "f16":
            return layer.reduction
        return scalar.replace(layer.reduction, {s.element: rounder.bf16(s.load) for s in sides})

    def _in_integers(self, layer: Contraction, channel: Axis, kind: Kind, rounder: Rounder) -> Expr:
        # Tensor cores cannot scale a block inside their sum, so they multiply 16-bit floats.
        in_halves = self.products == "tensor-cores" and kind.inputs == INT8
        by_block, count = kind.inputs == INT8 and not in_halves, int(channel.extent)
        bits, has_blocks = _form_of_weights(kind, by_block or count % BLOCK == 0)
        longer = Axis(padded_to_blocks(count)) if by_block else channel

        def rounded(is_weight: bool, bits: int, has_blocks: bool) -> Expr:
            operand, at = layers.operand_of(layer, layer.rhs if is_weight else layer.lhs, channel)
            whole = rounder.integers(operand, bits, has_blocks, int(longer.extent))
            return whole.load([*at, longer.index])

        weights, inputs = rounded(True, bits, has_blocks), layer.lhs.element
        half = layer.lhs.dtype
        if kind.inputs and not in_halves:
            inputs, half = rounded(False, 8, by_block), "f32"
        elif in_halves and half == "f32":
            inputs, half = rounder.bf16(layer.lhs.load), "bf16"
        if self.products == "tensor-cores" and has_blocks and half != "f32":
            weights = as_f32(scalar.apply("arith.truncf", (weights,), half))
        changes = {layer.lhs.element: inputs, layer.rhs.element: weights}
        over = tuple(longer if axis is channel else axis for axis in layer.reduction.over)
        updates = tuple(scalar.replace(update, changes) for update in layer.reduction.updates)
        return Reduce(over, layer.reduction.inits, updates, layer.reduction.origin)


def _form_of_weights(kind: Kind, are_blocks_whole: bool) -> tuple[int, bool]:
    """Their bits, and whether each block has a scale. Without that, four bits are too few."""
    has_blocks = are_blocks_whole and kind.weights != INT8_CHANNELS
    return 4 if has_blocks and kind.weights == INT4 else 8, has_blocks


def _origin_of(tensor: Computed) -> Origin:
    return next(iter(tensor.origins), Origin())


def _rounded_row(load: Load, kind: Kind, rounder: Rounder) -> Expr:
    if kind.weights == BF16:
        value = rounder.bf16(load) if load.dtype == "f32" else as_f32(load)
    else:
        channels = int(load.tensor.shape[1])
        bits, has_blocks = _form_of_weights(kind, channels % BLOCK == 0)
        rows = layers.rows_of(load.tensor)
        value = rounder.integers(rows, bits, has_blocks, channels).load(load.indices)
    return value if load.dtype == "f32" else scalar.apply("arith.truncf", (value,), load.dtype)


def precisions_of(module: ir.OpView | ir.Operation) -> Precisions:
    """What the module's `mlirpipe.quantize` says."""
    rules = module.attributes.get(attrs.QUANTIZE)
    if rules is None:
        return Precisions()
    if not isinstance(rules, ir.ArrayAttr) or not all(isinstance(r, ir.StringAttr) for r in rules):
        raise CompileError(f"{attrs.QUANTIZE} must be an array of strings, not {rules}")
    return Precisions.parse(rule.value for rule in rules)


def set_precisions(module: ir.Module, precisions: Precisions) -> None:
    """Add to the module's `mlirpipe.quantize`."""
    if whole := precisions_of(module.operation) + precisions:
        with module.context:
            rules = ir.ArrayAttr.get([*map(ir.StringAttr.get, whole.spell())])
        module.operation.attributes[attrs.QUANTIZE] = rules
