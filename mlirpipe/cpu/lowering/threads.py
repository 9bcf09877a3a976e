"""Cuts a kernel into phases, whose iterations the runtime shares among its threads."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import memref, scf

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import binary, index_constant
from mlirpipe.mlir.context import body, walk
from mlirpipe.passes.buffers.bufferize import Allocation, size_reader
from mlirpipe.rounding import round_up
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import Size

_CACHE_LINE = 64
USUAL_CHUNKS = 24
_CHUNKS = "mlirpipe.chunks"
_PURE = ("arith.", "affine.apply", "affine.min", "affine.max", "memref.reinterpret_cast")
_READS = (
    "affine.load",
    "affine.vector_load",
    "llvm.load",
    "memref.atomic_rmw",
    "vector.expandload",
    "memref.load",
    "vector.load",
    "vector.transfer_read",
    "vector.maskedload",
    "vector.gather",
)


def place_in_scratch(kernel: ir.Operation, scratch: ir.Value) -> Size:
    """Put the buffers that loops allocate in the thread's own memory. Returns the bytes used."""
    used, reader = 0, size_reader(kernel)
    for op in walk(kernel, "memref.alloc"):
        is_carried = any(use.owner.name == "scf.yield" for use in op.result.uses)
        if is_carried or not (allocation := Allocation.of(op.result, reader)):
            continue
        with ir.InsertionPoint(op), op.location:
            view = memref.view(op.result.type, scratch, SizeEmitter().size(used), op.operands)
        used += round_up(allocation.nbytes, _CACHE_LINE)
        op.result.replace_all_uses_with(view)
        op.erase()
    return used


class Share(NamedTuple):
    """The arguments that tell a kernel what to do: these iterations of this phase."""

    phase: ir.Value
    first: ir.Value
    end: ir.Value
    """It may lie beyond the last."""


@transform_op("split_work", consumes=False, keeps_handles=True)
def split_work(kernel: ir.Operation, chunks: int = USUAL_CHUNKS) -> None:
    """Cut each CPU thread's share of the kernel's loops into `chunks` pieces.

    Taking a piece costs an atomic add, and a thread that is done takes its neighbours' pieces.
    """
    if kernel.name != "func.func" or chunks < 1:
        raise CompileError("mlirpipe.split_work needs a function, and at least one chunk")
    kernel.attributes[_CHUNKS] = builder.integer_attribute(chunks)


def share_work(kernel: ir.Operation, share: Share) -> list[int]:
    """Make each outermost `scf.forall` a phase, and other work one of a single iteration.

    The kernel then returns how many iterations the phase has. Returns the chunks of each phase.
    """
    *ops, terminator = (op.operation for op in body(kernel).operations)
    phases = [[op] for op in ops if not op.results]
    if any(op.results and (op.regions or op.name in _READS) for op in ops):
        phases = [ops]  # A value that is read from memory cannot pass between phases.
    with ir.InsertionPoint(terminator), terminator.location:
        result = index_constant(0)
        for number, phase in enumerate(phases):
            is_loop = len(phase) == 1 and phase[0].name == "scf.forall" and _is_normalized(phase[0])
            extents = _extents(phase[0]) if is_loop else [index_constant(1)]
            extents += _take_in_inner_loop(phase[0], extents[0]) if is_loop else []
            total = functools.reduce(functools.partial(binary, "arith.muli"), extents)
            is_asked = builder.compare("arith.cmpi", scalar.EQ, share.phase, number)
            result = builder.select(is_asked, total, result)
            end = builder.select(is_asked, binary("arith.minsi", share.end, total), share.first)
            with builder.only_if(builder.compare("arith.cmpi", scalar.SLT, share.first, end)):
                if is_loop:
                    _run_iterations(phase[0], extents, share.first, end)
                    phase.pop().erase()
                for op in phase:
                    ir.InsertionPoint.current.insert(op.detach_from_parent())
    terminator.erase()
    builder.finish_function(kernel, [result])
    chunks = kernel.attributes[_CHUNKS].value if _CHUNKS in kernel.attributes else USUAL_CHUNKS
    return [chunks] * max(1, len(phases))


def _is_normalized(loop: ir.Operation) -> bool:
    lower, step = (set(loop.attributes[name]) for name in ("staticLowerBound", "staticStep"))
    return lower == {0} and step == {1}


def _extents(loop: ir.Operation) -> list[ir.Value]:
    dynamic = iter(loop.operands)
    return [
        binary("arith.maxsi", next(dynamic), 0) if bound < 0 else index_constant(bound)
        for bound in loop.attributes["staticUpperBound"]
    ]


def _take_in_inner_loop(loop: ir.Operation, blocks: ir.Value) -> list[ir.Value]:
    """If `loop` holds only another `scf.forall`, make that one's variables its own.

    Threads can then share the tiles of a block. `blocks` is the first extent of `loop`.
    Returns the extents of the new variables.
    """
    *ops, _ = (op.operation for op in body(loop).operations)
    others = [op for op in ops if not op.name.startswith(_PURE)]
    if len(others) != 1 or others[0].name != "scf.forall" or not _is_normalized(others[0]):
        return []
    with ir.InsertionPoint(inner := others[0]):
        counts = _extents(inner)
    extents = [_in_block(loop, count, index_constant(0)) for count in counts]
    starts = [body(loop).add_argument(each.type, inner.location) for each in body(inner).arguments]
    limits = list(extents)
    if loop.attributes["staticUpperBound"][0] < 0 and _varies_by_block(loop, counts[0]):
        extents[0], starts[0], limits[0] = _even_out(loop, blocks, counts[0], extents[0], starts[0])
    with ir.InsertionPoint(inner), ExitStack() as nest:
        for variable, start, count, limit in zip(
            body(inner).arguments, starts, counts, limits, strict=True
        ):
            end = binary("arith.addi", start, 1)
            # Should a block have more tiles than expected, its last iteration does the rest.
            is_last = builder.compare("arith.cmpi", scalar.EQ, end, limit)
            end = binary("arith.minsi", end, binary("arith.minsi", count, limit))
            end = builder.select(is_last, count, end)
            variable.replace_all_uses_with(nest.enter_context(_loop(start, end)))
        _move_body(inner)
    inner.erase()
    return extents


def _even_out(
    loop: ir.Operation, blocks: ir.Value, count: ir.Value, usual: ir.Value, item: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Deal the tiles of all blocks into as many equal runs, which `item` then counts through.

    With a run-time size the last block may have few tiles. Its threads would have little to do,
    and would read all the weights for it. `usual` is `count` in the first block. Returns a run's
    length, the tile that `item` stands for, and the tiles of that one's block.
    """
    last = binary("arith.maxsi", binary("arith.subi", blocks, 1), 0)
    fewer = _in_block(loop, count, last)
    tiles = binary("arith.addi", binary("arith.muli", last, usual), fewer)
    length = binary("arith.ceildivui", tiles, binary("arith.addi", last, 1))
    run = body(loop).arguments[0]
    with ir.InsertionPoint.at_block_begin(body(loop)):
        start = binary("arith.muli", run, length)
        position = binary("arith.addi", start, item)
        block = binary("arith.minsi", binary("arith.divui", position, usual), last)
        run.replace_all_uses_except(block, start.owner.operation)
        tile = binary("arith.subi", position, binary("arith.muli", block, usual))
        is_last = builder.compare("arith.cmpi", scalar.EQ, block, last)
        return length, tile, builder.select(is_last, fewer, usual)


def _operands_inside(loop: ir.Operation, value: ir.Value) -> list[ir.Value] | None:
    """Of the op that gives `value`, if that op is in the body of `loop`."""
    is_inside = not isinstance(value.owner, ir.Block) and value.owner.parent == loop
    return list(value.owner.operands) if is_inside else None


def _varies_by_block(loop: ir.Operation, value: ir.Value) -> bool:
    operands = _operands_inside(loop, value) or []
    return value == body(loop).arguments[0] or any(_varies_by_block(loop, v) for v in operands)


def _in_block(loop: ir.Operation, count: ir.Value, block: ir.Value) -> ir.Value:
    """`count`, and at least 1, where the first variable of `loop` is `block` and the rest are 0."""
    outermost, *others = body(loop).arguments
    known = {outermost: block} | dict.fromkeys(others, index_constant(0))

    def outside(value: ir.Value) -> ir.Value:
        if value not in known and (operands := _operands_inside(loop, value)) is not None:
            operands = list(map(outside, operands))
            known[value] = (clone := value.owner.clone()).result
            for position, operand in enumerate(operands):
                clone.operands[position] = operand
        return known.get(value, value)

    return binary("arith.maxsi", outside(count), 1)


def _move_body(loop: ir.Operation) -> None:
    for op in list(body(loop).operations)[:-1]:
        ir.InsertionPoint.current.insert(op.detach_from_parent())


def _run_iterations(
    loop: ir.Operation, extents: list[ir.Value], first: ir.Value, last: ir.Value
) -> None:
    """Moves the body of `loop` here. Only the start of each innermost run needs divisions."""
    *outer, inner = extents
    with _loop(binary("arith.divui", first, inner), binary("arith.ceildivui", last, inner)) as line:
        start = binary("arith.muli", line, inner)
        positions: list[ir.Value] = []
        for extent in reversed(outer):
            positions.insert(0, binary("arith.remui", line, extent))
            line = binary("arith.divui", line, extent)
        low = binary("arith.maxsi", binary("arith.subi", first, start), 0)
        with _loop(low, binary("arith.minsi", binary("arith.subi", last, start), inner)) as item:
            for old, new in zip(body(loop).arguments, [*positions, item], strict=True):
                old.replace_all_uses_with(new)
            _move_body(loop)


@contextmanager
def _loop(start: ir.Value | int, end: ir.Value) -> Iterator[ir.Value]:
    start = index_constant(start) if isinstance(start, int) else start
    loop = scf.ForOp(start, end, index_constant(1))
    with ir.InsertionPoint(loop.body):
        yield loop.induction_variable
        scf.yield_([])
