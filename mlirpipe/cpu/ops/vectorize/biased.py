"""Starts a short sum of bytes at the bits of a float, so that it needs no conversion.

The sum is then a load and a subtraction away from a float. Zeroing and converting it would take
three slots of the pipes that multiply. The result is the same, bit for bit.
"""

from mlirpipe.cpu.ops.vectorize.dot_steps import HIGH_NIBBLES, products_in
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Reduce
from mlirpipe.index_ir.index import extent

LOADED = "mlirpipe.loaded_constant"
"""`Apply(LOADED, (constant,))` is an f32 or its bits, from memory, so that it holds no register."""
_BIAS = 1.5 * 2**23
"""Floats within 2^22 of this one are whole numbers, so adding to their bits adds to their value."""
_MOST_DOTS = 32
"""Each adds less than 2^17, so the sum of this many stays within that range."""


def with_biased_sums(element: Expr) -> Expr:
    return scalar.rewrite(element, {}, _biased)


def _biased(node: Expr) -> Expr | None:
    match node:
        case Apply("arith.sitofp", (Apply("arith.shrsi", (Reduce() as sums, Constant(4))),), "f32"):
            bias = _BIAS / 16
        case Apply("arith.sitofp", (Reduce() as sums,), "f32"):
            bias = _BIAS
        case _:
            return None
    products, origin = products_in(sums.updates[0]), sums.origin
    if (
        sums.inits[0] is not scalar.zero("i32")
        or not 0 < len(products) * extent(sums.over) <= _MOST_DOTS
    ):
        return None
    # Only where each weight is 16 times a nibble does the shift lose nothing.
    masks = {weights.children[-1:] for _, weights in products}
    if bias != _BIAS and masks != {(Constant(HIGH_NIBBLES, "i32"),)}:
        return None
    number = (Constant(bias, "f32"),)
    start, excess = (Apply(LOADED, number, dtype, None, origin) for dtype in ("i32", "f32"))
    total = scalar.apply(
        "arith.bitcast", (Reduce(sums.over, (start,), sums.updates, origin),), "f32"
    )
    return scalar.binary("arith.subf", total, excess, origin)
