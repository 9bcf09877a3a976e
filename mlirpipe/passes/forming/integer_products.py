"""Takes scales and zero points out of sums of products, which then multiply integers.

    sum((a - za) * sa * (w - zw) * sw) = sa * sw * (sum(a * w) - za * sum(w - zw) - zw * sum(a))

There `a` is an unsigned byte and `w` a signed one, as dot instructions take them. Scales that
vary along the sum stay inside it, and a schedule then adds up each block of products as integers.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlirpipe.index_ir import integers, scalar
from mlirpipe.index_ir.contraction import Contraction, for_every_choice
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Load, Reduce, find, guarded, reduce
from mlirpipe.index_ir.integers import as_i32, with_number
from mlirpipe.index_ir.quantized import (
    Quantized,
    as_f32,
    quantized,
    scaled_byte,
    unrounded,
    unsigned_byte,
)
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.mlir.locations import Origin

_LONGEST_SUM = 1 << 13
"""The most terms of a sum in i32. Each factor, a byte minus a zero point, is below 2^9 in size."""
_LONGEST_CENTRED_SUM = 1 << 15
"""The most terms where both factors are at most 255 in size."""


class IntegerProducts:
    """Rewrites the contractions of one graph, which share the tensors that it adds."""

    def __init__(self, expand: Callable[[Expr], Expr], is_exact: bool) -> None:
        """`expand` computes the dequantised tensors that an expression loads."""
        self._expand, self._is_exact = expand, is_exact
        self._flipped: dict[Tensor, Computed] = {}
        self._padded: dict[Tensor, Quantized | None] = {}

    def rewritten(self, contraction: Contraction, origins: list[Origin]) -> Expr | None:
        """The expression to replace the contraction's reduction, if its weights are quantised."""
        reduction = contraction.reduction
        is_bare = reduction.inits[0] is scalar.zero(reduction.dtype)
        is_masked = guarded((reduction.combining or ("", reduction))[1])
        if not is_bare or is_masked or (self._is_exact and reduction.dtype != "i32"):
            return None
        sides = [self._expand(side.element) for side in (contraction.lhs, contraction.rhs)]
        half = sides[0].children[0].dtype if all(map(_is_widened, sides)) else None
        if half:
            sides = list(map(unrounded, sides))
        signed, weights = map(quantized, sides)
        if weights is None:
            return None
        sums, weights = _Sums(contraction, origins), weights.centred()
        if signed and (total := sums.of_blocks(signed, weights)):
            return total
        inputs = self._inputs(sides[0], origins)
        if inputs and (total := sums.of_integers(inputs, weights)):
            return total
        is_weight = for_every_choice(weights.code) or all(
            type(x.tensor) is Tensor or x.tensor.is_constant for x in find(weights.code, Load)
        )
        if reduction.dtype != "f32" or not is_weight:
            return None
        return sums.scaled(sums.of_floats(contraction.lhs.element, weights, half), weights.scales)

    def _inputs(self, element: Expr, origins: list[Origin]) -> Quantized | None:
        """`element` as quantised activations whose code is an unsigned byte, if it can be so."""
        found = quantized(self._expand(element))
        if found is None:
            return self._through_padding(element) if isinstance(element, Load) else None
        match found.code:
            case Apply("arith.extsi", (Load(tensor, indices),)) if tensor.dtype == "i8":
                if tensor not in self._flipped:
                    self._flipped[tensor] = Computed.of(
                        tensor.shape, lambda at: with_number("xori", tensor.load(at), -128), origins
                    )
                return found.moved(as_i32(self._flipped[tensor].load(indices), False), 128)
        return found if unsigned_byte(found.code) else None

    def _through_padding(self, load: Load) -> Quantized | None:
        pad = load.tensor
        if not isinstance(pad, Computed):
            return None
        if pad not in self._padded:
            self._padded[pad] = self._padded_bytes(pad)
        if (found := self._padded[pad]) is None:
            return None
        at = functools.partial(
            scalar.rewrite, values=dict(zip(pad.axes, load.indices, strict=True))
        )
        return Quantized(
            at(found.code), found.zero and at(found.zero), tuple(map(at, found.scales))
        )

    def _padded_bytes(self, pad: Computed) -> Quantized | None:
        """Rewrite padding dequantised values with 0 as padding their bytes with the zero point."""
        match pad.body:
            case Apply("arith.select", (inside, Load() as source, Constant(0))):
                found = None if find(inside, Load) else self._inputs(source, pad.origins)
            case _:
                return None
        if found is None:
            return None
        zero, byte = found.zero or Constant(0, "i32"), unsigned_byte(found.code)
        if zero.dtype != "i32" or not integers.lies_within(integers.bounds(zero), (0, 255)):
            return None
        filler = scalar.apply("arith.trunci", (zero,), "i8")
        if isinstance(zero, Constant):
            filler = Constant((zero.value + 128) % 256 - 128, "i8")
        assert byte is not None
        padded = Computed.over(pad.axes, scalar.select(inside, byte, filler), pad.origins)
        return replace(found, code=as_i32(padded.load(pad.indices), is_signed=False))


class _Sums:
    """Builds sums over the axes of one contraction."""

    def __init__(self, contraction: Contraction, origins: list[Origin]) -> None:
        self._contraction, self._origins = contraction, origins
        self._over, self._origin = contraction.reduction.over, contraction.reduction.origin

    def of_blocks(self, inputs: Quantized, weights: Quantized) -> Expr | None:
        """For signed activations with a scale for each block: one sum of floats."""
        inside = [scale for scale in inputs.scales if self._varies(scale)]
        if not inside or inputs.zero or weights.zero or self._contraction.reduction.dtype != "f32":
            return None
        element = self._op("mul", as_f32(inputs.code), self._product(inside))
        if not scaled_byte(element):
            return None
        return self.scaled(self.of_floats(element, weights), (*inputs.scales, *weights.scales))

    def of_integers(self, inputs: Quantized, weights: Quantized) -> Expr | None:
        if self._varies(inputs.zero, weights.zero, *inputs.scales):
            return None
        is_grouped = self._varies(*weights.scales)
        total = (self._in_groups if is_grouped else self._whole)(inputs, weights)
        if total is None or self._contraction.reduction.dtype == "i32":
            return total if total and total.dtype == "i32" else None
        return self.scaled(as_f32(total), (*inputs.scales, *weights.scales))

    def _whole(self, inputs: Quantized, weights: Quantized) -> Expr | None:
        is_centred = _is_centred(inputs.zero, (0, 255)) and _is_centred(weights.zero, (-128, 127))
        longest = _LONGEST_CENTRED_SUM if is_centred else _LONGEST_SUM
        if self._contraction.reduction.dtype != "i32" and not self._contraction.k <= longest:
            return None
        total: Expr = self._sum(self._op("mul", inputs.code, weights.code))
        if weights.zero:
            row_sums = self._stored_sum(inputs.code)
            total = self._op("sub", total, self._op("mul", weights.zero, row_sums))
        if inputs.zero:
            column_sums = self._stored_sum(self._difference(weights))
            total = self._op("sub", total, self._op("mul", inputs.zero, column_sums))
        return total

    def _in_groups(self, inputs: Quantized, weights: Quantized) -> Expr | None:
        """For weights scaled by groups: one sum of floats, which a schedule splits into groups."""
        if weights.zero:
            return None
        total: Expr = self.of_floats(as_f32(inputs.code), weights)
        if inputs.zero:
            column_sums = self._stored_sum(self._dequantized(weights))
            total = self._op("sub", total, self._op("mul", inputs.zero, column_sums))
        return total

    def of_floats(self, inputs: Expr, weights: Quantized, half: str | None = None) -> Reduce:
        """The sum in floats. It holds only the weights' scales that vary along K.

        Weights with such scales are rounded to `half`, the inputs' dtype, as tensor cores need.
        """
        weight = self._dequantized(weights)
        if half and self._varies(*weights.scales):
            weight = scalar.apply(
                "arith.extf", (scalar.apply("arith.truncf", (weight,), half),), "f32"
            )
        return self._sum(self._op("mul", inputs, weight))

    def scaled(self, total: Expr, scales: Sequence[Expr]) -> Expr:
        outside = [scale for scale in scales if not self._varies(scale)]
        return self._op("mul", total, self._product(outside)) if outside else total

    def _dequantized(self, weights: Quantized) -> Expr:
        inside = [scale for scale in weights.scales if self._varies(scale)]
        steps = as_f32(self._difference(weights))
        return self._op("mul", steps, self._product(inside)) if inside else steps

    def _difference(self, value: Quantized) -> Expr:
        return self._op("sub", value.code, value.zero) if value.zero else value.code

    def _product(self, factors: Sequence[Expr]) -> Expr:
        return functools.reduce(functools.partial(self._op, "mul"), factors)

    def _varies(self, *parts: Expr | None) -> bool:
        return any(part and not part.axes.isdisjoint(self._over) for part in parts)

    def _op(self, name: str, left: Expr, right: Expr) -> Expr:
        if left.dtype == right.dtype == "i32":
            return scalar.binary(f"arith.{name}i", left, right, self._origin)
        return scalar.binary(f"arith.{name}f", as_f32(left), as_f32(right), self._origin)

    def _sum(self, term: Expr) -> Reduce:
        combiner = "arith.addi" if term.dtype == "i32" else "arith.addf"
        return reduce(combiner, self._over, term, self._origin)

    def _stored_sum(self, term: Expr) -> Load:
        axes = [axis for axis in self._contraction.axes if axis in term.axes]
        return Computed.over(axes, self._sum(term), self._origins).load(a.index for a in axes)


def _is_widened(element: Expr) -> bool:
    return isinstance(element, Apply) and element.name == "arith.extf"


def _is_centred(zero: Expr | None, codes: integers.Bounds) -> bool:
    """Whether no code is over 255 from `zero`. An f32 zero point is taken off after the sum."""
    return not zero or zero.dtype == "f32" or integers.lies_within(integers.bounds(zero), codes)
