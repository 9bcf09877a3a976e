"""Leaves out roundings to bf16 that cannot change the result."""

import numpy as np

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Apply, Constant, Expr

_CLAMPS = ("arith.maximumf", "arith.minimumf")


def rounded_once(element: Expr) -> Expr:
    """Rounding keeps order, so after a clamp such as ReLU it need not be done before it too."""

    def change(node: Expr) -> Expr | None:
        match node:
            case Apply("arith.truncf", (Apply(name, (before, Constant() as limit)),), "bf16"):
                if name in _CLAMPS and _is_a_bf16(limit) and (value := _unrounded(before)):
                    clamped = scalar.binary(name, value, limit, node.origin)
                    return scalar.apply("arith.truncf", (clamped,), "bf16", origin=node.origin)
        return None

    return scalar.rewrite(element, {}, change)


def _unrounded(value: Expr) -> Expr | None:
    match value:
        case Apply("arith.extf", (Apply("arith.truncf", (source,), "bf16"),), "f32"):
            return source if source.dtype == "f32" else None
    return None


def _is_a_bf16(number: Constant) -> bool:
    return number.dtype == "f32" and int(np.float32(number.value).view(np.uint32)) % (1 << 16) == 0
