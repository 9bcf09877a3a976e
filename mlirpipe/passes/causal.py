"""Spells out what a causal mask makes zero, so that a schedule can skip that work."""

import math
from collections.abc import Sequence

from mlirpipe.index_ir import scalar, structure
from mlirpipe.index_ir.expr import CASTS, Apply, Constant, Expr, Guard, Load, Reduce, reduce
from mlirpipe.index_ir.tensor import Computed

Masked = tuple[Guard, float]
"""Where the guard is false, the value is this: minus infinity or zero."""


def propagate_mask(attention: Sequence[Computed]) -> None:
    """Put the scores' guard around the exponentials and around the terms of the last product.

    A row whose maximum or sum is not finite would be NaN at its masked places. It is NaN at its
    visible places too, so the result is the same.
    """
    *inner, output = attention
    contraction = structure.contraction_of(output)
    assert contraction and contraction.reduction.combining
    old, (combiner, term) = contraction.reduction, contraction.reduction.combining
    found = masked(term, attention)
    if not found or found[1] != 0 or not _shows_a_key_to_every_row(found[0], old):
        return
    term = scalar.select(found[0], term, scalar.zero(term.dtype))
    updates = reduce(combiner, old.over, term, old.origin).updates
    output.body = scalar.replace(
        output.body, {old: Reduce(old.over, old.inits, updates, old.origin)}
    )
    for stage in inner:
        found = masked(stage.body, attention)
        if found and found[1] == 0 and not structure.guarded(stage.body):
            stage.body = scalar.select(found[0], stage.body, scalar.zero(stage.dtype))


def _shows_a_key_to_every_row(guard: Guard, product: Reduce) -> bool:
    return scalar.rewrite(guard, {key: key.index * 0 for key in product.over}) is scalar.TRUE


def masked(expr: Expr, stages: Sequence[Computed]) -> Masked | None:
    """What a mask makes of `expr`, looking through the loads of `stages`."""
    if parts := structure.guarded(expr):
        return (parts[0], parts[2].value) if parts[2].value in (0, -math.inf) else None
    if isinstance(expr, Load) and isinstance(expr.tensor, Computed) and expr.tensor in stages:
        return masked(expr.tensor.at(expr.indices), stages)
    if not isinstance(expr, Apply):
        return None
    operands = expr.operands
    if expr.name == "arith.mulf" and not masked(operands[0], stages):
        operands = operands[::-1]
    found = masked(operands[0], stages)
    if found is None or expr.name in CASTS:
        return found
    guard, value = found
    if value == 0:
        return found if expr.name in ("arith.mulf", "arith.divf") else None
    if expr.name == "math.exp":
        return guard, 0.0
    is_scaled = isinstance(operands[-1], Constant) and 0 < operands[-1].value < math.inf
    keeps = expr.name == "arith.subf" or (expr.name in ("arith.mulf", "arith.divf") and is_scaled)
    return found if keeps else None
