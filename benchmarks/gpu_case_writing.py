"""Compiles one case of the hardware check into its bundle. It needs no GPU."""

import runpy
from pathlib import Path
from typing import Any

import torch
from gpu_case_checks import Facts, microseconds_of_steps
from gpu_cases import Case, RecordedCase
from torch.fx.experimental.proxy_tensor import make_fx

import mlirpipe
from mlirpipe.runtime.gpu.executors import emulate_steps
from mlirpipe.runtime.gpu.specs import spec_of
from mlirpipe.runtime.program.plan import Plan
from mlirpipe.schedule.schedule import Schedule, register_schedule

_UPSTREAM_EXAMPLE = Path(__file__).parent.parent / "examples/upstream_gpu_matmul.py"


def _pipeline(case: Case, arch: str) -> mlirpipe.Pipeline:
    if case.upstream:
        upstream = register_schedule(runpy.run_path(str(_UPSTREAM_EXAMPLE))["upstream_matmul"])
        return mlirpipe.Pipeline.default(arch).insert_before("mlirpipe-gpu-schedule", upstream)
    if not case.tiles:
        options = f"arch={arch} cublas={case.cublas} tf32={str(case.tf32).lower()}"
        return mlirpipe.Pipeline(f"mlirpipe-to-gpu{{{options}}}")
    rows, columns, depth, threads, stages = case.tiles

    @register_schedule
    def fixed_tiles(schedule: Schedule) -> None:
        schedule.apply("normalize", schedule.function, form="matmul")
        mapping = ["#gpu.block<y>", "#gpu.block<x>"]
        tile, blocks = schedule.tile_parallel(schedule.stage("product"), [rows, columns], mapping)
        step = schedule.tile(tile, [0, 0, depth])
        schedule.apply("stage_operands", step, threads=threads)
        schedule.apply("pipeline", schedule.apply("multiply_tiles", step), stages=stages)
        schedule.apply("store_tile", blocks, threads=threads)

    return mlirpipe.Pipeline.default(arch).replace("mlirpipe-gpu-schedule", fixed_tiles)


def _estimated(plan: Plan, inputs: Any, outputs: Any, sizes: Any) -> list[float]:
    return [step.estimated_seconds for step in emulate_steps(plan, inputs, outputs, 1, sizes)]


def _write_recorded(path: Path, case: RecordedCase, arch: str) -> None:
    model, given = case.make(), case.make_input()
    torch.save((given, case.result(model, given)), path.with_suffix(".pt"))
    if case.new_tokens:
        mlirpipe.compile_generator(model, target=arch).save(path)
    else:
        mlirpipe.compile(model, (given,), target=arch, fallback=False).save(path)


@torch.no_grad()
def write_case(path: Path, case: Case | RecordedCase, arch: str) -> Facts:
    torch.manual_seed(0)
    if isinstance(case, RecordedCase):
        _write_recorded(path, case, arch)
        return {}
    model, args = case.model("cpu"), case.inputs(case.shapes, "cpu", torch.zeros)
    example = case.inputs(case.other_shapes[0], "cpu") if case.other_shapes else args
    if case.trains:
        model = make_fx(model, tracing_mode="fake")(*example)
    options = {"target": arch, "fallback": False, "pipeline": _pipeline(case, arch)}
    mlirpipe.compile(model, example, dynamic_shapes=bool(case.other_shapes), **options).save(path)
    estimate = microseconds_of_steps(mlirpipe.load(path, emulate=True), args, _estimated)
    return {"estimate_us": estimate, "estimate_for": spec_of(arch).name}
