"""The CPU as a `Target`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_mlir import ir

from mlirpipe.cpu.lowering import codegen
from mlirpipe.cpu.lowering import passes as lowering
from mlirpipe.cpu.machines.machine import CPU_HELP, NATIVE, host_model, machine_named
from mlirpipe.cpu.ops.vectorize import op as _registers_its_transform_op  # noqa: F401
from mlirpipe.cpu.schedules.default import CpuSchedule
from mlirpipe.errors import InputError
from mlirpipe.mlir.line_tables import site_lines
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.runtime.program.plan import CPU_ENTRY, Executor, KernelCode, Plan
from mlirpipe.schedule.target import kernel_forming_passes
from mlirpipe.sizes import parse


@dataclass(frozen=True)
class CpuTarget:
    cpu: str = NATIVE
    name = device = "cpu"
    is_estimated = False
    data_sheet = None

    @property
    def features(self) -> tuple[str, ...]:
        return machine_named(self.cpu).features

    @property
    def identity(self) -> str:
        return repr(machine_named(self.cpu))

    @property
    def hardware(self) -> str:
        return host_model()

    def pipeline(self) -> Pipeline:
        has_bf16 = machine_named(self.cpu).dots("bf16")
        kernels = kernel_forming_passes(
            True, "bytes-and-bf16" if has_bf16 else "bytes", attention_gradients=True
        )
        return Pipeline(kernels, CpuSchedule(self.cpu), lowering.LowerForCpu())

    def generate(self, lowered: ir.Module) -> Callable[[], KernelCode]:
        kernel, machine = lowering.the_kernel(lowered), machine_named(self.cpu)
        lowering.add_entry(kernel, CPU_ENTRY, machine)
        text = codegen.to_llvm_ir(lowered, machine, site_lines(kernel))
        code = KernelCode(
            b"",
            features=machine.extras_in(text),
            checks=tuple(message.value for message in kernel.attributes[lowering.CHECKS]),
            workspace_bytes=tuple(parse(kernel.attributes[lowering.WORKSPACE].value)),
            phases=tuple(kernel.attributes[lowering.PHASES]),
            thread_scratch_bytes=parse(kernel.attributes[lowering.SCRATCH].value),
        )
        return lambda: replace(code, code=codegen.object_code(text, machine))

    def emit(self, lowered: ir.Module, kind: str) -> str:
        if kind not in ("llvm", "asm"):
            raise InputError(f"the CPU target has no stage '{kind}'")
        machine = machine_named(self.cpu)
        finish = codegen.optimized_ir if kind == "llvm" else codegen.assembly
        return finish(codegen.to_llvm_ir(lowered, machine), machine)

    def executor(self, plan: Plan) -> Executor:
        # The executor needs torch, which `mlirpipe-opt` starts without.
        from mlirpipe.runtime.torch.executor import CpuExecutor

        return CpuExecutor(plan)

    def estimate(self, plan: Plan, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[float]:
        return self.executor(plan).time_steps(inputs, outputs)


@register_pass("mlirpipe-to-cpu", anchor="builtin.module")
@dataclass(frozen=True)
class ToCpu:
    """The whole CPU pipeline: from linalg on tensors to the LLVM dialect."""

    cpu: str = field(default=NATIVE, metadata={"help": CPU_HELP})

    def pipeline(self) -> Pipeline:
        return CpuTarget(self.cpu).pipeline()
