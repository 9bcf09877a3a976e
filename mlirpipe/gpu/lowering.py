"""From `gpu.launch` to `gpu.module`, and from there to the NVVM dialect."""

import re
from dataclasses import dataclass, field

from torch_mlir import ir
from torch_mlir.dialects import arith, gpu, memref

from mlirpipe.gpu.launches import map_elements_op
from mlirpipe.gpu.mapping.runs import VECTOR_BYTES
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, run_upstream, walk
from mlirpipe.passes import bufferize
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.runtime.gpu.specs import spec_of

_TO_NVVM = (
    "convert-nvgpu-to-nvvm",
    "expand-strided-metadata",
    "lower-affine",
    "convert-vector-to-llvm",
    "convert-scf-to-cf",
    "convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv}",
    "convert-math-to-llvm",
    "convert-nvvm-to-llvm",
    "reconcile-unrealized-casts",
)


@register_pass("mlirpipe-gpu-lower", anchor="builtin.module")
@dataclass(frozen=True)
class LowerForGpu:
    """Bufferise, and move the launches of each kernel into a `gpu.module` of its own.

    A kernel that no schedule has handled gets a thread for each element of its result. One with
    no index expression, such as a scatter, runs its loops on a single thread.
    """

    arch: str = field(default="sm_80", metadata={"help": "the GPU architecture"})

    def __post_init__(self) -> None:
        spec_of(self.arch)

    def run(self, module: ir.OpView) -> None:
        kernels = [k for k in functions.kernels(module) if attrs.CONSTANT not in k.attributes]
        for kernel in kernels:
            if attrs.OPAQUE not in kernel.attributes and not walk(kernel, "memref.alloc"):
                with kernel.location:
                    map_elements_op(kernel)
        _outline(module)
        bufferize.bufferize(module)
        for kernel in functions.kernels(module):
            if attrs.OPAQUE in kernel.attributes and attrs.CONSTANT not in kernel.attributes:
                _run_on_one_thread(kernel)
        _outline(module)
        run_upstream(module, f"nvvm-attach-target{{chip={self.arch}}}")


def _run_on_one_thread(kernel: ir.Operation) -> None:
    *ops, terminator = (op.operation for op in body(kernel).operations)
    with ir.InsertionPoint(terminator), kernel.location:
        block = body(gpu.LaunchOp((1, 1, 1), (1, 1, 1)))
        for op in ops:
            if op.name != "memref.alloc" or len(op.operands) > 0:
                block.append(op)
        gpu.terminator(ip=ir.InsertionPoint(block))


def _outline(module: ir.OpView) -> None:
    hosts = [function for function in functions.functions(module) if walk(function, "gpu.launch")]
    if not hosts:
        return
    for function in hosts:
        name = re.sub(r"\W", "_", builder.name_of(function), flags=re.ASCII)
        for number, launch in enumerate(walk(function, "gpu.launch")):
            launch.attributes["function"] = ir.FlatSymbolRefAttr.get(f"{name}_launch{number}")
    run_upstream(module, "gpu-launch-sink-index-computations", "gpu-kernel-outlining")
    symbols = ir.SymbolTable(module.operation)
    for function in hosts:
        _gather_modules(walk(function, "gpu.launch_func"), symbols)


def _gather_modules(launches: list[ir.Operation], symbols: ir.SymbolTable) -> None:
    names = [launch.attributes["kernel"].value for launch in launches]
    for launch, (home, entry) in zip(launches, names, strict=True):
        if home == names[0][0]:
            continue
        for op in list(body(symbols[home]).operations):
            body(symbols[names[0][0]]).append(op)
        symbols.erase(symbols[home])
        launch.attributes["kernel"] = ir.SymbolRefAttr.get([names[0][0], entry])


def report_checks_in_status(function: ir.Operation, messages: list[str]) -> None:
    """Give a `gpu.func` with assertions one more argument, where a failed one puts its number.

    A failed `cf.assert` would trap, and that ends the process's whole CUDA context.
    """
    assertions = walk(function, "cf.assert")
    if not assertions:
        return
    word = builder.element_type("i32")
    status = body(function).add_argument(ir.MemRefType.get([1], word), function.location)
    inputs = [*function.attributes["function_type"].value.inputs, status.type]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, []))
    for assertion in assertions:
        message = assertion.attributes["msg"].value
        if message not in messages:
            messages.append(message)
        with (
            ir.InsertionPoint(assertion),
            assertion.location,
            builder.only_if(builder.binary("arith.xori", assertion.operands[0], 1)),
        ):
            number = builder.constant(word, messages.index(message) + 1)
            memref.atomic_rmw(arith.AtomicRMWKind.maxs, number, status, [builder.index_constant(0)])
        assertion.erase()


def lower_to_nvvm(module: ir.Operation) -> None:
    """Lower each `gpu.module` in `module`, whose pointers the launcher has checked."""
    run_upstream(module, f"gpu.module({','.join(_TO_NVVM)})")
    for function in walk(module, "llvm.func"):
        if "nvvm.kernel" not in function.attributes:
            continue
        promises = {
            "llvm.align": builder.integer_attribute(VECTOR_BYTES),
            "llvm.noalias": ir.UnitAttr.get(),
        }
        count = len(body(function).arguments)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(promises)] * count)
    for variable in walk(module, "llvm.mlir.global"):
        if builder.name_of(variable).startswith("__dynamic_shmem"):
            # Upstream makes it internal, which LLVM turns into a static array of one byte.
            variable.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>")
            variable.attributes["alignment"] = builder.integer_attribute(128)
