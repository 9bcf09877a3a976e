"""Transform ops that keep the sums of a loop along K in registers."""

from torch_mlir import ir
from torch_mlir.dialects import bufferization, gpu, memref, scf, tensor

from mlirpipe.errors import CompileError
from mlirpipe.gpu import tilings
from mlirpipe.gpu.mapping.contraction import accumulator_dtype, adder, product_for
from mlirpipe.gpu.mapping.integers import resized
from mlirpipe.gpu.mapping.products import zeros
from mlirpipe.gpu.mapping.results import share
from mlirpipe.gpu.mapping.thread import Blocking, Thread, Values
from mlirpipe.gpu.steps.loops import inits_of, move_body, replace_loop
from mlirpipe.gpu.steps.nest import Nest
from mlirpipe.gpu.steps.staging import (
    LEFT,
    STAGED,
    Factor,
    cut_like,
    factors_of,
    is_shared_buffer,
    tile_in,
)
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError, dtype_of
from mlirpipe.index_ir.expr import Accumulator, Apply, Expr
from mlirpipe.index_ir.functions import blaming
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import origin_of
from mlirpipe.schedule.transform_ops import transform_op


@transform_op("multiply_tiles", results=1)
def multiply_tiles(op: ir.Operation, tf32: bool = False) -> ir.Operation:
    """Multiply the staged tiles of a matmul into registers, which its loop along K then carries.

    Tensor cores do f16, bf16 and bytes, and f32 if `tf32` is set; the rest is FMA. After the loop,
    the sums are a tile in shared memory. Returns the new loop.
    """
    with blaming(op):
        nest, factors, old = Nest(op), factors_of(op), op.parent
        staged = [_staged(value) for value in op.operands[: len(factors)]]
        pairs = pairs_multiplied(nest, op, factors)
        require_plain_loop(nest, op)
        unsigned = _unsigned_sides(op, pairs)
        if any(buffer.type.element_type.width == 8 and not layout[2] for buffer, layout in staged):
            raise UnreadableError("bytes must be staged with `k_major`")
    (rows, *_), (columns, *_) = (staged[n][1] for n in pairs[0])
    dtype, steps = dtype_of(staged[0][0].type.element_type), list(nest.variables)[-1].extent
    with ir.InsertionPoint(old):
        thread = nest.thread(loops=-1)
        grid, tensor_cores = tilings.grid_for(
            dtype, rows, columns, thread.threads, len(pairs), tf32
        )
        product = product_for(thread, dtype, (rows, columns), grid, tensor_cores, unsigned)
        start = zeros(thread, product, accumulator_dtype(dtype))
        end = thread.index(ix.constant(steps))
        loop = scf.ForOp(
            builder.constant(end.type, 0), end, builder.constant(end.type, 1), start * len(pairs)
        )

    def each(totals: Values) -> list[Values]:
        return [totals[at : at + len(start)] for at in range(0, len(totals), len(start))]

    with thread.scope(loop.body):
        variable = builder.binary(
            "arith.muli", resized(loop.induction_variable, "index"), old.operands[2]
        )
        move_body(old, {body(old).arguments[0]: variable}, inits_of(old))
        with ir.InsertionPoint(op):
            tiles = [(tile_in(*found, thread), ix.constant(0)) for found in staged]
            totals = [
                value
                for (left, right), own in zip(pairs, each(list(loop.inner_iter_args)), strict=True)
                for value in product.accumulate(tiles[left], tiles[right], own)
            ]
        scf.yield_(totals)
    with ir.InsertionPoint(old):
        gpu.barrier()
        for buffer, _ in staged:
            memref.dealloc(buffer)
        shared = [share(thread, product, own, (rows, columns)) for own in each(list(loop.results))]
        gpu.barrier()
        sums = [_as_tensor(thread, *pair) for pair in zip(shared, inits_of(old), strict=True)]
    replace_loop(old, sums)
    return loop.operation


def _staged(value: ir.Value) -> tuple[ir.Value, list[int]]:
    """The buffer that an input is read from, and its layout."""
    if getattr(value.owner, "name", "") == "tensor.extract_slice":
        value = value.owner.operands[0]
    if STAGED not in getattr(value.owner, "attributes", ()):
        raise UnreadableError("its inputs must come from mlirpipe.stage_operands")
    (load,) = walk(value.owner, "memref.load")
    assert is_shared_buffer(load.operands[0])
    return load.operands[0], list(value.owner.attributes[STAGED])


def pairs_multiplied(nest: Nest, op: ir.Operation, factors: list[Factor]) -> list[tuple[int, int]]:
    """For each result, the left and the right input whose products it adds up."""
    kinds = [dtype_of(argument.type) for argument in body(op).arguments]
    inputs: list[Expr] = [Tensor((), kind).load(()) for kind in kinds[: len(factors)]]
    sums = [Accumulator(slot, kind) for slot, kind in enumerate(kinds[len(factors) :])]
    if walk(op, "linalg.index"):
        raise UnreadableError("its body must only multiply and add")
    pairs = []
    for total, update in zip(
        sums, nest.yielded(body(op), [*inputs, *sums], origin_of(op)), strict=True
    ):
        found, add = [], adder(total.dtype)
        if isinstance(update, Apply) and update.name == add and total in update.operands:
            term = update.operands[update.operands[0] is total]
            if isinstance(term, Apply) and term.name == add.replace("add", "mul"):
                narrow = map(_before_widening, term.operands)
                found = [inputs.index(part) for part in narrow if part in inputs]
        if sorted(factors[n].side for n in found) != [0, 1]:
            raise UnreadableError("its body must only multiply and add")
        if {kinds[n] for n in found} != {kinds[0]} or total.dtype != accumulator_dtype(kinds[0]):
            raise UnreadableError(f"it must add up {kinds[0]} in {accumulator_dtype(kinds[0])}")
        pairs.append(
            (found[0], found[1]) if factors[found[0]].side == LEFT else (found[1], found[0])
        )
    return pairs


def _unsigned_sides(op: ir.Operation, pairs: list[tuple[int, int]]) -> list[bool]:
    sides = [
        {use.owner.name == "arith.extui" for n in inputs for use in body(op).arguments[n].uses}
        for inputs in zip(*pairs, strict=True)
    ]
    if any(len(side) > 1 for side in sides):
        raise UnreadableError("the bytes of one side must be all signed or all unsigned")
    return [side.pop() for side in sides]


def _before_widening(value: Expr) -> Expr:
    return (
        value.operands[0]
        if isinstance(value, Apply) and value.name.startswith("arith.ext")
        else value
    )


def require_plain_loop(nest: Nest, op: ir.Operation) -> None:
    """The loop around `op` must carry just its sums, whole, from zero."""
    loop = op.parent
    if loop.name != "scf.for" or loop.parent != nest.blocks or len(loop.results) != len(op.results):
        raise UnreadableError("its K must be tiled by one scf.for, in the loop over blocks")
    yielded = body(loop).operations[len(body(loop).operations) - 1].operands
    for slot, (result, init) in enumerate(zip(op.results, inits_of(loop), strict=True)):
        value, carried = op.operands[slot - len(op.results)], body(loop).arguments[slot + 1]
        if getattr(value.owner, "name", "") == "tensor.extract_slice":
            is_whole = not any(value.owner.attributes["static_offsets"])
            value = value.owner.operands[0] if is_whole else value
        back = yielded[slot].owner
        is_inserted = getattr(back, "name", "") == "tensor.insert_slice"
        if value != carried or (back.operands[0] if is_inserted else yielded[slot]) != result:
            raise UnreadableError("its loop along K must carry its whole result")
        first = nest.element(init, [Axis(2).index for _ in init.type.shape])
        if first is not scalar.zero(first.dtype):
            raise UnreadableError("its sums must start from zero")


def _as_tensor(thread: Thread, shared: Tensor, like: ir.Value) -> ir.Value:
    shape, element = [1] * (like.type.rank - 2) + list(shared.shape), like.type.element_type
    flat = ir.RankedTensorType.get([shared.size], element)
    value = bufferization.to_tensor(flat, thread.buffers[shared], restrict=True)
    kind, dims = ir.RankedTensorType.get(shape, element), [list(range(len(shape)))]
    return cut_like(tensor.expand_shape(kind, value, dims, [], shape), like)


@transform_op("sum_in_blocks", results=1)
def sum_in_blocks(loop: ir.Operation, steps: int, fan_in: int = 128) -> list[ir.Operation]:
    """Cut a loop from `mlirpipe.multiply_tiles` into blocks of `steps`, for accuracy.

    Each block starts from zero, and at each further level `fan_in` blocks make one. Returns the
    outermost new loop.
    """
    kinds = [getattr(value.type, "element_type", value.type) for value in loop.results]
    is_sum = loop.name == "scf.for" and kinds and all(isinstance(k, ir.FloatType) for k in kinds)
    if (
        not is_sum
        or isinstance(loop.results[0].type, ir.RankedTensorType)
        or steps < 1
        or fan_in < 2
    ):
        raise CompileError("mlirpipe.sum_in_blocks needs a loop of floats from multiply_tiles")
    nest, variable = Nest(loop), body(loop).arguments[0]

    def step(number: Index, state: Values) -> Values:
        return move_body(loop, {variable: resized(thread.index(number), str(variable.type))}, state)

    with ir.InsertionPoint(loop):
        thread, count = nest.thread(loops=-1), list(nest.variables)[-1].extent
        results = thread.loop_in_blocks(count, inits_of(loop), step, Blocking(steps, steps, fan_in))
    return replace_loop(loop, results)
