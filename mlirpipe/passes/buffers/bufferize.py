"""The part of lowering that targets share: kernels on buffers that their caller provides."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import bufferization, linalg, memref

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, scalar, signatures, updates
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.signatures import append_arguments
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, run_upstream, walk
from mlirpipe.passes.buffers.pass_by_address import PassByAddress, as_address, view_of
from mlirpipe.passes.buffers.scatter import expand_scatters
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.sizes import Size, largest


def bufferize_passes(*on_buffers: Any) -> Pipeline:
    """Turn tensors into memrefs, results into arguments, and leftover linalg ops into loops.

    The stages `on_buffers` see those ops before that.
    """
    return Pipeline(
        PrepareBuffers(),
        "eliminate-empty-tensors",
        "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops"
        " function-boundary-type-conversion=identity-layout-map}",
        "canonicalize",
        PassByAddress(),
        "buffer-results-to-out-params{hoist-static-allocs modify-public-functions}",
        on_buffers,
        LinalgToLoops(),
    )


@register_pass("mlirpipe-prepare-buffers", anchor="builtin.module")
@dataclass(frozen=True)
class PrepareBuffers:
    """Mark tensor arguments as read-only, and keep upstream's bufferisation from losing values."""

    def run(self, module: ir.OpView) -> None:
        _prepare(module)


@register_pass("mlirpipe-linalg-to-loops", anchor="builtin.module")
@dataclass(frozen=True)
class LinalgToLoops:
    """Turn linalg ops and copies on buffers into loops, and clamp an opaque kernel's indices."""

    def run(self, module: ir.OpView) -> None:
        copy_with_linalg(module)
        run_upstream(module, "convert-linalg-to-loops")
        for kernel in functions.kernels(module):
            if attrs.OPAQUE in kernel.attributes:
                run_upstream(kernel, "buffer-hoisting", "buffer-loop-hoisting")
                _clamp_accesses(kernel)


def copy_with_linalg(root: ir.OpView | ir.Operation) -> None:
    """A strided `memref.copy` would call a runtime library that is not there."""
    for copy in walk(root, "memref.copy"):
        with ir.InsertionPoint(copy), copy.location:
            linalg.copy(copy.operands[0], outs=[copy.operands[1]])
        copy.erase()


def _prepare(module: ir.OpView) -> None:
    for op in [op.operation for op in body(module).operations]:
        if (
            op.name == "transform.named_sequence"
            or "transform.with_named_sequence" in op.attributes
        ):
            op.erase()  # A schedule that came in the same file has been applied by now.
    for function in functions.functions(module):
        updated = updates.updated_arguments(function).values()
        for position, argument in enumerate(body(function).arguments):
            if isinstance(argument.type, ir.RankedTensorType) and position not in updated:
                read_only = {"bufferization.writable": ir.BoolAttr.get(False)}
                signatures.mark_argument(function, position, read_only)
    for end in walk(module, "func.return"):
        _return_each_tensor_once(end)
    for op in walk(module, "linalg.generic"):
        _keep_unwritten_elements(op)
    for kernel in functions.kernels(module):
        if attrs.OPAQUE in kernel.attributes:
            run_upstream(kernel, "lower-affine")
            for loop in walk(kernel, "scf.for"):
                _carry_in_place(loop)
    expand_scatters(module)


def _return_each_tensor_once(end: ir.Operation) -> None:
    """Upstream crashes when it makes two arguments of one allocation."""
    returned = list(end.operands)
    for position, value in enumerate(returned):
        if isinstance(value.type, ir.RankedTensorType) and value in returned[:position]:
            with ir.InsertionPoint(end), end.location:
                end.operands[position] = bufferization.AllocTensorOp(
                    value.type, [], copy=value
                ).result


def _keep_unwritten_elements(op: ir.Operation) -> None:
    """Upstream drops an init that the body does not read, even if it is written only in part."""
    block, maps = body(op), list(linalg.get_indexing_maps(op))
    terminator = block.operations[len(block.operations) - 1]
    first = len(maps) - len(op.results)
    for slot, (mapping, old) in enumerate(list(zip(maps, block.arguments, strict=True))[first:]):
        if mapping.value.is_projected_permutation:
            continue
        with ir.InsertionPoint(terminator), op.location:
            choice = [
                builder.constant(builder.element_type("i1"), 1),
                terminator.operands[slot],
                old,
            ]
            terminator.operands[slot] = builder.create("arith.select", old.type, choice)


def _carry_in_place(loop: ir.Operation) -> None:
    """Copy each new tensor over the old one, so that no iteration has to allocate."""
    block = body(loop)
    terminator = block.operations[len(block.operations) - 1]
    for slot, old in enumerate(list(block.arguments)[1:]):
        if isinstance(old.type, ir.RankedTensorType) and old.type.has_static_shape:
            with ir.InsertionPoint(terminator), loop.location:
                terminator.operands[slot] = linalg.copy(terminator.operands[slot], outs=[old])


def _clamp_accesses(kernel: ir.Operation) -> None:
    """Nothing is known of the indices in an opaque kernel, and a failed check does not stop it."""
    for access in walk(kernel, "memref.load", "memref.store"):
        first = 1 if access.name == "memref.load" else 2
        buffer = access.operands[first - 1]
        with ir.InsertionPoint(access), access.location:
            for dim in range(buffer.type.rank):
                last = builder.binary(
                    "arith.subi", memref.dim(buffer, builder.index_constant(dim)), 1
                )
                access.operands[first + dim] = builder.binary(
                    "arith.minui", access.operands[first + dim], last
                )


class Allocation(NamedTuple):
    """A buffer whose shape follows from the sizes of its function."""

    shape: list[Size]
    dtype: str

    @classmethod
    def of(cls, buffer: ir.Value, reader: Reader) -> "Allocation | None":
        try:
            shape = as_sizes([reader.size(buffer, dim) for dim in range(buffer.type.rank)])
        except UnreadableError:
            return None
        return cls(shape, attrs.dtype_of(buffer.type.element_type))

    @property
    def nbytes(self) -> Size:
        """Its size. Even an empty buffer needs memory for the element that clamped indices read."""
        return math.prod(largest(1, size) for size in self.shape) * BYTES[self.dtype]


def nbytes(buffer: ir.Type) -> int:
    return math.prod(buffer.shape) * BYTES[attrs.dtype_of(buffer.element_type)]


def size_reader(function: ir.Operation) -> Reader:
    reader = Reader()
    reader.bind_sizes(function)
    return reader


def pass_in_workspace(kernel: ir.Operation) -> list[Allocation]:
    """Make each buffer that the kernel allocates outside loops an argument."""
    ops, reader = [op.operation for op in body(kernel).operations], size_reader(kernel)
    allocations = [op for op in ops if op.name == "memref.alloc"]
    known = [(op, found) for op in allocations if (found := Allocation.of(op.result, reader))]
    added = append_arguments(kernel, [as_address(op.result.type) for op, _ in known])
    for (op, found), argument in zip(known, added, strict=True):
        with ir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(view_of(argument, op.result.type, found.shape))
        op.erase()
    return [found for _, found in known]


def report_checks(kernel: ir.Operation) -> list[str]:
    """Add the status word as an argument, which failed asserts set. Returns their messages."""
    i32 = builder.element_type("i32")
    (status,) = append_arguments(kernel, [ir.MemRefType.get([], i32)])
    codes: dict[str, int] = {}
    for check in walk(kernel, "cf.assert"):
        code = codes.setdefault(check.attributes["msg"].value, len(codes) + 1)
        with ir.InsertionPoint(check), check.location:
            failed = builder.compare("arith.cmpi", scalar.EQ, check.operands[0], 0)
            with builder.only_if(failed):
                memref.store(builder.constant(i32, code), status, [])
        check.erase()
    return list(codes)
