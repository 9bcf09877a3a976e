"""Sets the main loops of our default kernels beside Triton's. All is counted, and nothing timed.

    python benchmarks/gpu_main_loops.py

They are a 4096-cubed matmul, and attention with 32 heads of 64 over 4,096 tokens, in bf16.
Instructions are those of the PTX, once for each warp, and include waits on mbarriers. They, bytes
and barriers are for each 2^20 flops, and registers for each thread.

One block runs in the emulator, with the loop at its full length and at half of it. The difference
is the main loop alone. Of Triton's usual configurations, the best is the one that our estimate
ranks first. The exit status is 1 if any figure of ours is over 10% above Triton's, apart from
the registers that `setmaxnreg` reserves: for those it compares the ones that the code needs.
"""

import re
import sys
from collections.abc import Callable, Iterator

import gpu_triton_kernels as kernels
import publishing
import torch
from gpu_triton import Boxes, plan_of
from torch.nn import functional as F

import mlirpipe
from mlirpipe.runtime.gpu.assembler import assemble
from mlirpipe.runtime.gpu.emulator import Counts, EmulatedDriver
from mlirpipe.runtime.gpu.launcher import CudaExecutor
from mlirpipe.runtime.gpu.specs import spec_of
from mlirpipe.runtime.program.plan import Plan

SIDE, HEADS, HEAD_SIZE = 4096, 32, 64
MATMUL_TILES = [
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
    (128, 128, 64, 4, 4),
    (128, 128, 32, 4, 4),
]
"""Rows, columns, depth, warps and stages."""
ATTENTION_TILES = [(128, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3)]
"""Queries, keys, warps and stages."""
FLOPS, LIMIT = 1 << 20, 1.1
Build = Callable[[int], tuple[Plan, list[torch.Tensor]]]
"""The plan and its tensors, for a main loop of that length."""


def zeros(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.bfloat16)


def tensors_for(work: str, length: int) -> list[torch.Tensor]:
    if work == "matmul":
        return [zeros(SIDE, length), zeros(length, SIDE), zeros(SIDE, SIDE)]
    return [zeros(1, HEADS, length, HEAD_SIZE) for _ in range(4)]


def ours(work: str, arch: str) -> Build:
    def build(length: int) -> tuple[Plan, list[torch.Tensor]]:
        tensors = tensors_for(work, length)
        model = torch.mm if work == "matmul" else F.scaled_dot_product_attention
        (plan,) = mlirpipe.compile(model, tuple(tensors[:-1]), target=arch)._first.program.plans
        return plan, tensors

    return build


def tritons(work: str, arch: str) -> Iterator[tuple[str, Build]]:
    for *tile, warps, stages in MATMUL_TILES if work == "matmul" else ATTENTION_TILES:

        def build(length: int, tile=tile, options={"num_warps": warps, "num_stages": stages}):  # noqa: B006
            call = (_matmul if work == "matmul" else _attention)(arch, length, *tile)
            return plan_of(call[0], arch, *call[1:], **options)

        yield f"{'x'.join(map(str, tile))}, {warps} warps", build


def _matmul(arch: str, length: int, rows: int, columns: int, depth: int) -> tuple:
    tensors, grid = tensors_for("matmul", length), (SIDE // rows, SIDE // columns)
    constants = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}
    if arch == "sm_80":
        return kernels.whole_matmul, grid, [*tensors, SIDE, length], constants
    boxes = map(Boxes, tensors, [(rows, depth), (depth, columns), (rows, columns)])
    constants |= dict.fromkeys(["LEFT_TURNED", "RIGHT_TURNED", "SPECIALIZE"], False)
    return kernels.matmul_by_tma, grid, [*boxes, length], constants


def _attention(arch: str, length: int, rows: int, keys: int) -> tuple:
    tensors, grid = tensors_for("attention", length), (length // rows, HEADS)
    constants = {"ROWS": rows, "KEYS": keys, "SIZE": HEAD_SIZE}
    if arch == "sm_80":
        return kernels.attention, grid, [*tensors, length], constants | {"CAUSAL": False}
    pairs = zip(tensors, (rows, keys, keys, rows), strict=True)
    boxes = [Boxes(tensor.view(-1, HEAD_SIZE), (side, HEAD_SIZE)) for tensor, side in pairs]
    return kernels.attention_by_tma, grid, [*boxes, length], constants


def run(plan: Plan, tensors: list[torch.Tensor]) -> tuple[Counts, float]:
    """The counts of the first tile, and the estimate for the whole launch."""
    driver = EmulatedDriver(plan.target, sampled_blocks=1)
    driver.limits = driver.limits._replace(cuda_version=(99, 0), multiprocessors=1 << 20)
    (seconds,) = CudaExecutor(plan, driver).time_steps(tensors[:-1], tensors[-1:])
    (code,) = plan.kernels.values()
    blocks = torch.tensor(code.launches[0].grid).prod().item()
    return driver.step_counts[0].scaled(1 / blocks), seconds


def figures(build: Build, whole: Counts) -> list[float]:
    plan, tensors = build(SIDE // 2)
    loop = whole + run(plan, tensors)[0].scaled(-1)
    (code,) = build(SIDE)[0].kernels.values()
    (resources,) = assemble(code.code, plan.target).values()
    share = FLOPS / loop.mma_flops
    return [
        loop.instructions / loop.mma_instructions,
        loop.instructions * share,
        loop.shared_wavefronts * 128 * share,
        loop.sectors * 32 * share,
        loop.barriers * share,
        resources.spill_bytes,
        needed_registers(code.code, plan.target),
        resources.registers,
    ]


def needed_registers(ptx: bytes, arch: str) -> int:
    """With `setmaxnreg` a block takes all of a multiprocessor's registers, however few it uses."""
    (resources,) = assemble(re.sub(rb"(?m)^\s*(setmaxnreg|\.maxnreg).*", b"", ptx), arch).values()
    return resources.registers + resources.spill_bytes // 4


def fits(plan: Plan) -> bool:
    (code,) = plan.kernels.values()
    return code.launches[0].dynamic_shared_bytes <= spec_of(plan.target).block_shared_bytes


def main() -> int:
    publishing.command_line(__doc__, publishes=False).parse_args()
    header = ["Work", "Target", "Kernel", "Instructions for each `mma`", "Instructions"]
    header += [
        "Shared bytes",
        "Global bytes",
        "Barriers",
        "Spills",
        "Registers needed",
        "At launch",
    ]
    table, is_behind = publishing.Table("main-loops", header, is_timed=False), False
    for work, arch in ((w, a) for w in ("matmul", "attention") for a in ("sm_80", "sm_90a")):
        builds = {name: build for name, build in tritons(work, arch) if fits(build(SIDE)[0])}
        runs = {name: run(*build(SIDE)) for name, build in builds.items()}
        best, own = min(runs, key=lambda name: runs[name][1]), ours(work, arch)
        rows = {
            "ours": figures(own, run(*own(SIDE))[0]),
            f"Triton, {best}": figures(builds[best], runs[best][0]),
        }
        for name, row in rows.items():
            table.add([work, arch, name, *(f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in row)])
        is_behind |= any(
            a > LIMIT * b for a, b in zip(*(r[:-1] for r in rows.values()), strict=True)
        )
    return is_behind


if __name__ == "__main__":
    sys.exit(main())
