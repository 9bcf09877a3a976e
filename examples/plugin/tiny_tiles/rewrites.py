from torch_mlir.dialects import arith

import mlirpipe
from mlirpipe.passes.patterns import pattern
from mlirpipe.passes.scopes import is_in


@mlirpipe.register_pass
@pattern("arith.mulf")
def add_to_double(op, scopes: tuple[str, ...] = ()):
    """Turn x * 2 into x + x, in these scopes or in all."""
    factor = op.rhs.owner
    is_two = isinstance(factor, arith.ConstantOp) and getattr(factor.value, "value", None) == 2
    return arith.addf(op.lhs, op.lhs) if is_two and is_in(op, *scopes) else None
