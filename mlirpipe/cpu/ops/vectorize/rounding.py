"""Leaves out roundings to bf16 that cannot change the result."""

import numpy as np

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Apply, Constant, Expr
from mlirpipe.index_ir.quantized import before_rounding

_CLAMPS = ("arith.maximumf", "arith.minimumf")


def rounded_once(element: Expr) -> Expr:
    """Rounding keeps order, so after a clamp such as ReLU it need not be done before it too."""

    def change(node: Expr) -> Expr | None:
        match node:
            case Apply("arith.truncf", (Apply(name, (before, Constant() as limit)),), "bf16"):
                value = before_rounding(before)
                is_twice = value and before.children[0].dtype == "bf16"
                if value and is_twice and name in _CLAMPS and _is_a_bf16(limit):
                    clamped = scalar.binary(name, value, limit, node.origin)
                    return scalar.apply("arith.truncf", (clamped,), "bf16", origin=node.origin)
        return None

    return scalar.rewrite(element, {}, change)


def _is_a_bf16(number: Constant) -> bool:
    return number.dtype == "f32" and int(np.float32(number.value).view(np.uint32)) % (1 << 16) == 0
