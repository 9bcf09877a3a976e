"""From scheduled kernels to the LLVM dialect."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import cf, func, llvm, memref

from mlirpipe.cpu.lowering import threads
from mlirpipe.cpu.lowering.float_ops import OEQ, bitcast
from mlirpipe.cpu.lowering.limits import compare_with_limits
from mlirpipe.cpu.lowering.vector_math import approximate_math
from mlirpipe.cpu.lowering.vectorize_rest import VectorizeRest
from mlirpipe.cpu.machines import dots
from mlirpipe.cpu.machines.machine import NATIVE, Machine, machine_named
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, scalar, signatures
from mlirpipe.index_ir.index import HIGHEST
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.symbols import enclosing_function, size_arguments
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.buffers import bufferize
from mlirpipe.passes.buffers.pass_by_address import address_of, allocate, view_of
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.schedule.target import target_of
from mlirpipe.sizes import Size, value_of

WORKSPACE, SCRATCH, CHECKS = "mlirpipe.workspace", "mlirpipe.scratch", "mlirpipe.checks"
PHASES = "mlirpipe.phases"
_SIZES = "mlirpipe.sizes"
"""On a lowered kernel: how many of its last arguments are sizes."""

_FLOAT_ARITHMETIC = (
    *("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "arith.remf", "arith.negf"),
    *("arith.maximumf", "arith.minimumf", "arith.maxnumf", "arith.minnumf"),
    *("math.fma", "vector.fma", "vector.reduction"),
)
_TO_LLVM = (
    "scf-forall-to-for",
    "func.func(lower-vector-multi-reduction,lower-vector-mask)",
    "convert-vector-to-scf{full-unroll}",
    "expand-strided-metadata",
    "lower-affine",
    "math-extend-to-supported-types{extra-types=f32,f64 target-type=f32}",
    "arith-expand{include-bf16}",
    "convert-math-to-llvm{approximate-log1p=false}",
    "convert-math-to-libm",
    "convert-scf-to-cf",
    "convert-vector-to-llvm",
    "convert-func-to-llvm{use-bare-ptr-memref-call-conv}",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)


@register_pass("mlirpipe-cpu-lower", anchor="builtin.module")
@dataclass(frozen=True)
class LowerForCpu:
    """Bufferise, share loops among threads, expand math functions, and go to the LLVM dialect.

    A kernel then takes a pointer for each operand, result and workspace buffer, a status word,
    its thread's scratch memory, the number of a phase, the start and end of the iterations to do,
    and its run-time sizes. Any other function takes a pointer for each tensor
    operand and result and then its sizes, and runs its kernels on the calling thread.
    """

    def pipeline(self) -> Pipeline:
        return Pipeline(
            bufferize.bufferize_passes(VectorizeRest()),
            ExpandMath(),
            ShareWork(),
            _TO_LLVM,
            CheckLowered(),
        )


@register_pass("mlirpipe-cpu-expand-math", anchor="builtin.module")
@dataclass(frozen=True)
class ExpandMath:
    """Expand math functions into vector code, and compute 16-bit floats in f32, as eager does."""

    def run(self, module: ir.OpView) -> None:
        approximate_math(module)
        compare_with_limits(module)
        _narrow_to_half_through_f32(module)
        _compute_bf16_in_f32(module)
        machine = machine_named(target_of(module) or NATIVE)
        _round_to_bf16(module, next(iter(machine.dots("bf16")), None))
        if not machine.has_fma:
            _multiply_then_add(module)


@register_pass("mlirpipe-cpu-share-work", anchor="builtin.module")
@dataclass(frozen=True)
class ShareWork:
    """Give kernels their workspace and status word as arguments, and cut them into phases.

    A phase is an outermost loop. A call does some of its iterations and returns how many it has.
    Buffers that are still allocated afterwards are freed after their last use.
    """

    def run(self, module: ir.OpView) -> None:
        calls = functions.calls_by_callee(module)
        for kernel in functions.kernels(module):
            _lower_kernel(kernel, calls[builder.name_of(kernel)])
        for function in functions.entry_points(module):
            if "arg_attrs" in function.attributes:
                del function.attributes["arg_attrs"]  # LLVM would warn of each weight's marks.
        if walk(module, "memref.alloc"):
            Pipeline("buffer-deallocation-pipeline,convert-bufferization-to-memref").run(module)


@register_pass("mlirpipe-cpu-check-lowered", anchor="builtin.module")
@dataclass(frozen=True)
class CheckLowered:
    """Fail at the first op that is not of the LLVM dialect."""

    def run(self, module: ir.OpView) -> None:
        for op in walk(module)[1:]:
            if not op.name.startswith("llvm."):
                raise LocatedError(f"'{op.name}' could not be lowered for the CPU", origin_of(op))


def _multiply_then_add(module: ir.OpView) -> None:
    """With no FMA instruction, LLVM would call the C library for each lane."""
    for op in walk(module, "math.fma"):
        with ir.InsertionPoint(op), op.location:
            left, right, addend = op.operands
            product = builder.binary("arith.mulf", left, right)
            op.result.replace_all_uses_with(builder.binary("arith.addf", product, addend))
        op.erase()


def _narrow_to_half_through_f32(module: ir.OpView) -> None:
    """As eager does. Doing it at once would call a helper that only a C compiler provides."""
    for op in walk(module, "arith.truncf", "arith.sitofp", "arith.uitofp"):
        source, result = op.operands[0].type, op.result.type
        single = builder.like(result, "f32")
        if source != single and result in (
            builder.like(result, "f16"),
            builder.like(result, "bf16"),
        ):
            with ir.InsertionPoint(op), op.location:
                wide = builder.create(op.name, single, [op.operands[0]])
                op.result.replace_all_uses_with(builder.create("arith.truncf", result, [wide]))
            op.erase()


def _compute_bf16_in_f32(module: ir.OpView) -> None:
    """LLVM would do the same, but round each lane with a call."""

    def is_bf16(kind: ir.Type) -> bool:
        return isinstance(getattr(kind, "element_type", kind), ir.BF16Type)

    def widened(value: ir.Value) -> ir.Value:
        return builder.create("arith.extf", builder.like(value.type, "f32"), [value])

    for op in walk(module, *_FLOAT_ARITHMETIC):
        if not is_bf16(op.result.type):
            continue
        with ir.InsertionPoint(op), op.location:
            attributes = {name: op.attributes[name] for name in op.attributes}
            single = builder.like(op.result.type, "f32")
            wide = builder.create(op.name, single, list(map(widened, op.operands)), **attributes)
            op.result.replace_all_uses_with(builder.create("arith.truncf", op.result.type, [wide]))
        op.erase()


def _round_to_bf16(module: ir.OpView, dot: dots.Dot | None) -> None:
    """Upstream picks NaN last, among vectors of bf16, which LLVM then does one lane at a time."""
    for op in walk(module, "arith.truncf"):
        (value,), kind = op.operands, op.result.type
        if kind != builder.like(kind, "bf16"):
            continue
        with ir.InsertionPoint(op), op.location:
            may_flush = attrs.FLUSHES in enclosing_function(op).attributes
            quick = dots.rounded_to_bf16(dot, value) if dot and may_flush else None
            op.result.replace_all_uses_with(quick or _upper_halves(value))
        op.erase()


def _upper_halves(value: ir.Value) -> ir.Value:
    """Of the bits of f32, rounded to the nearest even, as bf16."""
    is_number = builder.compare("arith.cmpf", OEQ, value, value)
    bits = bitcast(builder.select(is_number, value, builder.constant(value.type, math.nan)), "i32")
    is_odd = builder.binary("arith.andi", builder.binary("arith.shrui", bits, 16), 1)
    bits = builder.binary("arith.addi", builder.binary("arith.addi", bits, 0x7FFF), is_odd)
    high = builder.binary("arith.shrui", bits, 16)
    return bitcast(builder.create("arith.trunci", builder.like(high.type, "i16"), [high]), "bf16")


def _lower_kernel(kernel: ir.Operation, calls: list[ir.Operation]) -> None:
    workspace = bufferize.pass_in_workspace(kernel)
    checks = bufferize.report_checks(kernel)
    added = [_bytes_type(1), *[ir.IndexType.get()] * len(threads.Share._fields)]
    scratch, *share = signatures.append_arguments(kernel, added)
    scratch_bytes = threads.place_in_scratch(kernel, scratch)
    phases = threads.share_work(kernel, threads.Share(*share))
    kernel.attributes[PHASES] = ir.DenseI64ArrayAttr.get(phases)
    sizes = len(size_arguments(kernel))
    kernel.attributes[WORKSPACE] = ir.StringAttr.get(str([each.nbytes for each in workspace]))
    kernel.attributes[SCRATCH] = ir.StringAttr.get(str(scratch_bytes))
    kernel.attributes[CHECKS] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, checks)))
    kernel.attributes[_SIZES] = builder.integer_attribute(sizes)
    for call in calls:
        with ir.InsertionPoint(call), call.location:
            _call_on_one_thread(call, kernel, workspace, scratch_bytes, checks)
    # What a kernel writes is memory of its own.
    apart, plain = ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()}), ir.DictAttr.get({})
    others = len(share) + sizes
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get(
        [apart] * (len(body(kernel).arguments) - others) + [plain] * others
    )


def _bytes_type(size: Size) -> ir.Type:
    return ir.MemRefType.get(builder.static_part([size]), builder.element_type("i8"))


def _call_on_one_thread(
    call: ir.Operation,
    kernel: ir.Operation,
    workspace: list[bufferize.Allocation],
    scratch_bytes: Size,
    checks: list[str],
) -> None:
    i32, (operands, sizes) = builder.element_type("i32"), signatures.split_operands(call, kernel)
    reader = bufferize.size_reader(enclosing_function(call))
    values = as_sizes(list(map(reader.index, sizes)))

    def allocated(shape: list[Size], dtype: str) -> ir.Value:
        kind = ir.MemRefType.get(builder.static_part(shape), builder.element_type(dtype))
        return address_of(allocate(kind, [value_of(size, values) for size in shape]))

    buffers, status = [allocated(*each) for each in workspace], allocated([], "i32")
    memref.store(builder.constant(i32, 0), status, [])
    scratch = view_of(allocated([scratch_bytes + 1], "i8"), _bytes_type(1), [1])
    for phase in range(len(kernel.attributes[PHASES])):
        added = [*buffers, status, scratch, *map(builder.index_constant, (phase, 0, HIGHEST))]
        func.CallOp([ir.IndexType.get()], builder.name_of(kernel), [*operands, *added, *sizes])
    for code, message in enumerate(checks, start=1):
        cf.assert_(builder.compare("arith.cmpi", scalar.NE, memref.load(status, []), code), message)
    call.erase()


def the_kernel(lowered: ir.Module) -> ir.Operation:
    (kernel,) = (op for op in walk(lowered, "llvm.func") if attrs.KERNEL in op.attributes)
    return kernel


def add_entry(kernel: ir.Operation, name: str, machine: Machine) -> None:
    """Add the runtime's entry point, which finds the kernel's pointers and sizes in a table."""
    pointer, i64 = llvm.PointerType.get(), builder.element_type("i64")
    signature = ir.TypeAttr.get(ir.Type.parse("!llvm.func<i64 (ptr, ptr, i64, i64, i64)>"))
    entry = llvm.LLVMFuncOp(name, signature, ip=ir.InsertionPoint(body(kernel.parent)))
    block = entry.regions[0].blocks.append(pointer, pointer, i64, i64, i64)
    table, *others = block.arguments
    with ir.InsertionPoint(block):
        count, sizes = len(body(kernel).arguments) - len(others), kernel.attributes[_SIZES].value
        cells = [llvm.getelementptr(pointer, table, [], [n], pointer, None) for n in range(count)]
        operands = [llvm.load(pointer, cell) for cell in cells[: count - sizes]] + others
        operands += [llvm.load(i64, cell) for cell in cells[count - sizes :]]
        flushing = machine.instructions.flushing_denormals
        with flushing() if attrs.FLUSHES in kernel.attributes else nullcontext():
            count = llvm.call(i64, operands, [], [], callee=builder.name_of(kernel))
        llvm.return_(arg=count)
    if attrs.FLUSHES in kernel.attributes:
        # Inlined, its arithmetic could move past the changes of mode.
        kernel.attributes["no_inline"] = ir.UnitAttr.get()
    kernel.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
