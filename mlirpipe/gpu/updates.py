"""Maps a kernel that changes a part of its first argument: a thread for each run that it writes."""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import llvm, memref, vector

from mlirpipe.gpu.launches import DEFAULT_THREADS, as_tensor, buffer_of, flattened, launch
from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.integers import resized
from mlirpipe.gpu.mapping.thread import Thread, Values, at_position, stored_type
from mlirpipe.gpu.steps.nest import inlined
from mlirpipe.index_ir import dtypes, scalar, updates
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.attributes import ADDS, dtype_of
from mlirpipe.index_ir.expr import Expr, Load
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes, slice_operands
from mlirpipe.index_ir.symbols import data_arguments
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.index_ir.tensor_ops import clamped, kept_dims
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.context import body
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import Size

_GLOBAL_POINTER = "!llvm.ptr<1>"


def update_in(kernel: ir.Operation) -> ir.Operation | None:
    """The op that is all that `kernel` does to its first argument."""
    if updates.updated_arguments(kernel) != {0: 0}:
        return None
    block = body(kernel)
    op = block.operations[len(block.operations) - 1].operands[0].owner
    while getattr(op, "name", "") == "tensor.cast":
        op = op.operands[0].owner
    is_update = getattr(op, "name", "") in (updates.SCATTER, "tensor.insert_slice", "linalg.copy")
    return op.operation if is_update and op.operands[1] == block.arguments[0] else None


def map_update(kernel: ir.Operation, op: ir.Operation) -> None:
    reader = Reader()
    reader.bind_sizes(kernel)
    arguments = [value for value, _ in data_arguments(kernel)]
    for value in arguments:
        reader.tensors[value] = Tensor(reader.shape(value), dtype_of(value.type.element_type))
    source, target = map(reader.tensor, op.operands[:2])
    axes = tuple(map(Axis, source.shape))
    at = [axis.index for axis in axes]
    place = inlined(target.load(_place(reader, op, at)))
    assert isinstance(place, Load)
    may_collide, adds = op.name == updates.SCATTER, ADDS in op.attributes
    if adds and target.dtype not in ("f32", "f64"):
        raise LocatedError(f"{ADDS} needs f32 or f64 on a GPU, not {target.dtype}", origin_of(op))
    mapping = _Update(axes, inlined(source.load(at)), place, may_collide, adds)
    *old, end = (each.operation for each in body(kernel).operations)
    with ir.InsertionPoint(end):
        buffers = [buffer_of(value) for value in arguments]
        del buffers[0].owner.attributes["read_only"]
        tensors = map(reader.tensor, arguments)
        launch(mapping, {t: flattened(b, t) for t, b in zip(tensors, buffers, strict=True)})
        end.operands[0] = as_tensor(buffers[0])
    rewriting.erase(*old)


def _place(reader: Reader, op: ir.Operation, at: list[Index]) -> list[Index]:
    """Where the element `at` of the source goes."""
    if op.name == "linalg.copy":
        return at
    target = reader.tensor(op.operands[1])
    if op.name == updates.SCATTER:
        coordinates, dims = reader.tensor(op.operands[2]), list(op.attributes["scatter_dims"])
        piece, within = at[: len(coordinates.shape) - 1], at[len(coordinates.shape) - 1 :]
        if len(within) < len(target.shape):  # The source may leave out the scattered dims.
            for dim in sorted(dims):
                within.insert(dim, ix.constant(0))
        for column, dim in enumerate(dims):
            value: Expr = coordinates.load([*piece, ix.constant(column)])
            wide = value if value.dtype == "i64" else scalar.apply("arith.extsi", (value,), "i64")
            within[dim] = scalar.as_index(wide)
        return clamped(target, within)
    place, sizes = (slice_operands(reader, op, which) for which in ("offsets", "sizes"))
    strides = as_sizes(slice_operands(reader, op, "strides"))
    for dim, index in zip(kept_dims(sizes, op.operands[0].type.shape), at, strict=True):
        place[dim] += index * strides[dim]
    return place


@dataclass(frozen=True)
class _Update:
    axes: tuple[Axis, ...]
    element: Expr
    place: Load
    may_collide: bool
    """Whether two pieces may go to one place. Any of them may win, as in PyTorch on a GPU."""
    adds: bool
    threads = DEFAULT_THREADS

    def _address(self, position: Index) -> Index:
        return at_position(self.place, self.axes, position).address  # type: ignore[attr-defined]

    @property
    def _width(self) -> int:
        if self.adds:  # An atomic takes one element, so neighbouring threads take neighbours.
            return 1
        return runs.run_width(self._address, extent(self.axes), runs.full_width(self.place.dtype))

    @property
    def blocks(self) -> Size:
        return ceil_div(extent(self.axes) // self._width, self.threads)

    def emit(self, thread: Thread) -> None:
        width, number = self._width, thread.block * self.threads + thread.id
        with thread.within([number], [extent(self.axes) // width]) as (run,):
            positions = [run * width + lane for lane in range(width)]
            values = thread.values([at_position(self.element, self.axes, p) for p in positions])
            address = thread.address(self._address(positions[0]))
            if self.may_collide:
                pointer = _pointer(thread.buffers[self.place.tensor], address, self.place.dtype)
                (_add_atomically if self.adds else _write_racing)(pointer, values, self.place.dtype)
            else:
                thread.write(self.place.tensor, address, values)


def _pointer(buffer: ir.Value, position: ir.Value, dtype: str) -> ir.Value:
    offset = builder.binary("arith.muli", position, dtypes.BYTES[dtype])
    start = builder.binary("arith.addi", memref.extract_aligned_pointer_as_index(buffer), offset)
    return llvm.inttoptr(ir.Type.parse(_GLOBAL_POINTER), resized(start, "i64"))


def _add_atomically(pointer: ir.Value, values: Values, dtype: str) -> None:
    """As inline PTX, since LLVM's atomics would order memory and wait for the old value."""
    text, register = f"red.global.add.{dtype} [$0], $1;", "f" if dtype == "f32" else "d"
    llvm.inline_asm(None, [pointer, *values], text, f"l,{register}", has_side_effects=True)


def _write_racing(pointer: ir.Value, values: Values, dtype: str) -> None:
    """Write with a volatile store, so that several writes to one place are no data race in PTX."""
    if dtype == "i1":
        values = [builder.create("arith.extui", stored_type(dtype), [value]) for value in values]
    wide = vector.from_elements(ir.VectorType.get([len(values)], values[0].type), values)
    llvm.store(wide, pointer, alignment=len(values) * dtypes.BYTES[dtype], volatile_=True)
