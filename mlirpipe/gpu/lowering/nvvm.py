"""From `gpu.module` to the NVVM and LLVM dialects."""

import math
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith, llvm, memref

from mlirpipe.gpu.lowering.launch_buffers import replace
from mlirpipe.gpu.mapping.runs import VECTOR_BYTES
from mlirpipe.gpu.tensor_maps import is_tensor_map
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.runtime.gpu.specs import REGISTERS_PER_MULTIPROCESSOR

_STATUS = "mlirpipe_status"
"""A global that is never defined: it stands for the status word that the launcher passes."""
_SHARED_ALIGNMENT = 1024
"""What TMA's widest swizzle needs."""
_TENSOR_MAP = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64, nvvm.grid_constant}"
_BUFFER = f"{{llvm.align = {VECTOR_BYTES}, llvm.noalias}}"
_TO_NVVM = (
    "convert-nvgpu-to-nvvm",
    "convert-vector-to-scf{full-unroll}",
    "expand-strided-metadata",
    "lower-affine",
    "convert-vector-to-llvm",
    "convert-scf-to-cf",
    "convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv}",
    "convert-math-to-llvm",
    "convert-nvvm-to-llvm",
    "reconcile-unrealized-casts",
)


@register_pass("mlirpipe-gpu-to-nvvm", anchor="builtin.module")
@dataclass(frozen=True)
class LowerToNvvm:
    """Lower each `gpu.module` to the NVVM and LLVM dialects. `--emit` and `compile` run this."""

    def pipeline(self) -> Pipeline:
        return Pipeline(
            ReportChecks(), RoundSquareRoots(), f"gpu.module({','.join(_TO_NVVM)})", MarkPointers()
        )


@register_pass("mlirpipe-gpu-report-checks", anchor="builtin.module")
@dataclass(frozen=True)
class ReportChecks:
    """Make a failed `cf.assert` write its number to a status word, which each launch is given."""

    def run(self, module: ir.OpView) -> None:
        reporting = set()
        for device_module in walk(module, "gpu.module"):
            messages = check_messages(device_module)
            for function in walk(device_module, "gpu.func") if messages else ():
                if walk(function, "cf.assert"):
                    _report_in_status(function, messages)
                    reporting.add((builder.name_of(device_module), builder.name_of(function)))
        if reporting:
            place = ir.InsertionPoint.at_block_begin(body(module))
            memref.global_(_STATUS, _status_type(), sym_visibility="private", ip=place)
        for launch in walk(module, "gpu.launch_func"):
            if tuple(launch.attributes["kernel"].value) in reporting:
                _pass_status(launch)


@register_pass("mlirpipe-gpu-round-sqrt", anchor="builtin.module")
@dataclass(frozen=True)
class RoundSquareRoots:
    """Make `math.sqrt` LLVM's, which is rounded as eager's is. libdevice's would be approximate."""

    def run(self, module: ir.OpView) -> None:
        for op in (op for each in walk(module, "gpu.module") for op in walk(each, "math.sqrt")):
            kind = op.result.type
            if not isinstance(kind, ir.VectorType) or kind.rank == 1:
                with ir.InsertionPoint(op), op.location:
                    # By name, since `convert-gpu-to-nvvm` refuses the op `llvm.intr.sqrt`.
                    replace(op, llvm.call_intrinsic(kind, "llvm.sqrt", list(op.operands), [], []))


@register_pass("mlirpipe-gpu-mark-pointers", anchor="builtin.module")
@dataclass(frozen=True)
class MarkPointers:
    """Tell LLVM what the launcher ensures: aligned, distinct buffers, and dynamic shared memory."""

    def run(self, module: ir.OpView) -> None:
        launches = walk(module, "gpu.launch_func")
        operands = {op.attributes["kernel"].value[-1]: op.opview.kernelOperands for op in launches}
        for function in walk(module, "llvm.func"):
            if "nvvm.kernel" in function.attributes:
                _mark_parameters(function, list(operands.get(builder.name_of(function), ())))
        for variable in walk(module, "llvm.mlir.global"):
            if builder.name_of(variable).startswith("__dynamic_shmem"):
                # Upstream makes it internal, which LLVM turns into a static array of one byte.
                variable.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>")
                variable.attributes["alignment"] = builder.integer_attribute(_SHARED_ALIGNMENT)


def _mark_parameters(function: ir.Operation, given: list[ir.Value]) -> None:
    marks = []
    for position, parameter in enumerate(body(function).arguments):
        is_map = position < len(given) and is_tensor_map(given[position])
        marks.append(
            _TENSOR_MAP if is_map else _BUFFER if str(parameter.type) == "!llvm.ptr" else "{}"
        )
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.Attribute.parse, marks)))
    if walk(function, "nvvm.setmaxregister"):  # Without a count to start from, it is ignored.
        share = REGISTERS_PER_MULTIPROCESSOR // math.prod(function.attributes["nvvm.maxntid"])
        function.attributes["nvvm.maxnreg"] = ir.IntegerAttr.get(
            builder.element_type("i32"), share // 8 * 8
        )
    elif "nvvm.maxntid" in function.attributes:
        # Left to itself, the assembler spills a few registers so that more blocks fit.
        function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(builder.element_type("i32"), 1)


def check_messages(device_module: ir.Operation) -> list[str]:
    """The messages of a `gpu.module`'s assertions. In the status word they count from 1."""
    assertions = walk(device_module, "cf.assert")
    return list(dict.fromkeys(assertion.attributes["msg"].value for assertion in assertions))


def _status_type() -> ir.Type:
    return ir.MemRefType.get([1], builder.element_type("i32"))


def _pass_status(launch: ir.Operation) -> None:
    attributes = {name: launch.attributes[name] for name in launch.attributes}
    *others, arguments, stream = attributes["operandSegmentSizes"]
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([*others, arguments + 1, stream])
    with ir.InsertionPoint(launch), launch.location:
        operands = list(launch.operands)
        operands.insert(len(operands) - stream, memref.get_global(_status_type(), _STATUS))
        ir.Operation.create(launch.name, [], operands, attributes)
    launch.erase()


def _report_in_status(function: ir.Operation, messages: list[str]) -> None:
    """Give a `gpu.func` with assertions one more argument, where a failed one puts its number.

    A failed `cf.assert` would trap, and that ends the process's whole CUDA context.
    """
    word = builder.element_type("i32")
    status = body(function).add_argument(_status_type(), function.location)
    inputs = [*function.attributes["function_type"].value.inputs, status.type]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, []))
    for assertion in walk(function, "cf.assert"):
        message = assertion.attributes["msg"].value
        with (
            ir.InsertionPoint(assertion),
            assertion.location,
            builder.only_if(builder.binary("arith.xori", assertion.operands[0], 1)),
        ):
            number = builder.constant(word, messages.index(message) + 1)
            memref.atomic_rmw(arith.AtomicRMWKind.maxs, number, status, [builder.index_constant(0)])
        assertion.erase()
