"""Cuts a kernel into launches, and recognises the kind of work that each is."""

from dataclasses import replace

from mlirpipe.gpu.filters import with_filter_copied
from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.attention import AttentionWork
from mlirpipe.gpu.mapping.contraction import MatrixWork
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.rows import RowWork
from mlirpipe.gpu.mapping.thread import at_position
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attention import attention_of
from mlirpipe.index_ir.expr import Expr, Load, Reduce, identity, outer_reductions, reduce
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor, storage_of
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import common_factor, is_static, typical

Work = MatrixWork | RowWork | Task

_SHORTEST_SHARED_ROW = 32
_ENOUGH_OUTPUTS = 1 << 15
"""From this many rows on, one thread for each keeps a GPU busy."""
_LONG_ROW, _PIECE, _ENOUGH_ROWS = 1 << 15, 1 << 12, 64
"""With under `_ENOUGH_ROWS` rows, those of `_LONG_ROW` or more get a block for each `_PIECE`."""
_SMALLEST_MATRIX = (2, 8, 4)
"""The shorter side, the longer side and the K below which tiles would be nearly all padding."""


def split_into_launches(graph: Graph) -> list[Task]:
    """Cut a kernel into the fewest launches that repeat no reduction. The last is its result."""
    result, reducing = _result_and_reducing(graph)
    if others := other_results(graph):
        kept = [tensor for tensor in graph.computed() if tensor in (*reducing, *others)]
        return _launches_for([*kept, result], kept)
    stored: list[Computed] = []
    for tensor in reducing:
        if RowWork.of(_inlined(result, stored)):
            break
        stored.append(tensor)
    return _launches_for([*stored, result], stored)


def split_around_attention(
    graph: Graph, longest_head: int = 0
) -> tuple[list[Task], AttentionWork] | None:
    """The attention that ends a kernel as one launch, and any launches that must come before."""
    attention = attention_of(graph.computed())
    if attention is None:
        return None
    result, reducing = _result_and_reducing(graph)
    stored = [tensor for tensor in reducing if tensor not in attention.tensors]
    work = AttentionWork.of(_inlined(result, stored), attention, other_results(graph), longest_head)
    return (_launches_for(stored, stored), work) if work else None


def other_results(graph: Graph) -> list[Tensor]:
    """The earlier stages that a kernel also returns, as attention does for its backward pass."""
    return list(map(storage_of, graph.results[1:]))


def _result_and_reducing(graph: Graph) -> tuple[Computed, list[Computed]]:
    """The kernel's result, and its other tensors that have a reduction."""
    result = storage_of(graph.results[0])
    if not isinstance(result, Computed):
        result = Computed.of(result.shape, result.load, [])
    return result, [t for t in graph.computed() if t is not result and outer_reductions([t.body])]


def _launches_for(tensors: list[Computed], stored: list[Computed]) -> list[Task]:
    tasks = (task for tensor in tensors for task in with_filter_copied(_inlined(tensor, stored)))
    return [part for task in tasks for part in _with_long_rows_split(task)]


def _with_long_rows_split(task: Task) -> list[Task]:
    """A few very long rows would keep only a few blocks busy, so their pieces are reduced first."""
    work = RowWork.of(task)
    if work is None or len(work.reductions) > 1 or not work.reductions[0].combining:
        return [task]
    (whole,) = work.reductions
    length = extent(whole.over)
    # The second launch costs a short row little, and one block would take a long row for ever.
    is_unbounded = not is_static(length) and is_static(extent(work.rows))
    if (
        (typical(length) < _LONG_ROW and not is_unbounded)
        or typical(extent(work.rows)) >= _ENOUGH_ROWS
        or isinstance(classify(task), MatrixWork)
    ):
        return [task]
    assert whole.combining is not None
    combiner, term = whole.combining
    piece, step = Axis(ceil_div(length, _PIECE)), Axis(_PIECE)
    position, run = piece.index * _PIECE + step.index, common_factor(length, runs.MAX_WIDTH)
    clamped = (position // run).clamp(0, length // run - 1) * run + position % run
    term = at_position(term, whole.over, clamped)
    term = scalar.select(scalar.inside(position, length), term, identity(combiner, whole.dtype))
    axes = (*work.rows, piece)
    partials = Tensor([axis.extent for axis in axes], whole.dtype)
    rest = reduce(combiner, [piece], partials.load(axis.index for axis in axes), whole.origin)
    rest = Reduce(rest.over, whole.inits, rest.updates, whole.origin)
    first = Task(partials, axes, reduce(combiner, [step], term, whole.origin))
    return [first, replace(task, body=scalar.replace(task.body, {whole: rest}))]


def _inlined(tensor: Computed, stored: list[Computed]) -> Task:
    def expand(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or not is_inlined(node.tensor):
            return None
        assert isinstance(node.tensor, Computed)
        return scalar.rewrite(node.tensor.at(node.indices), {}, expand)

    def is_inlined(source: Tensor) -> bool:
        return isinstance(source, Computed) and source not in stored

    axes = tuple(axis for axis in tensor.axes if axis.extent != 1)
    return Task(tensor, axes, scalar.rewrite(tensor.body, {}, expand))


def classify(task: Task, may_tile: bool = True) -> Work:
    """`task` as a matmul or as rows if that pays, and otherwise itself, to map by elements."""
    matrix = MatrixWork.of(task)
    if may_tile and matrix and _is_worth_tiling(matrix):
        return matrix
    rows = RowWork.of(task)
    return rows if rows and _is_worth_sharing(rows) else task


def _is_worth_tiling(work: MatrixWork) -> bool:
    *sides, k = map(typical, work.sizes)
    sizes = zip((*sorted(sides), k), _SMALLEST_MATRIX, strict=True)
    return all(size >= least for size, least in sizes)


def _is_worth_sharing(work: RowWork) -> bool:
    """Whether several threads should work on each row."""
    if work.columns:
        return True
    if not any(reduction.combining for reduction in work.reductions):
        return False
    is_packed = runs.stride_along(work.load, work.reductions[0].over[-1]) == 1
    is_idle = typical(extent(work.rows)) < _ENOUGH_OUTPUTS
    return work.length >= _SHORTEST_SHARED_ROW and (is_packed or is_idle)
