"""The first run on a real GPU, in two commands.

    python benchmarks/gpu_hardware.py write BUNDLE [--arch sm_80]
    PYTHONPATH=. python benchmarks/gpu_hardware.py check BUNDLE

The first needs no GPU. The second needs only torch, numpy, cuda-bindings and this source. It
checks each saved program against eager, directly and replayed from a CUDA graph, and times it
beside eager (which is cuBLAS, for a matmul) and Inductor. Its exit status is 1 if any is wrong.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from gpu_cases import VOCABULARY, Case, cases

import mlirpipe
from mlirpipe.errors import OutOfRangeError

VERSION = 1
MANIFEST = "bundle.json"
ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""Relative L2 error against eager in f64."""
CALLS_PER_GRAPH, ROUNDS = 10, 15


def _pipeline(case: Case, arch: str) -> "mlirpipe.Pipeline":
    from mlirpipe.schedule.schedule import Schedule, register_schedule

    if not case.knobs:
        cublas = "always" if case.cublas else "never"
        return mlirpipe.Pipeline(f"mlirpipe-to-gpu{{arch={arch} cublas={cublas}}}")

    @register_schedule
    def fixed_tiles(schedule: Schedule) -> None:
        schedule.apply("map_matrix", schedule.function, **case.knobs)

    return mlirpipe.Pipeline.default(arch).replace("mlirpipe-gpu-schedule", fixed_tiles)


def write(folder: Path, arch: str, small: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in cases(small).items():
        model, args = case.build("cpu", case.dtype)
        options = {"target": arch, "fallback": False, "pipeline": _pipeline(case, arch)}
        mlirpipe.compile(model, args, **options).save(folder / f"{name}.mlp")
    (folder / MANIFEST).write_text(json.dumps({"version": VERSION, "small": small}))
    print(f"{folder}: {sum(file.stat().st_size for file in folder.iterdir()) / 1e6:.1f} MB")


def _captured(function: Callable, args: tuple) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """In a graph, no contender pays for Python or for launching."""
    for _ in range(3):
        function(*args)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            result = function(*args)
    return graph, result


def _median_microseconds(graphs: list[torch.cuda.CUDAGraph]) -> list[float]:
    samples: list[list[float]] = [[] for _ in graphs]
    for _ in range(ROUNDS):
        for graph, own in zip(graphs, samples, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            own.append(start.elapsed_time(end) * 1000 / CALLS_PER_GRAPH)
    return list(map(statistics.median, samples))


def _reports_a_bad_index(program: Callable, tokens: torch.Tensor) -> bool:
    try:
        program(tokens + VOCABULARY)
    except OutOfRangeError:
        return True
    return False


def _check_case(path: Path, case: Case, emulate: bool) -> tuple[bool, str]:
    device = "cpu" if emulate else "cuda"
    exact_model, exact_args = case.build(device, torch.float64)
    exact = exact_model(*exact_args)
    model, args = case.build(device, case.dtype)
    program = mlirpipe.load(path, emulate=emulate)
    results, times = [program(*args)], "emulated, so not timed"
    if case.takes_tokens and not _reports_a_bad_index(program, args[0]):
        return False, "an index out of range was not reported"
    if not emulate:
        torch.compiler.reset()
        contenders = program, model, torch.compile(model)
        graphs, outputs = zip(*(_captured(function, args) for function in contenders), strict=True)
        outputs[0].fill_(torch.nan)
        ours, eager, inductor = _median_microseconds(list(graphs))
        results.append(outputs[0])
        times = f"{ours:9.1f} us, eager {eager:9.1f} us, Inductor {inductor:9.1f} us"
    error = ((torch.stack(results) - exact).flatten(1).norm(dim=1) / exact.norm()).max().item()
    return error <= ERROR_LIMITS[case.dtype], f"error {error:.1e}  {times}"


@torch.no_grad()
def check(folder: Path, emulate: bool) -> bool:
    manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
    if manifest["version"] != VERSION:
        raise mlirpipe.Error(
            f"{folder} is a bundle of version {manifest['version']}, not {VERSION}"
        )
    if not emulate:
        from mlirpipe.runtime.gpu.driver import attached_architecture

        print(attached_architecture(), torch.cuda.get_device_name(), "torch", torch.__version__)
        torch.backends.cudnn.allow_tf32 = False
    all_right = True
    for name, case in cases(manifest["small"]).items():
        try:
            is_right, line = _check_case(folder / f"{name}.mlp", case, emulate)
        except mlirpipe.Error as error:
            is_right, line = False, str(error)
        print(f"{'ok   ' if is_right else 'WRONG'} {name:26} {line}", flush=True)
        all_right &= is_right
    return all_right


def main() -> int | str:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=("write", "check"))
    parser.add_argument("bundle", type=Path, help="a folder")
    parser.add_argument("--arch", default="sm_80", help="write: runs on this and on later GPUs")
    parser.add_argument("--small", action="store_true", help="write: sizes that suit the emulator")
    parser.add_argument("--emulate", action="store_true", help="check: use the emulator")
    flags = parser.parse_args()
    try:
        if flags.command == "check":
            return not check(flags.bundle, flags.emulate)
        write(flags.bundle, flags.arch, flags.small)
    except (mlirpipe.Error, OSError) as error:
        return f"error: {error}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
