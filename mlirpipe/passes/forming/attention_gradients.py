"""Gives each gradient of attention its own copy of the scores, so that none is ever stored.

That takes eight products, where stored scores take five. But each kernel is then a sum over the
queries or the keys alone, whose rows threads can share with no atomics, and which skips what a
mask hides.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attention_gradient import AttentionGradient, attention_gradient_of
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.expr import Apply, Expr, Load, find, outer_nodes, outer_reductions
from mlirpipe.index_ir.index import extent
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor, storage_of
from mlirpipe.passes.forming.skipping import ATTENTION, Skips
from mlirpipe.sizes import is_static

Stages = list[Computed]
"""The tensors with an element for each query and key, operands first, and then their reader."""

_MOST_STAGES = 4
"""How far the scores may be from a sum. It keeps the search from following a residual stream."""


def weighted_sums(graph: Graph) -> list[Stages]:
    """Each contraction whose weights are exponentials of a product, forward or backward."""
    found = []
    for tensor in graph.computed():
        if tensor.is_constant or not (product := contraction_of(tensor)):
            continue
        for side in (product.lhs, product.rhs):
            stages = list(dict.fromkeys(_back_to_products(side.tensor)))
            if any(map(_has_exponential, stages)):
                found.append([*stages, tensor])
    return found


def separate_gradients(
    graph: Graph, sums: list[Stages], skips: Skips, most_stored: int
) -> list[Stages]:
    """Of `sums`, the gradients of attention, each now with tensors that nothing else reads."""
    readers: dict[Tensor, set[Computed]] = defaultdict(set)
    for tensor in graph.computed():
        for operand in tensor.operands:
            readers[operand].add(tensor)
    pinned = set(map(storage_of, graph.pinned()))

    def is_private(stages: Stages, inside: set[Computed]) -> bool:
        """Forward attention that is recomputed may share the scores, but not the weights."""
        weights = itertools.dropwhile(lambda each: not _has_exponential(each), stages[:-1])
        return all(each not in pinned and readers[each] <= inside for each in weights)

    def is_long_gradient(stages: Stages) -> bool:
        found = attention_gradient_of(stages)
        return bool(found and _is_long(found, most_stored) and skips.allows(ATTENTION, stages[0]))

    # Weights that anything else reads are stored anyway.
    inside = {tensor for stages in sums for tensor in stages}
    sums = [stages for stages in sums if is_private(stages, inside) and is_long_gradient(stages)]
    inside = {tensor for stages in sums for tensor in stages}
    return [_with_copies(stages) for stages in sums if is_private(stages, inside)]


def _has_exponential(tensor: Computed) -> bool:
    return any(op.name == "math.exp" for op in find(tensor.body, Apply))


def _back_to_products(tensor: Tensor, depth: int = 1) -> Iterator[Computed]:
    """`tensor` and the operands of its own size, operands first, as far as they hold products."""
    if not isinstance(tensor, Computed) or tensor.is_constant:
        return
    loads = (node for node in outer_nodes([tensor.body]) if isinstance(node, Load))
    earlier = [
        each
        for operand in dict.fromkeys(load.tensor for load in loads)
        if operand.size == tensor.size and depth < _MOST_STAGES
        for each in _back_to_products(operand, depth + 1)
    ]
    if earlier or (outer_reductions([tensor.body]) and contraction_of(tensor)):
        yield from (*earlier, tensor)


def _is_long(gradient: AttentionGradient, most_stored: int) -> bool:
    scores = gradient.rows[-1].extent * extent(gradient.total.over)
    return not is_static(scores) or scores > most_stored


def _with_copies(stages: Stages) -> Stages:
    copies: dict[Tensor, Computed] = {}

    def redirect(node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.tensor in copies:
            return copies[node.tensor].load(node.indices)
        return None

    *shared, reader = stages
    for tensor in shared:
        body = scalar.rewrite(tensor.body, {}, redirect)
        copies[tensor] = Computed.over(tensor.axes, body, tensor.origins)
    reader.body = scalar.rewrite(reader.body, {}, redirect)
    return [*copies.values(), reader]
