"""Element types, spelled as MLIR spells them. Integers have no sign; their ops do."""

import numpy as np

BYTES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "f16": 2, "bf16": 2, "f32": 4, "f64": 8}
FLOATS = frozenset({"f16", "bf16", "f32", "f64"})


def bits(dtype: str) -> int:
    return 1 if dtype == "i1" else 8 * BYTES[dtype]


def signed_range(dtype: str) -> tuple[int, int]:
    return -(2 ** (bits(dtype) - 1)), 2 ** (bits(dtype) - 1) - 1


def round_float(value: float, dtype: str) -> float:
    """`value` as an f32 or f64 holds it."""
    with np.errstate(over="ignore"):
        return value if dtype == "f64" else float(np.float32(value))
