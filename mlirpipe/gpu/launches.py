"""Transform ops that turn a kernel's linalg into `gpu.launch` ops.

Each maps the kernel's result in its own way. A reduction that cannot be part of that launch gets
one of its own before it, and a buffer.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch_mlir import ir
from torch_mlir.dialects import gpu, memref

from mlirpipe.errors import CompileError
from mlirpipe.gpu import tilings
from mlirpipe.gpu.mapping.contraction import MatrixWork, Tiled
from mlirpipe.gpu.mapping.elements import Task, map_elements
from mlirpipe.gpu.mapping.rows import RowWork
from mlirpipe.gpu.mapping.thread import Mapping, Thread, stored_type
from mlirpipe.gpu.work import classify, split_around_attention, split_into_launches
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.tensor import Graph, Tensor
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.builder import create
from mlirpipe.mlir.context import body
from mlirpipe.runtime.gpu.specs import GpuSpec, spec_of
from mlirpipe.schedule.transform_ops import transform_op

DEFAULT_THREADS = 128
_Work = TypeVar("_Work")
_SMALLEST_GPU = spec_of("sm_86")
"""Sets the sizes of the launches that have no knobs."""


@transform_op("map_elements", consumes=False)
def map_elements_op(kernel: ir.Operation, threads: int = DEFAULT_THREADS, width: int = 1) -> None:
    """Give each GPU thread `width` neighbouring elements of the result. Fits any kernel."""
    tilings.require_block(threads)
    tilings.require_width(width)
    host = Host(kernel)
    host.finish([map_elements(host.last, threads, width)])


@transform_op("map_rows", consumes=False)
def map_rows(kernel: ir.Operation, threads: int, lanes: int, width: int = 1) -> None:
    """Share each row of a reduction, softmax or norm among `lanes` GPU threads."""
    host = Host(kernel)
    work = _expected(RowWork.of(host.last), "reductions along rows")
    host.finish([tilings.shared_rows(work, threads, lanes, width)])


@transform_op("map_matrix", consumes=False)
def map_matrix(
    kernel: ir.Operation,
    rows: int,
    columns: int,
    depth: int,
    threads: int,
    stages: int = 2,
    splits: int = 1,
    tf32: bool = False,
) -> None:
    """Give each GPU block a tile of a matmul or convolution, fed through shared memory.

    A tile takes `depth` steps of K, `stages` tiles are in flight, and `splits` blocks share K.
    Tensor cores do f16 and bf16, and f32 if `tf32` is set.
    """
    host = Host(kernel)
    work = _expected(MatrixWork.of(host.last), "a contraction")
    choice = tilings.MatrixChoice(rows, columns, depth, threads, stages, splits)
    host.finish(host.with_combining(tilings.tiled(work, choice, tf32)))


@transform_op("map_attention", consumes=False)
def map_attention(
    kernel: ir.Operation, rows: int, keys: int, threads: int, stages: int = 2
) -> None:
    """Give each GPU block `rows` queries, which meet `keys` keys at a time in an online softmax."""
    host = Host(kernel)
    earlier, work = _expected(split_around_attention(host.graph), "attention")
    host.earlier, host.last = earlier, work.task
    host.finish([tilings.attention(work, tilings.AttentionChoice(rows, keys, threads, stages))])


def _expected(work: _Work | None, what: str) -> _Work:
    if work is None:
        raise CompileError(f"this transform needs a kernel that is {what}")
    return work


class Host:
    """Rewrites a kernel's function to allocate buffers and launch. Its signature stays."""

    def __init__(self, kernel: ir.Operation) -> None:
        if kernel.name != "func.func":
            raise CompileError(f"this transform needs a func.func, not {kernel.name}")
        self.kernel = kernel
        self.graph: Graph = functions.read_function(kernel)
        *self.earlier, self.last = split_into_launches(self.graph)
        self.workspace: list[Tensor] = []
        self.buffers: dict[Tensor, ir.Value] = {}

    def with_combining(self, tiled: Tiled) -> list[Mapping]:
        if not tiled.partial_sums:
            return [tiled]
        self.workspace += tiled.partial_sums
        return [tiled, plain(tiled.combining)]

    def finish(self, mappings: Sequence[Mapping], first: Callable[[], None] = lambda: None) -> None:
        """Launch the earlier tasks, then `mappings`. `first` emits a call before them all."""
        self.workspace[:0] = [task.output for task in self.earlier]
        before = [m for task in self.earlier for m in self._by_default(task, _SMALLEST_GPU)]
        block = body(self.kernel)
        *old, terminator = (op.operation for op in block.operations)
        with ir.InsertionPoint(terminator):
            for tensor, argument in zip(self.graph.arguments, block.arguments, strict=True):
                if next(iter(argument.uses), None) is not None:
                    self.buffers[tensor] = _flattened(_buffer_of(argument), tensor)
            kind = terminator.operands[0].type
            result = memref.alloc(ir.MemRefType.get(kind.shape, kind.element_type), [], [])
            self.buffers[self.last.output] = _flattened(result, self.last.output)
            for tensor in self.workspace:
                self.buffers[tensor] = memref.alloc(flat_type(tensor), [], [])
            first()
            for mapping in (*before, *mappings):
                _launch(mapping, self.buffers)
            flags = dict.fromkeys(("restrict", "writable"), ir.UnitAttr.get())
            terminator.operands[0] = create("bufferization.to_tensor", kind, [result], **flags)
        rewriting.erase(*old)
        self.kernel.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()

    def _by_default(self, task: Task, spec: GpuSpec) -> list[Mapping]:
        match classify(task):
            case MatrixWork() as work:
                choice = tilings.default_matrix_choice(work, spec, tf32=False)
                return self.with_combining(tilings.tiled(work, choice, tf32=False))
            case RowWork() as work:
                return [tilings.default_rows(work, spec)]
        return [plain(task)]


def plain(task: Task) -> Mapping:
    return map_elements(task, DEFAULT_THREADS, task.full_width)


def flat_type(tensor: Tensor) -> ir.Type:
    return ir.MemRefType.get([tensor.size], stored_type(tensor.dtype))


def _buffer_of(value: ir.Value) -> ir.Value:
    kind = ir.MemRefType.get(value.type.shape, value.type.element_type)
    return create("bufferization.to_buffer", kind, [value], read_only=ir.UnitAttr.get())


def _flattened(buffer: ir.Value, tensor: Tensor) -> ir.Value:
    kind = ir.MemRefType.get([tensor.size], buffer.type.element_type)
    if buffer.type != kind:
        buffer = memref.reinterpret_cast(kind, buffer, [], [], [], [0], [tensor.size], [1])
    if kind == flat_type(tensor):
        return buffer
    # An i1 takes a byte in memory but a bit in a vector, so wide accesses need it as i8.
    return create("builtin.unrealized_conversion_cast", flat_type(tensor), [buffer])


def _launch(mapping: Mapping, buffers: dict[Tensor, ir.Value]) -> None:
    word = builder.element_type("i32")
    placeholder = builder.constant(word, 0)
    launch = gpu.LaunchOp((mapping.blocks, 1, 1), (mapping.threads, 1, 1), None, placeholder)
    launch.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()
    with ir.InsertionPoint(body(launch)):
        thread = Thread(mapping, buffers)
        mapping.emit(thread)
        gpu.terminator()
    placeholder.owner.attributes["value"] = ir.IntegerAttr.get(word, thread.shared_bytes)
