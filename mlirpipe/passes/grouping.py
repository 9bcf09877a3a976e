"""Decides which tensors are computed in one kernel."""

from collections import defaultdict

from mlirpipe.index_ir import structure
from mlirpipe.index_ir.attention import attention_of
from mlirpipe.index_ir.expr import outer_reductions
from mlirpipe.index_ir.index import extent
from mlirpipe.index_ir.rows import shared_rows
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor, storage_of
from mlirpipe.passes.skipping import ATTENTION, Skips
from mlirpipe.runtime.sizes import typical

Group = list[Computed]
"""Operands first. Only the last is read from outside."""

_MOST_STAGES = 12
_LONGEST_ROW = 1 << 16
"""Elements of one tensor that a thread may keep for one row."""
_FEWEST_ROWS = 8
_SMALL_TENSOR = 1 << 14
"""Up to this size, sharing work among threads gains less than a kernel boundary costs."""
_MOST_SERIAL_TERMS = 1 << 17
_WIDEST_HEAD = 256


def group_tensors(graph: Graph, skips: Skips) -> list[Group]:
    """The kernels of `graph`, in an order that they can run in."""
    tensors = [tensor for tensor in graph.computed() if not tensor.reshaped_from]
    pinned = set(map(storage_of, graph.pinned()))
    readers: dict[Tensor, list[Computed]] = defaultdict(list)
    for tensor in tensors:
        for operand in tensor.operands:
            readers[operand].append(tensor)
    groups = {tensor: [tensor] for tensor in tensors}

    def only_reader(tensor: Tensor) -> Group | None:
        found = [groups[reader] for reader in readers[tensor]]
        is_private = tensor not in pinned and found and all(g is found[0] for g in found)
        return found[0] if is_private else None

    def join(members: Group, group: Group) -> None:
        group[:0] = members
        groups.update(dict.fromkeys(members, group))

    for tensor in reversed(tensors):
        group = only_reader(tensor)
        if group and (_joins_by_row(tensor, group) or _is_padding_for(tensor, group)):
            join([tensor], group)
    for scores in tensors:
        softmax = only_reader(scores) if len(groups[scores]) == 1 else None
        product = softmax and only_reader(softmax[-1])
        if softmax and product and len(product) == 1:
            members = [scores, *softmax]
            if _is_fusible_attention([*members, *product]) and skips.allows(ATTENTION, scores):
                join(members, product)
    return [groups[tensor] for tensor in tensors if groups[tensor][-1] is tensor]


def _joins_by_row(tensor: Computed, group: Group) -> bool:
    """Whether it is part of a softmax, a norm or the like, which can be done a row at a time."""
    members = [tensor, *group]
    if len(members) > _MOST_STAGES or any(map(_reuses_operands, members)):
        return False
    if typical(tensor.size) < typical(group[-1].size) and not outer_reductions([tensor.body]):
        return False
    return _has_rows(members) and not _would_lose_threads(tensor, members)


def _would_lose_threads(tensor: Computed, members: Group) -> bool:
    """Whether `tensor` is long sums that threads can share, and `members` have only one row."""
    sums = outer_reductions([tensor.body])
    terms = max((typical(extent(each.over)) for each in sums), default=1)
    size = typical(tensor.size)
    return size > 1 and size * terms > _MOST_SERIAL_TERMS and not shared_rows(members)


def _reuses_operands(tensor: Computed) -> bool:
    return structure.kind_of([tensor]) in ("matmul", "convolution", "pooling")


def _has_rows(members: Group) -> bool:
    if not structure.can_share_a_loop(members):
        return False
    rows = typical(extent([row[members[-1]] for row in shared_rows(members)]))
    largest = max(typical(member.size) for member in members)
    return largest <= _SMALL_TENSOR or (rows >= _FEWEST_ROWS and largest <= rows * _LONGEST_ROW)


def _is_padding_for(tensor: Computed, group: Group) -> bool:
    """Whether a target may as well do its copying as part of the reader's loads."""
    if len(group) > 1 or structure.kind_of(group) not in ("convolution", "pooling"):
        return False
    return structure.only_moves_data(tensor) and not any(load.children for load in tensor.loads)


def _is_fusible_attention(members: Group) -> bool:
    """Whether `members` are attention with short heads, which can be done a few rows at a time."""
    attention = attention_of(members)
    if attention is None or attention.tensors != members:
        return False
    scoring, weighting, output = attention.scoring, attention.weighting, attention.output
    if weighting.lhs.tensor is not attention.softmax[-1]:
        return False
    if scoring.rhs.tensor.is_constant or weighting.rhs.tensor.is_constant:
        return False
    if max(typical(scoring.k), typical(extent(weighting.columns))) > _WIDEST_HEAD:
        return False
    has_rows = output.axes[:-1] == tuple(row[output] for row in attention.rows)
    return has_rows and _has_rows(members) and bool(attention.keys)
