"""Sets the benchmark models with run-time sizes beside static ones, by the GPU's estimate.

    python benchmarks/gpu_sizes.py [MODEL ...] [--arch sm_80 sm_90a] [--resume]

Nothing runs on a GPU, and `gpu_models.py` is what checks the results. The models are in bf16. The
exit status is 1 if one is over 10% slower with `dynamic_shapes=True`.
"""

import functools
import sys
from collections import Counter
from dataclasses import dataclass, replace

import models
import publishing
import torch

import mlirpipe
from mlirpipe.report.events import observed
from mlirpipe.runtime.gpu.executors import Tensors, emulate_steps
from mlirpipe.runtime.program.plan import Plan

LIMIT, SAMPLED_BLOCKS = 1.1, 4


@dataclass
class _Estimating:
    """Emulates a sample of the blocks of each kernel, once for all its like calls."""

    plan: Plan
    kernels: list[tuple[str, int, float]]
    """Each with its calls, and the seconds of one."""

    def run(self, inputs: Tensors, outputs: Tensors, sizes=()) -> None:
        calls, firsts = Counter((step.kernel, step.sizes) for step in self.plan.steps), {}
        for step in self.plan.steps:
            firsts.setdefault((step.kernel, step.sizes), step)
        plan = replace(self.plan, steps=tuple(firsts.values()))
        reports = emulate_steps(plan, inputs, outputs, SAMPLED_BLOCKS, sizes)
        for report, count in zip(reports, calls.values(), strict=True):
            self.kernels.append((report.step.kernel, count, report.estimated_seconds))


def estimate(case: models.Case, arch: str, is_dynamic: bool) -> dict:
    options = {"target": arch, "emulate": True, "fallback": False, "dynamic_shapes": is_dynamic}
    program, kernels = mlirpipe.compile(case.model, case.args, **options)._first.program, []
    observed(program, lambda plan: _Estimating(plan, kernels)).run(list(case.args))
    return {"kernels": kernels, "builds": sum(len(plan.kernels) for plan in program.plans)}


@functools.lru_cache(maxsize=1)
def in_bfloat16(name: str, batch: int, layers: int | None) -> models.Case:
    case = models.build(name, batch, layers)
    args = tuple(arg.bfloat16() if arg.is_floating_point() else arg for arg in case.args)
    return models.Case(case.name, case.model.bfloat16(), args)


def print_kernels(title: str, result: dict) -> None:
    print(f"  {title}")
    for name, calls, seconds in result["kernels"]:
        print(f"    {name:18} {calls:3} calls of {seconds * 1e6:6.1f} us (estimate)")


@torch.no_grad()
def main() -> int:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("models", nargs="*", default=models.NAMES)
    parser.add_argument("--arch", nargs="+", default=["sm_80", "sm_90a"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--layers", type=int, help="a shallower version")
    parser.add_argument("--kernels", action="store_true", help="a line for each kernel")
    parser.add_argument("--resume", action="store_true", help="keep the results of earlier runs")
    flags = parser.parse_args()
    header = ["Model", "Target", "Static, us", "Run-time sizes, us", "Ratio", "Builds"]
    table, failed = publishing.Table("gpu-sizes", header, is_timed=False), False
    kept = publishing.Kept("gpu-sizes", flags.resume)

    def result(name: str, arch: str, is_dynamic: bool) -> dict:
        model = name, flags.batch, flags.layers
        key = str((*model, arch, is_dynamic))
        return kept.result(key, lambda: estimate(in_bfloat16(*model), arch, is_dynamic))

    for name, arch in ((name, arch) for name in flags.models for arch in flags.arch):
        pair = [result(name, arch, is_dynamic) for is_dynamic in (False, True)]
        static, dynamic = (sum(n * seconds for _, n, seconds in each["kernels"]) for each in pair)
        times = f"{static * 1e6:,.0f}", f"{dynamic * 1e6:,.0f}"
        builds = " / ".join(str(each["builds"]) for each in pair)
        table.add([name, arch, *times, f"{dynamic / static:.2f}", builds])
        failed |= dynamic > LIMIT * static
        if flags.kernels:
            print_kernels("static", pair[0])
            print_kernels("run-time sizes", pair[1])
    return failed


if __name__ == "__main__":
    sys.exit(main())
