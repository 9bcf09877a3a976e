"""The transform op `mlirpipe.block_attention`."""

import math

from torch_mlir import ir
from torch_mlir.dialects import bufferization

from mlirpipe.cpu.machines.dots import DOTS
from mlirpipe.cpu.ops.attention import few_queries, in_bf16, in_squares, many_queries
from mlirpipe.cpu.ops.attention.loops import Loops
from mlirpipe.cpu.ops.attention.work import Work
from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.errors import CompileError
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.index import extent
from mlirpipe.mlir import rewriting
from mlirpipe.mlir.context import body
from mlirpipe.runtime.program.generator import FEW_TOKENS
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import Size, is_static, largest, smallest


@transform_op("block_attention", consumes=False)
def block_attention(
    kernel: ir.Operation,
    lanes: int,
    accumulators: int = 12,
    vectors: int = 2,
    tiles: int = 4,
    keys: int = 96,
    chunk: int = 256,
    dot: str = "",
) -> None:
    """Compute a kernel of attention on the CPU a block of `keys` at a time, with an online softmax.

    A thread takes `tiles` tiles of queries, each `vectors` vectors of `lanes` wide. A product keeps
    its sums in `accumulators` registers. With only a few queries, threads share the keys instead,
    `chunk` at a time. Keys that a mask hides at either end of a block are skipped.

    For queries, keys and values in bf16, `dot` names an instruction for the products of many
    queries, such as `bf16x512`. The softmax's weights are then rounded to bf16 too.
    """
    if min(lanes, vectors, tiles, keys, chunk) < 1 or accumulators < vectors or chunk % lanes:
        raise CompileError(
            "mlirpipe.block_attention needs sizes of at least 1, an accumulator for each vector,"
            " and a chunk of whole vectors"
        )
    graph = functions.read_function(kernel) if kernel.name == "func.func" else None
    if graph is None or (work := Work.of(graph)) is None:
        raise CompileError("mlirpipe.block_attention needs a kernel of attention")
    is_known = (dot, "bf16", lanes) in [(d.name, d.dtype, d.lanes) for d in DOTS if not d.in_tiles]
    if dot and not (is_known and in_bf16.suits(work) and keys % 2 == 0):
        raise CompileError(
            f"mlirpipe.block_attention cannot use '{dot}': it needs an instruction of {lanes} lanes"
            " for bf16, operands in bf16 that are not marked exact, and even heads and `keys`"
        )
    *old, end = (op.operation for op in body(kernel).operations)
    with ir.InsertionPoint(end):
        code = Loops(work, dict(zip(graph.arguments, body(kernel).arguments, strict=False)), lanes)
        result, has_few = code.allocate(*work.result.shape, dtype=work.result.dtype), _has_few(work)
        statistics = [code.allocate(*each.shape, dtype=each.dtype) for each in work.statistics]
        if has_few != 0:
            few_queries.emit(code, result, chunk, accumulators, has_few)
        if has_few != 1:
            blocks = many_queries.Blocks(vectors, tiles, keys, accumulators, dot)
            item = in_bf16.ItemInBf16 if dot else many_queries.Item
            item = in_squares.ItemInSquares if in_squares.suits(work, blocks) else item
            many_queries.emit(code, [result, *statistics], blocks, 1 - has_few, item)
        return_buffers(end, [result, *statistics])
    rewriting.erase(*old)


def return_buffers(end: ir.Operation, results: list[Stored]) -> None:
    for n, result in enumerate(results):
        kind = end.operands[n].type
        end.operands[n] = bufferization.to_tensor(kind, result.value, restrict=True, writable=True)


def has_few_queries(work: Work) -> bool:
    return _has_few(work) == 1


def _has_few(work: Work) -> Size:
    """1 if threads should share the keys rather than the queries, and otherwise 0.

    With a run-time number of queries, it is 1 in calls with a few, unless the keys are
    always as many as the queries.
    """
    varying = [axis.extent for axis in work.rows if not is_static(axis.extent)]
    fixed = extent(axis for axis in work.rows if is_static(axis.extent))
    if fixed > few_queries.MOST_ROWS or work.keys.extent in varying or work.statistics:
        return 0
    if not all(count >= 1 for count in varying):
        return 0
    return smallest(1, largest(0, FEW_TOKENS + 1 - math.prod(varying)))
