"""Spells out what a causal mask makes zero, so that a schedule can skip that work."""

from collections.abc import Sequence

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attention import attention_of, masked
from mlirpipe.index_ir.expr import Reduce, guarded, reduce
from mlirpipe.index_ir.tensor import Computed


def propagate_mask(tensors: Sequence[Computed]) -> None:
    """Put the scores' guard around the exponentials and around the terms of the last product.

    A row whose maximum or sum is not finite would be NaN at its masked places. It is NaN at its
    visible places too, so the result is the same.
    """
    attention = attention_of(tensors)
    if attention is None or attention.mask is None:
        return
    output, old = attention.output, attention.weighting.reduction
    assert old.combining is not None
    combiner, term = old.combining
    term = scalar.select(attention.mask, term, scalar.zero(term.dtype))
    updates = reduce(combiner, old.over, term, old.origin).updates
    output.body = scalar.replace(
        output.body, {old: Reduce(old.over, old.inits, updates, old.origin)}
    )
    for tensor in (attention.scores, *attention.softmax):
        found = masked(tensor.body, tensors)
        if found and found[1] == 0 and not guarded(tensor.body):
            tensor.body = scalar.select(found[0], tensor.body, scalar.zero(tensor.dtype))
