"""From scheduled kernels to `gpu.module` and `gpu.launch_func`."""

import itertools
import re
from dataclasses import dataclass, field

from torch_mlir import ir

from mlirpipe.gpu.architecture import ARCH_HELP, architecture_of, check_architecture
from mlirpipe.gpu.launches import DEFAULT_THREADS, PERSISTENT, Host
from mlirpipe.gpu.lowering.block_work import refuse_leftover_loops
from mlirpipe.gpu.lowering.host_work import launch_everything, pass_addresses
from mlirpipe.gpu.lowering.miscompiles import refuse_miscompiles
from mlirpipe.gpu.mapping.elements import map_elements
from mlirpipe.gpu.updates import map_update, update_in
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, run_upstream, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.buffers.bufferize import bufferize_passes
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.runtime.gpu.specs import spec_of


@register_pass("mlirpipe-gpu-lower", anchor="builtin.module")
@dataclass(frozen=True)
class LowerForGpu:
    """Bufferise, and move the launches of each kernel into a `gpu.module` of its own.

    Whatever no schedule has mapped to blocks and threads gets a default mapping on the way.
    """

    arch: str = field(default="", metadata={"help": ARCH_HELP})

    def __post_init__(self) -> None:
        check_architecture(self.arch)

    def pipeline(self) -> Pipeline:
        return Pipeline(MapTensors(), bufferize_passes(MapLoops()), OutlineLaunches(self.arch))


@register_pass("mlirpipe-gpu-map-tensors", anchor="builtin.module")
@dataclass(frozen=True)
class MapTensors:
    """Give each kernel that is still linalg on tensors a thread for each element of its result.

    An update gets a thread for each few elements that it writes. A kernel that is tiled, but still
    on tensors, is tidied so that its tiles are written in place. What upstream's transforms are
    known to get wrong is an error.
    """

    def run(self, module: ir.OpView) -> None:
        for kernel in _device_kernels(module):
            refuse_miscompiles(kernel)
            is_open = not any(mark in kernel.attributes for mark in (attrs.OPAQUE, attrs.SCHEDULED))
            if update := update_in(kernel):
                with update.location:
                    map_update(kernel, update)
            elif is_open and functions.try_read(kernel):
                with kernel.location:
                    host = Host(kernel)
                    host.finish([map_elements(host.last, DEFAULT_THREADS, width=1)])
            elif any(op.name == "scf.forall" and op.results for op in body(kernel).operations):
                run_upstream(kernel, "canonicalize", "cse")


@register_pass("mlirpipe-gpu-map-loops", anchor="builtin.module")
@dataclass(frozen=True)
class MapLoops:
    """Launch the loops and linalg ops on buffers that a schedule has left outside any launch.

    An outermost parallel loop goes to blocks, and those inside it to threads. A kernel with no
    index expression, such as a sort, runs on a single thread.
    """

    def run(self, module: ir.OpView) -> None:
        for kernel in _device_kernels(module):
            launch_everything(kernel)
        for outlined in walk(module, "gpu.func"):
            refuse_leftover_loops(outlined)


@register_pass("mlirpipe-gpu-outline-launches", anchor="builtin.module")
@dataclass(frozen=True)
class OutlineLaunches:
    """Run `gpu-kernel-outlining`, with one `gpu.module` for each kernel, and attach the target."""

    arch: str = field(default="", metadata={"help": ARCH_HELP})

    def __post_init__(self) -> None:
        check_architecture(self.arch)

    def run(self, module: ir.OpView) -> None:
        arch = architecture_of(module, self.arch)
        hosts = [f for f in functions.functions(module) if walk(f, "gpu.launch")]
        for function in hosts:
            pass_addresses(function)
            name = re.sub(r"\W", "_", builder.name_of(function), flags=re.ASCII)
            for number, launch in enumerate(walk(function, "gpu.launch")):
                launch.attributes["function"] = ir.FlatSymbolRefAttr.get(f"{name}_launch{number}")
        marks = [[PERSISTENT in op.attributes for op in walk(f, "gpu.launch")] for f in hosts]
        for launch in walk(module, "gpu.launch"):
            if PERSISTENT in launch.attributes and not spec_of(arch).has_wgmma:
                raise LocatedError(f"wgmma and TMA need sm_90a, not {arch}", origin_of(launch))
        run_upstream(module, "gpu-launch-sink-index-computations", "gpu-kernel-outlining")
        symbols = ir.SymbolTable(module.operation)
        for function, are_persistent in zip(hosts, marks, strict=True):
            launches = walk(function, "gpu.launch_func")
            for launch in itertools.compress(launches, are_persistent):
                launch.attributes[PERSISTENT] = ir.UnitAttr.get()
            _gather_modules(launches, symbols)
        run_upstream(module, f"nvvm-attach-target{{chip={arch}}}")


def _device_kernels(module: ir.OpView) -> list[ir.Operation]:
    """The kernels that run on the GPU. The others prepare weights while compiling."""
    return [k for k in functions.kernels(module) if attrs.CONSTANT not in k.attributes]


def _gather_modules(launches: list[ir.Operation], symbols: ir.SymbolTable) -> None:
    names = [launch.attributes["kernel"].value for launch in launches]
    first = symbols[names[0][0]]
    for launch, (home, entry) in zip(launches, names, strict=True):
        if home == names[0][0]:
            continue
        present = {builder.name_of(op) for op in body(first).operations}
        for op in list(body(symbols[home]).operations):
            if builder.name_of(op) not in present:  # Each module has a copy of a global.
                body(first).append(op)
        symbols.erase(symbols[home])
        launch.attributes["kernel"] = ir.SymbolRefAttr.get([names[0][0], entry])
