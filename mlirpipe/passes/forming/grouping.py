"""Decides which tensors are computed in one kernel."""

from collections import defaultdict
from collections.abc import Callable

from mlirpipe.index_ir import structure
from mlirpipe.index_ir.attention import attention_of
from mlirpipe.index_ir.attention_gradient import WIDEST_HEAD
from mlirpipe.index_ir.expr import outer_reductions
from mlirpipe.index_ir.index import extent
from mlirpipe.index_ir.rows import shared_rows
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor, in_order, storage_of
from mlirpipe.passes.forming.attention_gradients import separate_gradients, weighted_sums
from mlirpipe.passes.forming.row_results import store_row_results
from mlirpipe.passes.forming.skipping import ATTENTION, Skips
from mlirpipe.sizes import typical

Group = list[Computed]
"""A kernel's tensors, operands first. Its last tensor comes before any outside reader of one."""

_MOST_STAGES = 12
_LONGEST_ROW = 1 << 16
"""Elements of one tensor that a thread may keep for one row."""
_FEWEST_ROWS, _MANY_ROWS = 8, 64
_SMALL_TENSOR = 1 << 14
"""Up to this size, sharing work among threads gains less than a kernel boundary costs."""
_MOST_SERIAL_TERMS = 1 << 17


def group_tensors(
    graph: Graph,
    skips: Skips,
    several_results: bool,
    attention_gradients: bool,
    stored_scores: int,
    long_rows: bool,
) -> list[Group]:
    """The kernels of `graph`, in an order that they can run in."""
    row_results = [] if several_results else store_row_results(graph)
    sums = weighted_sums(graph) if attention_gradients else []
    gradients = separate_gradients(graph, sums, skips, stored_scores)
    # Attention that is recomputed must come before its gradients, which read its rows' sums.
    grouping = _Grouping(graph, _forward_first(sums, gradients), long_rows)
    grouping.pinned.update(row_results)
    grouping.softmax_weights = {stages[-2] for stages in sums}
    for *members, last in gradients:
        grouping.close(members, last)
    finders = [grouping.only_reader]
    if several_results or sums:
        finders.append(grouping.first_reader if several_results else grouping.softmax_reader)
    for reader_of in finders:
        grouping.join_rows(reader_of)
        grouping.join_attention(skips)
    return [grouping.groups[tensor] for tensor in grouping.last_tensors()]


def _forward_first(sums: list[Group], gradients: list[Group]) -> list[Computed]:
    """The results of the forward attention whose scores have the size of some gradient's."""
    sizes, backward = {group[0].size for group in gradients}, {group[-1] for group in gradients}
    return [last for first, *_, last in sums if first.size in sizes and last not in backward]


class _Grouping:
    def __init__(self, graph: Graph, early: list[Computed], long_rows: bool) -> None:
        self._long_rows = long_rows
        ordered = in_order([*early, *graph.results])
        tensors = [t for t in ordered if isinstance(t, Computed) and not t.reshaped_from]
        self._closed: set[Computed] = set()
        self.softmax_weights: set[Computed] = set()
        """Those of attention, which is computed by rows whatever the layout of its scores."""
        self.groups: dict[Tensor, Group] = {tensor: [tensor] for tensor in tensors}
        self._places = {tensor: place for place, tensor in enumerate(tensors)}
        self.pinned = set(map(storage_of, graph.pinned()))
        self._given_to_calls = set(map(storage_of, graph.given_to_calls()))
        self._readers: dict[Tensor, list[Computed]] = defaultdict(list)
        for tensor in tensors:
            for operand in tensor.operands:
                self._readers[operand].append(tensor)

    def close(self, members: Group, last: Computed) -> None:
        """Make these tensors a group that takes no others."""
        self._join(members, self.groups[last])
        self._closed.add(last)

    def last_tensors(self) -> list[Computed]:
        return [tensor for tensor in self._places if self.groups[tensor][-1] is tensor]

    def only_reader(self, tensor: Tensor) -> Group | None:
        found = [self.groups[reader] for reader in self._readers[tensor]]
        is_private = tensor not in self.pinned and found and all(g is found[0] for g in found)
        return found[0] if is_private else None

    def first_reader(self, tensor: Tensor) -> Group | None:
        """The one group that can compute `tensor` in time for all the others."""
        if tensor in self._given_to_calls:
            return None
        readers = (self.groups[reader] for reader in self._readers[tensor])
        return min(readers, key=self._place, default=None)

    def softmax_reader(self, tensor: Tensor) -> Group | None:
        """As `only_reader`, but attention may also return its rows' maxima and sums."""
        group = self.first_reader(tensor)
        if group and group[-1] in self.softmax_weights and tensor.size != group[-1].size:
            return group
        return self.only_reader(tensor)

    def join_rows(self, reader_of: Callable[[Tensor], Group | None]) -> None:
        for tensor in reversed(self.last_tensors()):
            members, group = self.groups[tensor], reader_of(tensor)
            if not group:
                continue
            is_private = self.only_reader(tensor) is not None
            if _joins_by_row(members, group, self._long_rows):
                is_attention = group[-1] in self.softmax_weights
                joins = is_private or is_attention or not _sums_long_columns([*members, *group])
            else:
                joins = is_private and len(members) == 1 and _is_padding_for(tensor, group)
            if joins:
                self._join(members, group)

    def join_attention(self, skips: Skips) -> None:
        for scores in self.last_tensors():
            softmax = self.only_reader(scores) if len(self.groups[scores]) == 1 else None
            product = softmax and self.only_reader(softmax[-1])
            if not (softmax and product and len(product) == 1 and self._can_wait(softmax, product)):
                continue
            if softmax[-1] in self._closed:
                continue
            members = [scores, *softmax]
            if _is_fusible_attention([*members, *product]) and skips.allows(ATTENTION, scores):
                self._join(members, product)

    def _can_wait(self, group: Group, later: Group) -> bool:
        """Whether nothing needs a tensor of `group` before `later` runs."""
        readers = [self.groups[reader] for tensor in group for reader in self._readers[tensor]]
        return all(each is group or self._place(each) >= self._place(later) for each in readers)

    def _place(self, group: Group) -> int:
        return self._places[group[-1]]

    def _join(self, members: Group, group: Group) -> None:
        group[:0] = members
        self.groups.update(dict.fromkeys(members, group))


def _joins_by_row(earlier: Group, group: Group, long_rows: bool) -> bool:
    """Whether they are a softmax, a norm or the like, which can be done a row at a time."""
    tensor, members = earlier[-1], [*earlier, *group]
    if len(members) > _MOST_STAGES or any(map(_reuses_operands, members)):
        return False
    if typical(tensor.size) < typical(group[-1].size) and not outer_reductions([tensor.body]):
        return False
    return _has_rows(members, long_rows) and not _would_lose_threads(tensor, members)


def _would_lose_threads(tensor: Computed, members: Group) -> bool:
    """Whether `tensor` is long sums that threads can share, and `members` have only one row."""
    sums = outer_reductions([tensor.body])
    terms = max((typical(extent(each.over)) for each in sums), default=1)
    size = typical(tensor.size)
    return size > 1 and size * terms > _MOST_SERIAL_TERMS and not shared_rows(members)


def _sums_long_columns(members: Group) -> bool:
    """Whether `members` sum down columns, as a batch norm does, leaving threads little to share."""
    last, rows = members[-1], shared_rows(members)
    is_large = max(typical(member.size) for member in members) > _SMALL_TENSOR
    is_reduced = bool(outer_reductions(member.body for member in members))
    return is_large and is_reduced and bool(rows) and rows[-1][last] is last.axes[-1]


def _reuses_operands(tensor: Computed) -> bool:
    return structure.kind_of([tensor]) in ("matmul", "convolution", "pooling")


def _has_rows(members: Group, long_rows: bool = False) -> bool:
    if not structure.can_share_a_loop(members):
        return False
    rows = typical(extent([row[members[-1]] for row in shared_rows(members)]))
    largest = max(typical(member.size) for member in members)
    if long_rows and _MANY_ROWS <= rows < largest:
        return True
    return largest <= _SMALL_TENSOR or (rows >= _FEWEST_ROWS and largest <= rows * _LONGEST_ROW)


def _is_padding_for(tensor: Computed, group: Group) -> bool:
    """Whether `tensor` only pads the input of `group`, whose loads can then do the padding."""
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
    if max(typical(scoring.k), typical(extent(weighting.columns))) > WIDEST_HEAD:
        return False
    has_rows = output.axes[:-1] == tuple(row[output] for row in attention.rows)
    return has_rows and _has_rows(members) and bool(attention.keys)
