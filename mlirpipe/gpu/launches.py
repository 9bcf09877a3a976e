"""Turns a whole kernel's linalg into `gpu.launch` ops, for work that is not tiled in steps.

The last launch computes the kernel's result. A reduction that cannot be part of that launch gets
one of its own before it, and a buffer.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from torch_mlir import ir
from torch_mlir.dialects import gpu

from mlirpipe.errors import CompileError
from mlirpipe.gpu import tilings
from mlirpipe.gpu.lowering.launch_buffers import place_buffers
from mlirpipe.gpu.mapping.attention import FusedAttention
from mlirpipe.gpu.mapping.contraction import MatrixWork, Tiled
from mlirpipe.gpu.mapping.elements import Task, map_elements
from mlirpipe.gpu.mapping.rows import RowWork
from mlirpipe.gpu.mapping.thread import Mapping, Thread, stored_type
from mlirpipe.gpu.work import classify, other_results, split_around_attention, split_into_launches
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, scalar
from mlirpipe.index_ir.expr import Expr, Load, find
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.index_ir.tensor import Graph, Tensor
from mlirpipe.index_ir.writer import as_type
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.builder import create
from mlirpipe.mlir.context import body
from mlirpipe.passes.buffers import pass_by_address
from mlirpipe.runtime.gpu.specs import GpuSpec, spec_of
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import Size, is_static

DEFAULT_THREADS = 128
PERSISTENT = "mlirpipe.persistent"
"""Marks a launch whose blocks loop over the tiles, so that the launcher may shrink its grid."""
_Work = TypeVar("_Work")
_SMALLEST_GPU = spec_of("sm_86")
"""Sets the sizes of the launches that have no knobs."""


@transform_op("map_attention", consumes=False)
def map_attention(
    kernel: ir.Operation,
    rows: int,
    keys: int,
    threads: int,
    stages: int = 2,
    splits: int = 1,
    longest_head: int = 0,
) -> None:
    """Give each GPU block `rows` queries, which meet `keys` keys at a time in an online softmax.

    `splits` blocks share the keys, which keeps a GPU busy when there are few queries. A head size
    that varies needs `longest_head`, which promises that it is at most that, and a multiple of 8.
    """
    host = Host(kernel)
    earlier, work = expected(split_around_attention(host.graph, longest_head), "attention")
    host.earlier, host.last = earlier, work.task
    choice = tilings.AttentionChoice(rows, keys, threads, stages, splits)
    host.finish(host.with_combining(tilings.attention(work, choice)))


def expected(work: _Work | None, what: str) -> _Work:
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
        self.shape = self.graph.results[0].shape
        self.origins = [origin for tensor in self.graph.computed() for origin in tensor.origins]
        self.workspace: list[Tensor] = []
        self.buffers: dict[Tensor, ir.Value] = {}

    def with_combining(self, tiled: Tiled | FusedAttention) -> list[Mapping]:
        if not tiled.partial_sums:
            return [tiled]
        self.workspace += tiled.partial_sums
        return [tiled, plain(tiled.combining)]

    def finish(
        self,
        mappings: Sequence[Mapping],
        first: Callable[[], None] = lambda: None,
        is_persistent: bool = False,
    ) -> None:
        """Launch the earlier tasks, then `mappings`. `first` emits a call before them all."""
        with self._rewriting():
            result = self._allocate(self.last.output, self.shape)
            self._launch_earlier(first)
            for mapping in mappings:
                launch(mapping, self.buffers, is_persistent)
            self.returns(as_tensor(result))
        self.kernel.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()

    @contextmanager
    def leaving_the_last(self) -> Iterator[tuple[Task, dict[Tensor, ir.Value]]]:
        """Launch the earlier tasks. The caller writes the last as linalg, from these tensors."""
        with self._rewriting():
            buffers = self._launch_earlier()
            stored = {t: Tensor(t.shape, t.dtype) for t in (task.output for task in self.earlier)}
            values = dict(zip(self.graph.arguments, body(self.kernel).arguments, strict=False))
            values |= {new: as_tensor(buffers[old]) for old, new in stored.items()}
            loads = [load for load in find(self.last.body, Load) if load.tensor in stored]
            changes: dict[Expr, Expr] = {x: stored[x.tensor].load(x.indices) for x in loads}
            yield replace(self.last, body=scalar.replace(self.last.body, changes)), values

    def returns(self, value: ir.Value, position: int = 0) -> None:
        operands = self._terminator.operands
        operands[position] = as_type(value, operands[position].type)

    @contextmanager
    def _rewriting(self) -> Iterator[None]:
        *old, self._terminator = (op.operation for op in body(self.kernel).operations)
        with ir.InsertionPoint(self._terminator):
            yield
        rewriting.erase(*old)

    def _allocate(self, tensor: Tensor, shape: Sequence[Size]) -> ir.Value:
        buffer = allocate(Tensor(shape, tensor.dtype))
        self.buffers[tensor] = flattened(buffer, tensor)
        return buffer

    def _launch_earlier(self, first: Callable[[], None] | None = None) -> dict[Tensor, ir.Value]:
        """Allocate the workspace, and launch every task but the last. Returns the workspace."""
        self.workspace[:0] = [task.output for task in self.earlier]
        before = [m for task in self.earlier for m in self._by_default(task, _SMALLEST_GPU)]
        for tensor, argument in zip(
            self.graph.arguments, body(self.kernel).arguments, strict=False
        ):
            if (before or first) and next(iter(argument.uses), None) is not None:
                self.buffers[tensor] = flattened(buffer_of(argument), tensor)
        others = other_results(self.graph)
        buffers = {t: self._allocate(t, t.shape) for t in dict.fromkeys(self.workspace + others)}
        for position, tensor in enumerate(others, 1):
            self.returns(as_tensor(buffers[tensor]), position)
        if first:
            first()
        for mapping in before:
            launch(mapping, self.buffers)
        return buffers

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


def allocate(tensor: Tensor) -> ir.Value:
    kind = ir.MemRefType.get(builder.static_part(tensor.shape), builder.element_type(tensor.dtype))
    return pass_by_address.allocate(kind, tensor.shape)


def as_tensor(buffer: ir.Value) -> ir.Value:
    kind = ir.RankedTensorType.get(buffer.type.shape, buffer.type.element_type)
    flags = dict.fromkeys(("restrict", "writable"), ir.UnitAttr.get())
    return create("bufferization.to_tensor", kind, [buffer], **flags)


def buffer_of(value: ir.Value) -> ir.Value:
    if getattr(value.owner, "name", "") == "bufferization.to_tensor":
        return value.owner.operands[0]
    kind = ir.MemRefType.get(value.type.shape, value.type.element_type)
    return create("bufferization.to_buffer", kind, [value], read_only=ir.UnitAttr.get())


def flattened(buffer: ir.Value, tensor: Tensor) -> ir.Value:
    shape, space = builder.static_part([tensor.size]), buffer.type.memory_space
    kind = ir.MemRefType.get(shape, buffer.type.element_type, None, space)
    buffer = pass_by_address.view_of(buffer, kind, [tensor.size])
    if tensor.dtype != "i1":
        return buffer
    # An i1 takes a byte in memory but a bit in a vector, so wide accesses need it as i8.
    kind = ir.MemRefType.get(shape, stored_type("i1"), None, space)
    return create("builtin.unrealized_conversion_cast", kind, [buffer])


def block_number(blocks: Size) -> ir.Value:
    return gpu.block_id("x", upper_bound=blocks if is_static(blocks) else None)


def launch(
    mapping: Mapping, buffers: dict[Tensor, ir.Value], is_persistent: bool = False
) -> ir.Operation:
    """Emit `mapping` as a `gpu.launch`. A persistent one gets only the blocks that fit at once."""
    op = gpu.LaunchOp((SizeEmitter().size(mapping.blocks), 1, 1), (mapping.threads, 1, 1))
    op.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()
    if is_persistent:
        op.attributes[PERSISTENT] = ir.UnitAttr.get()
    with ir.InsertionPoint(body(op)):
        number = block_number(mapping.blocks)
        thread = Thread(mapping.threads, copy.copy(buffers))
        thread.block = thread.bind(number, mapping.blocks)
        mapping.emit(thread)
        gpu.terminator()
    return place_buffers(op.operation)
