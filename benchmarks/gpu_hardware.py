"""The first run on a real GPU, in two commands.

    python benchmarks/gpu_hardware.py write BUNDLE
    PYTHONPATH=. python benchmarks/gpu_hardware.py check BUNDLE [--json results.json]

The first needs no GPU. The second needs only torch, numpy, cuda-bindings and this source. Each
case runs in a process of its own, so a fault on the device spoils no other. It is checked against
eager, directly and from CUDA graphs, and timed. The exit status is 1 if any case is wrong.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from gpu_cases import VOCABULARY, Case, cases

import mlirpipe
from mlirpipe.errors import OutOfRangeError
from mlirpipe.runtime.gpu.driver import attached_architecture
from mlirpipe.runtime.gpu.executors import emulate_steps, executor_for
from mlirpipe.runtime.gpu.specs import spec_of
from mlirpipe.runtime.plan import Plan
from mlirpipe.runtime.runner import Arguments, Runner

VERSION = 2
MANIFEST = "bundle.json"
ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""Relative L2 error against eager in f64."""
SECONDS, CASE_SECONDS = 460, 90
"""For the whole check on a GPU, after which the rest is skipped; and for one case."""
Facts = dict[str, Any]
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


@dataclass
class _Timing:
    """An executor that notes the seconds of each step."""

    plan: Plan
    time_steps: Callable[..., list[float]]
    seconds: list[float]

    def run(self, inputs: Any, outputs: Any, sizes: Any = ()) -> None:
        self.seconds += self.time_steps(self.plan, inputs, outputs, sizes)


def _microseconds_of_steps(
    program: Any, args: tuple, time_steps: Callable[..., list[float]]
) -> float:
    arguments, seconds = Arguments.of(args, {}), list[float]()
    runner, sizes = program._runner(arguments)
    Runner(runner.program, lambda plan: _Timing(plan, time_steps, seconds)).call(arguments, sizes)
    return sum(seconds) * 1e6


def _estimated(plan: Plan, inputs: Any, outputs: Any, sizes: Any) -> list[float]:
    return [step.estimated_seconds for step in emulate_steps(plan, inputs, outputs, 1, sizes)]


def _profiled(plan: Plan, inputs: Any, outputs: Any, sizes: Any) -> list[float]:
    executor = executor_for(plan, emulate=False)
    executor.run(inputs, outputs, sizes)
    return executor.time_steps(inputs, outputs, sizes)


@torch.no_grad()
def write(folder: Path, small: bool, names: list[str] | None = None) -> None:
    """Hopper's programs come first, since they are the least tried."""
    folder.mkdir(parents=True, exist_ok=True)
    chosen = {name: case for name, case in cases(small).items() if not names or name in names}
    pairs = [(name, "sm_90a") for name, case in chosen.items() if case.hopper]
    programs = []
    for name, arch in pairs + [(name, "sm_80") for name in chosen]:
        case, path = chosen[name], folder / f"{name}-{arch}.mlp"
        model, args = replace(case, shapes=case.compiled_for or case.shapes).build(
            "cpu", case.dtype
        )
        options = {"target": arch, "fallback": False, "pipeline": _pipeline(case, arch)}
        mlirpipe.compile(model, args, dynamic_shapes=bool(case.compiled_for), **options).save(path)
        args = case.build("cpu", case.dtype)[1]
        estimate = _microseconds_of_steps(mlirpipe.load(path, emulate=True), args, _estimated)
        programs.append(
            {
                "case": name,
                "arch": arch,
                "estimate_us": estimate,
                "estimate_for": spec_of(arch).name,
            }
        )
    manifest = {"version": VERSION, "small": small, "programs": programs}
    (folder / MANIFEST).write_text(json.dumps(manifest))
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


def _latency_microseconds(function: Callable, args: tuple) -> float:
    """From a call with no capture to its result, as a user would wait for it."""
    samples = []
    for _ in range(ROUNDS * CALLS_PER_GRAPH):
        start = time.perf_counter()
        function(*args)
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e6)
    return statistics.median(samples)


def _facts_of_case(path: Path, case: Case, emulate: bool) -> Iterator[Facts]:
    """The most important come first, in case a later step hangs."""
    device = "cpu" if emulate else "cuda"
    torch.backends.cudnn.allow_tf32 = False
    exact_model, exact_args = case.build(device, torch.float64)
    exact, results = exact_model(*exact_args), []
    model, args = case.build(device, case.dtype)
    program = mlirpipe.load(path, emulate=emulate)

    def judged(*more: torch.Tensor) -> Facts:
        results.extend(more)
        error = ((torch.stack(results) - exact).flatten(1).norm(dim=1) / exact.norm()).max().item()
        is_right = error <= ERROR_LIMITS[case.dtype]
        return {"verdict": "ok" if is_right else "WRONG", "error": f"{error:.1e}"}

    # The second call builds the launcher's own graph, and the third moves its output.
    yield judged(*(program(*args) for _ in range(1 if emulate else 3)))
    if case.takes_tokens and not _reports_a_bad_index(program, args[0]):
        raise mlirpipe.Error("an index out of range was not reported")
    if emulate:
        return
    graphs, outputs = zip(
        *(_captured(function, args) for function in (program, model)), strict=True
    )
    outputs[0].fill_(torch.nan)
    ours, eager = _median_microseconds(list(graphs))
    yield judged(outputs[0]) | {"us": ours, "eager_us": eager}
    yield {
        "latency_us": _latency_microseconds(program, args),
        "eager_latency_us": _latency_microseconds(model, args),
    }
    yield {"profile_us": _microseconds_of_steps(program, args, _profiled)}
    if case.inductor:
        try:
            graph, _ = _captured(torch.compile(model), args)
            yield {"inductor_us": _median_microseconds([graph])[0]}
        except Exception as error:  # That says nothing of our program.
            yield {"inductor": f"{type(error).__name__}: {error}"[:200]}


def _facts_of_gpu() -> Iterator[Facts]:
    yield {
        "arch": attached_architecture(),
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
    }


def _send(facts: Iterator[Facts], pipe: Connection) -> None:
    try:
        with torch.no_grad():
            for more in facts:
                pipe.send(more)
    except Exception as error:
        pipe.send({"verdict": "WRONG", "failure": f"{type(error).__name__}: {error}"[:500]})


def _in_a_process(facts: Iterator[Facts], seconds: float | None) -> Facts:
    """This process never touches CUDA, so it may fork."""
    context, found = multiprocessing.get_context("fork"), Facts()
    receiving, sending = context.Pipe(duplex=False)
    child = context.Process(target=_send, args=(facts, sending))
    child.start()
    child.join(seconds)
    code = child.exitcode
    child.kill()
    while receiving.poll():
        found |= receiving.recv()
    if code != 0:
        failure = "it ran out of time" if code is None else f"its process ended with {code}"
        is_inductors = "profile_us" in found
        found |= {"inductor": failure} if is_inductors else {"verdict": "WRONG", "failure": failure}
    return found


def check(folder: Path, emulate: bool) -> Facts:
    manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
    if manifest["version"] != VERSION:
        raise mlirpipe.Error(
            f"{folder} is a bundle of version {manifest['version']}, not {VERSION}"
        )
    deadline, results = time.monotonic() + SECONDS, []
    machine = (
        {"gpu": "emulated, so not timed"}
        if emulate
        else _in_a_process(_facts_of_gpu(), CASE_SECONDS)
    )
    if "failure" in machine:
        raise mlirpipe.Error(machine["failure"])
    print(*machine.values())
    for program in manifest["programs"]:
        name, arch, left = program["case"], program["arch"], deadline - time.monotonic()
        if not emulate and (left < 5 or not spec_of(arch).runs_on(int(machine["arch"][3:]))):
            found = {"verdict": "skipped"}
        else:
            facts = _facts_of_case(
                folder / f"{name}-{arch}.mlp", cases(manifest["small"])[name], emulate
            )
            found = _in_a_process(facts, None if emulate else min(left, CASE_SECONDS))
        results.append(found | program)
        shown = {
            key: value
            for key, value in results[-1].items()
            if key not in ("verdict", "case", "arch")
        }
        parts = (f"{k} {v:.1f}" if isinstance(v, float) else f"{k} {v}" for k, v in shown.items())
        print(f"{found['verdict']:7} {f'{name}-{arch}':34}", ", ".join(parts), flush=True)
    return machine | {"results": results}


def main() -> int | str:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=("write", "check"))
    parser.add_argument("bundle", type=Path, help="a folder")
    parser.add_argument("--cases", nargs="+", help="write: only these")
    parser.add_argument("--small", action="store_true", help="write: sizes that suit the emulator")
    parser.add_argument("--emulate", action="store_true", help="check: use the emulator")
    parser.add_argument("--json", type=Path, help="check: write the results there")
    flags = parser.parse_args()
    try:
        if flags.command == "write":
            write(flags.bundle, flags.small, flags.cases)
            return 0
        report = check(flags.bundle, flags.emulate)
        if flags.json:
            flags.json.write_text(json.dumps(report, indent=1))
    except (mlirpipe.Error, OSError) as error:
        return f"error: {error}"
    return any(result["verdict"] == "WRONG" for result in report["results"])


if __name__ == "__main__":
    sys.exit(main())
