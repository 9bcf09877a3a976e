"""Transform ops that bring a product's operands into shared memory, and do so ahead of time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import gpu, linalg, memref, nvvm, scf, tensor

from mlirpipe.errors import CompileError
from mlirpipe.gpu import tilings
from mlirpipe.gpu.mapping import tiles
from mlirpipe.gpu.mapping.integers import resized
from mlirpipe.gpu.mapping.thread import Thread, Values, shared_buffer
from mlirpipe.gpu.mapping.tiles import Operand, Tile
from mlirpipe.gpu.steps.loops import copy_from_body, inits_of, move_body, replace_loop
from mlirpipe.gpu.steps.nest import Nest, Slice, erase_with_producers
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.attributes import UnreadableError, dtype_of
from mlirpipe.index_ir.functions import blaming
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.context import body, walk
from mlirpipe.passes.buffers.bufferize import nbytes
from mlirpipe.schedule.transform_ops import transform_op

FETCH = "mlirpipe.fetch"
"""Marks the region that starts a step's copies, and the waits and barriers that go with it."""
STAGED = "mlirpipe.staged"
"""Marks the op that reads a shared tile, and holds its two sides, `k_major` and `spacing`."""
LEFT, RIGHT = 0, 1
_FIRST = ix.constant(0)


class Factor(NamedTuple):
    """An input of a product."""

    side: int
    outer: int
    """Which of its dims is M or N."""
    k: int


def factors_of(op: ir.Operation) -> list[Factor]:
    """A matmul's inputs. M and N are its results' last two dims, and K is the loop they lack."""
    if not op.name.startswith("linalg.") or not op.results or not len(op.regions):
        raise UnreadableError("it is not a linalg op on tensors")
    maps = [list(attribute.value.results) for attribute in linalg.get_indexing_maps(op)]
    *inputs, output = maps[: len(maps) - len(op.results) + 1]
    reduced = {str(expr): expr for each in inputs for expr in each if expr not in output}
    factors = []
    for exprs in inputs if len(reduced) == 1 and len(output) >= 2 else ():
        (k,), sides = reduced.values(), [n for n in (LEFT, RIGHT) if output[n - 2] in exprs]
        if len(sides) == 1 and k in exprs and all(isinstance(e, ir.AffineDimExpr) for e in exprs):
            factors.append(Factor(sides[0], exprs.index(output[sides[0] - 2]), exprs.index(k)))
    if not factors or len(factors) < len(inputs):
        raise UnreadableError('it is not a matmul: apply mlirpipe.normalize {form = "matmul"}')
    return factors


def operand_of(nest: Nest, value: ir.Value, factor: Factor) -> tuple[Operand, Slice]:
    """The whole matrix that the tile `value` is cut from."""
    piece = nest.slice_of(value)
    shape, indices = nest.shape(piece.whole), list(piece.offsets)
    if any(size != 1 for dim, size in enumerate(piece.sizes) if dim not in factor[1:]):
        raise UnreadableError("its batch must be tiled by 1")
    outer, k = Axis(shape[factor.outer]), Axis(shape[factor.k])
    indices[factor.outer], indices[factor.k] = outer.index, k.index
    return Operand(nest.element(piece.whole, indices), (outer,), (k,)), piece


def padded_side(piece: Slice, dim: int, least: int) -> int:
    """A tile's side in shared memory. One that covers its whole dim is padded to a power of two."""
    side = tilings.padded(piece.sizes[dim], least)
    if side != piece.sizes[dim] and piece.offsets[dim] != _FIRST:
        raise UnreadableError(f"a tile's side must be a power of two, and {least} or more")
    return side


@transform_op("stage_operands", consumes=False, keeps_handles=True)
def stage_operands(
    op: ir.Operation, threads: int, k_major: Sequence[bool] = (), spacing: Sequence[int] = (1, 1)
) -> None:
    """Make a block's `threads` copy the input tiles of a matmul into swizzled shared memory.

    Whatever computes an input, such as the patches of an image, is done on the way. Plain copies
    are `cp.async`. `k_major` says for each input whether its lines run along K, by default as in
    global memory. `spacing` says for the left and the right tile how many lines apart neighbouring
    threads read, so that the swizzle can put those lines in different banks.
    """
    tilings.require_block(threads)
    with blaming(op):
        nest, factors = Nest(op), factors_of(op)
        operands = [operand_of(nest, op.operands[n], each) for n, each in enumerate(factors)]
        shapes = [
            (
                padded_side(piece, factor.outer, tilings.TILE_SIDES[0]),
                padded_side(piece, factor.k, tilings.k_sizes(operand.dtype)[0]),
            )
            for factor, (operand, piece) in zip(factors, operands, strict=True)
        ]
    if len(k_major) not in (0, len(factors)) or len(spacing) != 2:
        raise CompileError("k_major needs an entry for each input, and spacing needs two")
    tilings.require_powers_of_two(*spacing)
    marks = {FETCH: ir.UnitAttr.get()}
    with ir.InsertionPoint(op):
        region = ir.Operation.create("scf.execute_region", [], [], marks, regions=1)
        region.attributes["no_inline"] = ir.UnitAttr.get()
    staged = []
    with ir.InsertionPoint(region.regions[0].blocks.append()):
        thread = nest.thread(threads)
        for n, (factor, (operand, piece)) in enumerate(zip(factors, operands, strict=True)):
            operand = replace(operand, k_major=bool(k_major[n])) if k_major else operand
            layout = (*shapes[n], int(operand.is_k_major), spacing[factor.side])
            with ir.InsertionPoint(op.parent if op.parent.name == "scf.for" else region):
                buffer = shared_buffer(layout[0] * layout[1], operand.dtype)
            corner = piece.offsets[factor.outer], piece.offsets[factor.k]
            tile_in(buffer, layout, thread).fetch(operand, _FIRST, corner, {})
            staged.append((buffer, layout))
        scf.yield_([])
    old = [value.owner for value in op.operands[: len(factors)]]
    with ir.InsertionPoint(op):
        ordering = [nvvm.cp_async_commit_group(), nvvm.cp_async_wait_group(0), gpu.barrier()]
        for n, factor in enumerate(factors):
            op.operands[n] = _as_tensor(nest, *staged[n], factor, op.operands[n])
    for each in (*ordering, gpu.barrier(ip=ir.InsertionPoint.after(op))):
        each.attributes[FETCH] = ir.UnitAttr.get()
    erase_with_producers(*(owner.operation for owner in old if not isinstance(owner, ir.Block)))


def tile_in(buffer: ir.Value, layout: Sequence[int], thread: Thread) -> Tile:
    outer, k, is_k_major, spacing = layout
    dtype = dtype_of(buffer.type.element_type)
    return Tile(thread, dtype, (outer, k), bool(is_k_major), 1, spacing, buffer)


def _as_tensor(
    nest: Nest, buffer: ir.Value, layout: Sequence[int], factor: Factor, like: ir.Value
) -> ir.Value:
    shape = [1] * like.type.rank
    shape[factor.outer], shape[factor.k] = layout[:2]
    whole = tensor.GenerateOp(ir.RankedTensorType.get(shape, like.type.element_type), [])
    whole.attributes[STAGED] = ir.DenseI64ArrayAttr.get(list(layout))
    block = whole.body.blocks.append(*[ir.IndexType.get()] * len(shape))
    with ir.InsertionPoint(block):
        thread = nest.thread(loops=0)
        tile = tile_in(buffer, layout, thread)
        at = (thread.bind(block.arguments[dim], shape[dim]) for dim in factor[1:])
        tensor.yield_(thread.read(tile.tensor, tile.position(_FIRST, *at), 1)[0])
    return cut_like(whole.result, like)


def cut_like(value: ir.Value, like: ir.Value) -> ir.Value:
    """The corner of `value` that has the shape of the tile `like`."""
    if value.type == like.type:
        return value
    is_slice = getattr(like.owner, "name", "") == "tensor.extract_slice"
    dynamic = [dim for dim, size in enumerate(like.type.shape) if size < 0]
    sizes = (
        list(like.owner.operation.opview.sizes)
        if is_slice
        else [tensor.dim(like, builder.index_constant(dim)) for dim in dynamic]
    )
    zeros, ones = [0] * like.type.rank, [1] * like.type.rank
    return tensor.extract_slice(like.type, value, [], sizes, [], zeros, like.type.shape, ones)


@transform_op("pipeline", results=1)
def pipeline(loop: ir.Operation, stages: int) -> list[ir.Operation]:
    """Start the copies of a loop along K `stages - 1` steps before their tiles are multiplied.

    Each tile gets that many places in shared memory, and a step needs one barrier. It follows
    `mlirpipe.multiply_tiles`, and returns the new loop.
    """
    ops = [op.operation for op in body(loop).operations] if loop.name == "scf.for" else []
    fetching = [op for op in ops if FETCH in op.attributes]
    if not fetching or any(isinstance(value.type, ir.RankedTensorType) for value in loop.results):
        raise CompileError("mlirpipe.pipeline needs a loop from mlirpipe.multiply_tiles")
    tilings.require(stages >= 2, "two stages at least")
    nest, regions = Nest(loop), [op for op in fetching if op.regions]
    steps, variable = list(nest.variables)[-1].extent, body(loop).arguments[0]
    slots, spaces = tiles.slots_for(stages, steps), {}
    for value in (value for region in regions for op in walk(region) for value in op.operands):
        if value not in spaces and is_shared_buffer(value):
            with ir.InsertionPoint(value.owner):
                spaces[value] = shared_buffer(slots * nbytes(value.type), "i8")

    def values_at(step: Index, slot: Index) -> dict[ir.Value, ir.Value]:
        return {variable: resized(thread.index(step), str(variable.type))} | {
            old: memref.view(old.type, new, thread.address(slot * nbytes(old.type)), [])
            for old, new in spaces.items()
        }

    def fetch(step: Index, slot: Index) -> None:
        values = values_at(step, slot)
        for region in regions:
            copy_from_body(region, values)

    def compute(step: Index, slot: Index, state: Values) -> Values:
        return move_body(loop, values_at(step, slot), state, left_behind=fetching)

    with ir.InsertionPoint(loop):
        thread = nest.thread(loops=-1)
        results = tiles.pipeline(thread, steps, slots, fetch, compute, inits_of(loop), None)
    new_loop = replace_loop(loop, results)
    for old, new in spaces.items():
        old.replace_all_uses_with(new)
        rewriting.erase(old.owner)
    return new_loop


def is_shared_buffer(value: ir.Value) -> bool:
    return getattr(value.owner, "name", "") == "memref.alloc" and bool(value.type.memory_space)
