"""Recognises a dequantised integer, `(code - zero) * scale`, however its ops are arranged."""

from dataclasses import dataclass, replace

from mlirpipe.index_ir import integers, scalar
from mlirpipe.index_ir.dtypes import BYTES, FLOATS
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Load, find, nodes
from mlirpipe.index_ir.integers import as_i32, with_number
from mlirpipe.sizes import typical

TO_FLOAT = ("arith.sitofp", "arith.uitofp")
_ZERO_POINTS = (-128, 255)


@dataclass(frozen=True)
class Quantized:
    code: Expr
    """The stored integer, as an i32 whose value fits 8 bits."""
    zero: Expr | None = None
    """The zero point: an i32 if it is known to be an integer of 8 bits, and otherwise an f32."""
    scales: tuple[Expr, ...] = ()

    def moved(self, code: Expr, distance: int) -> "Quantized":
        """The same value from a `code` that is greater by `distance`: the zero point moves too."""
        zero = self.zero or Constant(0, "i32")
        if zero.dtype == "i32":
            zero = with_number("addi", zero, distance)
        elif distance:
            zero = scalar.apply("arith.addf", (zero, Constant(float(distance), "f32")), "f32")
        return replace(self, code=code, zero=None if zero is Constant(0, "i32") else zero)

    def centred(self) -> "Quantized":
        """The same value from a signed code, of 4 bits if that is enough."""
        _, offset = integers.field_for(integers.bounds(self.code)) or (0, 0)
        return self.moved(with_number("subi", self.code, offset), -offset)


def largest_load(expr: Expr) -> Load | None:
    return max(find(expr, Load), key=lambda load: typical(load.tensor.size), default=None)


def widens(expr: Expr) -> bool:
    """Whether it is computed from elements that are narrower than itself."""
    load = largest_load(expr)
    return load is not None and load.dtype != "i1" and BYTES[load.dtype] < BYTES[expr.dtype]


def unrounded(element: Expr) -> Expr:
    """`element` with its bytes dequantised in f32, where a 16-bit model rounds after each step."""

    def change(node: Expr) -> Expr | None:
        match node:
            case Apply("arith.extf", (Apply(name, (source,)),), "f32") if any(
                leaf.dtype == "i8" for leaf in nodes([source])
            ):
                if name in TO_FLOAT:
                    return scalar.apply(name, (source,), "f32", origin=node.origin)
                return source if name == "arith.truncf" and source.dtype == "f32" else None
        return None

    return scalar.rewrite(element, {}, change)


def quantized(element: Expr) -> Quantized | None:
    """The parts of an f32 or i32 that is computed from one tensor of bytes."""
    loads = [load for load in find(element, Load) if load.dtype == "i8"]
    main = max(loads, key=lambda load: (len(load.axes), typical(load.tensor.size)), default=None)
    return _parts(element, main) if main and element.dtype in ("f32", "i32") else None


def _parts(element: Expr, main: Load) -> Quantized | None:
    if element.dtype not in FLOATS and integers.field_for(integers.bounds(element)):
        return Quantized(as_i32(element))
    if not isinstance(element, Apply):
        return None
    first, *others = element.operands
    if element.name == "arith.uitofp":
        return Quantized(as_i32(first, is_signed=False)) if first.dtype == "i8" else None
    if element.name in ("arith.sitofp", "arith.extsi"):
        return _parts(first, main)
    if element.name == "arith.mulf" and main not in nodes([first]):
        first, others = others[0], [first]
    inner = _parts(first, main) if len(others) == 1 and main not in nodes(others) else None
    if inner and element.name == "arith.mulf":
        return replace(inner, scales=(*inner.scales, others[0]))
    if inner and element.name in ("arith.subf", "arith.subi") and inner == Quantized(inner.code):
        # A difference of bytes may have wrapped around.
        return None if element.dtype == "i8" else _minus(inner.code, others[0])
    return None


def _minus(code: Expr, zero: Expr) -> Quantized:
    if isinstance(zero, Apply) and zero.name in TO_FLOAT:
        if zero.name == "arith.sitofp":
            zero = zero.operands[0]
        elif zero.operands[0].dtype == "i8":
            zero = as_i32(zero.operands[0], is_signed=False)
    if isinstance(zero, Constant) and zero.value in range(_ZERO_POINTS[0], _ZERO_POINTS[1] + 1):
        return Quantized(code, Constant(int(zero.value), "i32") if zero.value else None)
    if zero.dtype in FLOATS:
        return Quantized(code, zero)
    is_small = integers.lies_within(integers.bounds(zero), _ZERO_POINTS)
    return Quantized(code, as_i32(zero) if is_small else as_f32(zero))


def as_f32(value: Expr) -> Expr:
    return value if value.dtype == "f32" else scalar.apply("arith.sitofp", (value,), "f32")


def is_widened_bf16(element: Expr) -> bool:
    match element:
        case Apply("arith.extf", (Load() as load,)):
            return load.dtype == "bf16"
    return False


def before_rounding(value: Expr) -> Expr | None:
    """The f32 of which `value` is the rounding to 16 bits, widened again."""
    match value:
        case Apply("arith.extf", (Apply("arith.truncf", (source,)),), "f32"):
            return source if source.dtype == "f32" else None
    return None


def scaled_byte(element: Expr) -> tuple[Load, Expr] | None:
    """The load and the scale, if `element` is a signed byte times a scale."""
    match element:
        case Apply("arith.mulf", (Apply("arith.sitofp", (Apply("arith.extsi", (code,)),)), scale)):
            return (code, scale) if isinstance(code, Load) and code.dtype == "i8" else None
    return None


def unsigned_byte(element: Expr) -> Load | None:
    """The load of which `element` is the value as an unsigned byte."""
    match element:
        case Apply("arith.sitofp", (inner,)) if inner.dtype != "i8":
            return unsigned_byte(inner)
        case Apply("arith.extui" | "arith.uitofp", (Load() as load,)) if load.dtype == "i8":
            return load
    return None
