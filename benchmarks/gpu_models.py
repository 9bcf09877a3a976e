"""Compiles whole models for a GPU, assembles every kernel, and runs them in the emulator.

    python benchmarks/gpu_models.py [MODEL ...] [--arch sm_80 sm_90a] [--dtype float32 bfloat16]

Nothing runs on a GPU. The exit status is 1 if a model falls back, spills, has its `wgmma`
serialised, or is too far off.
"""

import copy
import itertools
import sys
from dataclasses import dataclass
from functools import lru_cache, partial

import models
import publishing
import torch
from timing import ERROR_LIMIT, largest_error

import mlirpipe
from mlirpipe.index_ir import structure
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.expr import outer_reductions
from mlirpipe.index_ir.index import extent
from mlirpipe.report.events import observed
from mlirpipe.runtime.gpu.executors import StepReport, Tensors, emulate_steps
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.plan import Plan


@dataclass
class Outcome:
    error: float
    """The largest relative L2 error of an output, against eager in f32."""
    limit: float
    tensor_core_share: float
    """Of the flops of matmuls, convolutions and attention."""
    steps: list[StepReport]

    @property
    def passes(self) -> bool:
        return self.error <= self.limit and not any(
            step.spill_bytes or step.is_serialized for step in self.steps
        )


@dataclass
class _Reporting:
    plan: Plan
    steps: list[StepReport]

    def run(self, inputs: Tensors, outputs: Tensors, sizes=()) -> None:
        for output in outputs:
            if not any(output is updated for updated in inputs):
                output.view(-1).view(torch.uint8).fill_(0xFF)
        self.steps += emulate_steps(self.plan, inputs, outputs, sizes=sizes)


def run_with_reports(compiled, args) -> tuple[object, list[StepReport]]:
    """Calls `compiled` in the emulator, with its outputs filled with NaN first."""
    steps: list[StepReport] = []
    arguments = Arguments.of(args, {})
    entry = observed(compiled._first.program, lambda plan: _Reporting(plan, steps))
    return entry.run(arguments.tensors, arguments.mutables), steps


def kernel_name(report: StepReport) -> str:
    """Without the number that its build for a range of sizes has."""
    return report.step.kernel.partition(".")[0]


def contraction_flops(kernel) -> int:
    return sum(
        2 * extent([*reduction.axes, *reduction.over])
        for stage in structure.stages(kernel._use.source.graph())
        for reduction in outer_reductions([stage.body])
        if contraction_of(stage, reduction)
    )


@torch.no_grad()
def check(case: models.Case, arch: str, dtype: torch.dtype) -> Outcome:
    exact = case.model(*case.args)
    model = copy.deepcopy(case.model).to(dtype)
    args = tuple(arg.to(dtype) if arg.is_floating_point() else arg for arg in case.args)
    is_exact = dtype == torch.float32
    limit = ERROR_LIMIT if is_exact else 2 * largest_error(model(*args), exact)
    compiled = mlirpipe.compile(model, args, target=arch, emulate=True, fallback=False)
    actual, steps = run_with_reports(compiled, args)
    flops = {kernel.name: contraction_flops(kernel) for kernel in compiled.kernels}
    on_cores = sum(flops[s.step.kernel] for s in steps if s.counts.mma_instructions)
    share = on_cores / sum(flops[s.step.kernel] for s in steps)
    return Outcome(largest_error(actual, exact), limit, share, steps)


def print_kernels(steps: list[StepReport]) -> None:
    for name, report in {report.step.kernel: report for report in steps}.items():
        counts = report.counts
        print(
            f"    {name:16} {report.estimated_seconds * 1e6:7.1f} us (estimate)"
            f" {report.registers:4} registers {report.spill_bytes:4} B spilled"
            f" {counts.sectors / counts.minimum_sectors:5.2f}x sectors"
            f" {counts.bank_conflicts / max(counts.shared_wavefronts, 1):4.0%} conflicts"
        )


def main() -> int:
    parser = publishing.command_line(__doc__)
    parser.add_argument("models", nargs="*", default=models.NAMES)
    parser.add_argument("--arch", nargs="+", default=["sm_80", "sm_90a"])
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--layers", type=int, help="a shallower version")
    parser.add_argument("--kernels", action="store_true", help="a line for each kernel")
    parser.add_argument("--resume", action="store_true", help="keep the results of earlier runs")
    flags = parser.parse_args()
    header = ["Model", "Target", "Type", "Error", "Limit", "On tensor cores", "Registers", "Spills"]
    table = publishing.Table("emulated", header, is_timed=False)
    failed = False
    kept, build = publishing.Kept("gpu-models", flags.resume), lru_cache(maxsize=1)(models.build)

    def figures(name: str, arch: str, dtype: str) -> tuple[bool, list[object]]:
        outcome = check(build(name, layers=flags.layers), arch, getattr(torch, dtype))
        if flags.kernels:
            print_kernels(outcome.steps)
        return outcome.passes, [
            f"{outcome.error:.1e}",
            f"{outcome.limit:.1e}",
            f"{outcome.tensor_core_share:.1%}",
            max(step.registers for step in outcome.steps),
            sum(step.spill_bytes for step in outcome.steps),
        ]

    for case in itertools.product(flags.models, flags.arch, flags.dtype):
        passes, cells = kept.result(str((*case, flags.layers)), partial(figures, *case))
        table.add([*case, *cells])
        failed |= not passes
    if flags.publish:
        table.publish()
    return failed


if __name__ == "__main__":
    sys.exit(main())
