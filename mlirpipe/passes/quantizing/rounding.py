"""Tensors that hold an operand as it is after rounding, computed from the narrow numbers.

Each is f32, such as `code * scale`. Fusion moves that product into the sum that reads it, so only
the codes and the scales are ever stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.dtypes import round_float
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Load, find, is_constant, reduce
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.mlir.locations import Origin
from mlirpipe.precisions import BLOCK
from mlirpipe.rounding import even_piece, round_up
from mlirpipe.sizes import Size

_LARGEST_BYTE = 127
_NIBBLES = (-8, 7)
_STEPS_TO_EXTREME = (7.0, 7.5, 8.0, 8.5)
"""The scales that a block of int4 tries: its extreme weight is so many steps from zero."""
_SMALLEST_SCALE = 1e-30
"""What divides a block of zeros. Its reciprocal is still finite."""
_NIBBLES_IN_A_WORD = 8
_GREATER = 2
"""The predicate of `arith.cmpf` that is false for NaN."""


@dataclass(frozen=True)
class Operand:
    """A factor of a sum, as a function of `outer` and `channel`, along which blocks run."""

    outer: tuple[Axis, ...]
    channel: Axis
    element: Expr
    """An f32."""
    summed: frozenset[Axis] = frozenset()
    """Those of `outer` that one sum runs through, such as the taps of a filter."""


def block_of(channels: int) -> int:
    """How many of `channels` share a scale: as little padding as whole words of int4 allow."""
    return round_up(even_piece(channels, BLOCK), _NIBBLES_IN_A_WORD)


def padded_to_blocks(channels: int) -> int:
    return round_up(channels, block_of(channels))


def as_f32(value: Expr) -> Expr:
    return value if value.dtype == "f32" else scalar.apply("arith.extf", (value,), "f32")


def without_padding(tensor: Tensor) -> Load | None:
    """If `tensor` pads another with zeros, its load of that."""
    match tensor.body if isinstance(tensor, Computed) else None:
        case Apply("arith.select", (inside, Load() as source, Constant(0))):
            return None if find(inside, Load) or source.children else source
    return None


@dataclass
class Rounder:
    """Rounds the operands of one graph. Layers that read the same numbers share the result."""

    origin: Origin = field(default_factory=Origin)
    """The layer that new tensors count under."""
    _made: dict[object, Computed] = field(default_factory=dict)
    _axes: dict[tuple[int, Size], Axis] = field(default_factory=dict)

    def bf16(self, load: Load) -> Expr:
        """`load` from a copy of its tensor in bf16, as an f32."""
        return as_f32(self._in_bf16(load.tensor).load(load.indices))

    def _in_bf16(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == "bf16":
            return tensor

        def element(at: tuple[Index, ...]) -> Expr:
            # Rounding before padding lets the layer before store half as many bytes.
            if (source := without_padding(tensor)) and isinstance(tensor, Computed):
                narrow = self._in_bf16(source.tensor).load(source.indices)
                pad = scalar.select(tensor.body.children[0], narrow, scalar.zero("bf16"))
                return scalar.rewrite(pad, dict(zip(tensor.axes, at, strict=True)))
            return self._op("arith.truncf", as_f32(tensor.load(at)), dtype="bf16")

        if tensor not in self._made:
            self._made[tensor] = Computed.of(tensor.shape, element, [self.origin])
        return self._made[tensor]

    def integers(self, operand: Operand, bits: int, by_block: bool, length: int) -> Computed:
        """`operand` in integers, with zeros for the channels up to `length`.

        Unless it is `by_block`, all that one sum reads shares a scale.
        """
        axes = (*operand.outer, operand.channel)
        # Equal expressions are one object, so over the same axes they show what can be shared.
        usual = [self._axes.setdefault((n, a.extent), Axis(a.extent)) for n, a in enumerate(axes)]
        renamed = {old: new.index for old, new in zip(axes, usual, strict=True)}
        element = scalar.rewrite(operand.element, renamed)
        key = element, bits, by_block, length, tuple(a in operand.summed for a in operand.outer)
        if key not in self._made:
            self._made[key] = self._dequantized(operand, bits, by_block, length)
        return self._made[key]

    def _dequantized(self, operand: Operand, bits: int, by_block: bool, length: int) -> Computed:
        channels, channel = operand.channel.extent, Axis(length)

        def element(at: Index) -> Expr:
            inner = scalar.rewrite(operand.element, {operand.channel: at.clamp(0, channels - 1)})
            return scalar.select(scalar.inside(at, channels), inner, scalar.zero("f32"))

        if by_block:
            within = Axis(block_of(int(channels)))
            block = Axis(length // within.extent)
            kept, over = [*operand.outer, block], [within]
            value = element(block.index * within.extent + within.index)
            place = {block: channel.index // within.extent}
        else:
            kept = [axis for axis in operand.outer if axis not in operand.summed]
            over = [*(axis for axis in operand.outer if axis in operand.summed), operand.channel]
            value, place = operand.element, {}
        scale_of = self._scale_of_bytes if bits == 8 else self._scale_of_nibbles
        scale = scale_of(kept, over, value)
        if by_block and is_constant(value):
            # bf16 has the range of any weight. It errs by under 1/254, so no byte passes 127.
            scale = self._op("arith.truncf", scale, dtype="bf16")
        scale = as_f32(scalar.rewrite(self._stored(kept, scale), place))
        axes = [*operand.outer, channel]
        code = self._stored(axes, self._code(element(channel.index), scale, bits))
        steps = self._op("arith.sitofp", code, dtype="f32")
        return Computed.over(axes, self._op("arith.mulf", steps, scale), [self.origin])

    def _scale_of_bytes(self, _: Sequence[Axis], over: Sequence[Axis], value: Expr) -> Expr:
        largest = reduce("arith.maximumf", over, self._op("math.absf", value), self.origin)
        return self._poisoned(self._op("arith.mulf", largest, 1 / _LARGEST_BYTE))

    def _scale_of_nibbles(self, kept: Sequence[Axis], over: Sequence[Axis], value: Expr) -> Expr:
        """Of a few scales, each refitted by least squares, the one that leaves the least error.

        Its sign puts the block's extreme weight on the side of -8, where there is one more step.
        An error counts by its weight's square: in trained models, large weights meet large inputs.
        """
        op = self._op
        high, low = (reduce(f"arith.{n}imumf", over, value, self.origin) for n in ("max", "min"))
        is_high = self._exceeds(high, op("arith.negf", low))
        extreme = self._stored(kept, self._poisoned(scalar.select(is_high, high, low)))
        share = op("arith.mulf", value, self._reciprocal(extreme))
        weight = op("arith.mulf", share, share)
        fits = []
        for steps in _STEPS_TO_EXTREME:
            code = self._nearest(op("arith.mulf", share, -steps), _NIBBLES)
            weighted = op("arith.mulf", weight, code)
            cross, own = (
                reduce("arith.addf", over, op("arith.mulf", weighted, other), self.origin)
                for other in (share, code)
            )
            factor = op("arith.divf", cross, self._at_least_tiny(own))
            fits.append((factor, op("arith.mulf", factor, cross)))
        (best, most), *others = fits
        for factor, explained in others:
            best = scalar.select(self._exceeds(explained, most), factor, best)
            most = op("arith.maximumf", most, explained)
        return op("arith.mulf", extreme, best)

    def _code(self, value: Expr, scale: Expr, bits: int) -> Expr:
        op = self._op
        if bits == 8:
            exact = op("arith.mulf", value, op("arith.divf", 1.0, self._at_least_tiny(scale)))
            rounded = op("math.roundeven", exact)
        else:
            rounded = self._nearest(op("arith.mulf", value, self._reciprocal(scale)), _NIBBLES)
        # Converting NaN to an integer is undefined. The scale is NaN then, and carries it on.
        is_number = self._exceeds(op("math.absf", scale), scalar.zero("f32"))
        rounded = scalar.select(is_number, rounded, scalar.zero("f32"))
        code = op("arith.fptosi", rounded, dtype="i32")
        if bits == 4:  # Only ops on integers tell later passes that it fits four bits.
            for name, limit in zip(("arith.maxsi", "arith.minsi"), _NIBBLES, strict=True):
                code = op(name, code, Constant(limit, "i32"))
        byte = op("arith.trunci", code, dtype="i8")
        if bits == 8 and not is_constant(value):  # Tells the matmul that it can negate them.
            return op("arith.maxsi", byte, Constant(-_LARGEST_BYTE, "i8"))
        return byte

    def _nearest(self, exact: Expr, limits: tuple[int, int]) -> Expr:
        raised = self._op("arith.maximumf", self._op("math.roundeven", exact), float(limits[0]))
        return self._op("arith.minimumf", raised, float(limits[1]))

    def _reciprocal(self, scale: Expr) -> Expr:
        size = self._at_least_tiny(self._op("math.absf", scale))
        return self._op("arith.divf", 1.0, self._op("math.copysign", size, scale))

    def _at_least_tiny(self, scale: Expr) -> Expr:
        return self._op("arith.maximumf", scale, _SMALLEST_SCALE)

    def _poisoned(self, scale: Expr) -> Expr:
        """NaN in place of an infinity, which would otherwise reach results with any sign."""
        return self._op("arith.addf", scale, self._op("arith.subf", scale, scale))

    def _exceeds(self, left: Expr, right: Expr) -> Expr:
        return scalar.apply("arith.cmpf", (left, right), "i1", _GREATER, self.origin)

    def _stored(self, axes: Sequence[Axis], element: Expr) -> Load:
        return Computed.over(axes, element, [self.origin]).load(axis.index for axis in axes)

    def _op(self, name: str, *operands: Expr | float, dtype: str = "") -> Expr:
        parts = tuple(_number(x) if isinstance(x, float) else x for x in operands)
        return scalar.apply(name, parts, dtype or parts[0].dtype, origin=self.origin)


def _number(value: float) -> Constant:
    return Constant(round_float(value, "f32"), "f32")
