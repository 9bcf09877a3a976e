"""Makes maxima and minima cheap: ReLU and other clamps to a constant take one instruction."""

import math

from torch_mlir import ir

from mlirpipe.mlir import builder
from mlirpipe.mlir.context import walk

_IS_BEYOND = {"arith.maximumf": 4, "arith.minimumf": 2}  # `olt` and `ogt` of arith.cmpf.


def compare_with_limits(module: ir.OpView) -> None:
    """`x < limit ? limit : x` keeps a NaN in x, and is what x86's `max` does.

    LLVM needs three instructions, because it also orders the two zeros, which eager does not.
    """
    for op in walk(module, *_IS_BEYOND):
        value, limit = op.operands
        if _is_a_number(limit):
            with ir.InsertionPoint(op), op.location:
                is_beyond = builder.compare("arith.cmpf", _IS_BEYOND[op.name], value, limit)
                op.result.replace_all_uses_with(builder.select(is_beyond, limit, value))
            op.erase()
        else:
            op.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<nsz>")


def _is_a_number(value: ir.Value) -> bool:
    if getattr(value.owner, "name", "") != "arith.constant":
        return False
    number = value.owner.attributes["value"]
    if isinstance(number, ir.DenseElementsAttr):
        return number.is_splat and not math.isnan(number.get_splat_value().value)
    return not math.isnan(number.value)
