"""The small steps that vector math is built from."""

from collections.abc import Sequence

from torch_mlir import ir

from mlirpipe.mlir.builder import compare, constant, create, like, select

OEQ, OGT, OLT, OLE, ULT, UGE = 1, 2, 4, 5, 11, 10  # Predicates of arith.cmpf.


def fma(left: ir.Value, right: ir.Value | float, addend: ir.Value | float) -> ir.Value:
    parts = [v if isinstance(v, ir.Value) else constant(left.type, v) for v in (right, addend)]
    return create("math.fma", left.type, [left, *parts])


def polynomial(x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    total = constant(x.type, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def where(x: ir.Value, predicate: int, limit: float, then: float, otherwise: ir.Value) -> ir.Value:
    return select(compare("arith.cmpf", predicate, x, limit), constant(x.type, then), otherwise)


def clamped(x: ir.Value, limit: float) -> ir.Value:
    """`x` within ±`limit`, or NaN. Two instructions, where `arith.maximumf` alone needs three."""
    x = where(x, OLT, -limit, -limit, x)
    return where(x, OGT, limit, limit, x)


def bitcast(x: ir.Value, dtype: str) -> ir.Value:
    return create("arith.bitcast", like(x.type, dtype), [x])
