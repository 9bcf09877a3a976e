"""The first run on a real GPU, in two commands.

    python benchmarks/gpu_hardware.py write BUNDLE
    PYTHONPATH=. python benchmarks/gpu_hardware.py check BUNDLE [--json results.json] [--cases ...]

The first needs no GPU. The second needs only torch, numpy, llvmlite, cuda-bindings and this source.
Each case runs in a process of its own, so a fault on the device spoils no other. It is checked
against eager, directly and from CUDA graphs, and timed. The exit status is 1 if any case is wrong,
hangs or is skipped.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from gpu_cases import VOCABULARY, Case, cases

import mlirpipe
from mlirpipe.errors import OutOfRangeError
from mlirpipe.report.events import observed
from mlirpipe.runtime.gpu.driver import attached_architecture
from mlirpipe.runtime.gpu.executors import emulate_steps, executor_for
from mlirpipe.runtime.gpu.specs import spec_of
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.plan import Plan

VERSION = 3
MANIFEST = "bundle.json"
ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""Relative L2 error against eager in f64. tf32 has as many digits as f16."""
SECONDS, CASE_SECONDS = 460, 90
"""For the whole check on a GPU, after which the rest is skipped; and for one case."""
SHARE_FOR_A_VERDICT = 1 / 3
"""Of a case's seconds. A kernel that has given no result by then is taken to hang."""
MOST_HANGS = 2
"""An architecture's kernels share their barriers' code, so after these its others are skipped."""
Facts = dict[str, Any]
CALLS_PER_GRAPH, ROUNDS = 10, 15


def _pipeline(case: Case, arch: str) -> "mlirpipe.Pipeline":
    from mlirpipe.schedule.schedule import Schedule, register_schedule

    if not case.tiles:
        cublas = "always" if case.cublas else "never"
        options = f"arch={arch} cublas={cublas} tf32={str(case.tf32).lower()}"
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
    timed = observed(program._serve(arguments), lambda plan: _Timing(plan, time_steps, seconds))
    timed.run(arguments.tensors)
    return sum(seconds) * 1e6


def _estimated(plan: Plan, inputs: Any, outputs: Any, sizes: Any) -> list[float]:
    return [step.estimated_seconds for step in emulate_steps(plan, inputs, outputs, 1, sizes)]


def _profiled(plan: Plan, inputs: Any, outputs: Any, sizes: Any) -> list[float]:
    executor = executor_for(plan, emulate=False)
    executor.run(inputs, outputs, sizes)
    return executor.time_steps(inputs, outputs, sizes)


def _name(program: Facts) -> str:
    return f"{program['case']}-{program['arch']}"


def _chosen(programs: list[Facts], names: list[str] | None) -> list[Facts]:
    """A name is that of a case, of an architecture, or both, as in `matmul_f16-sm_90a`."""

    def names_of(program: Facts) -> set[str]:
        return {program["case"], program["arch"], _name(program)}

    if unknown := set(names or ()).difference(*map(names_of, programs)):
        known = ", ".join(dict.fromkeys(program["case"] for program in programs))
        raise mlirpipe.Error(f"there is no case {', '.join(sorted(unknown))} among {known}")
    return [program for program in programs if not names or names_of(program) & set(names)]


@torch.no_grad()
def write(folder: Path, small: bool, names: list[str] | None = None) -> None:
    pairs = [(name, "sm_80") for name in cases(small)]
    pairs += [(name, "sm_90a") for name, case in cases(small).items() if case.hopper]
    programs = _chosen([{"case": name, "arch": arch} for name, arch in pairs], names)
    folder.mkdir(parents=True, exist_ok=True)
    for program in programs:
        arch, case = program["arch"], cases(small)[program["case"]]
        path = folder / f"{_name(program)}.mlp"
        model, args = replace(case, shapes=case.compiled_for or case.shapes).build(
            "cpu", case.dtype
        )
        options = {"target": arch, "fallback": False, "pipeline": _pipeline(case, arch)}
        mlirpipe.compile(model, args, dynamic_shapes=bool(case.compiled_for), **options).save(path)
        args = case.build("cpu", case.dtype)[1]
        estimate = _microseconds_of_steps(mlirpipe.load(path, emulate=True), args, _estimated)
        program |= {"estimate_us": estimate, "estimate_for": spec_of(arch).name}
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


def _results_on_two_streams(program: Callable, args: tuple, device: str) -> list[torch.Tensor]:
    """The second stream's inputs come late, so a kernel on the wrong stream would read zeros."""
    streams, results = torch.get_device_module(device), []
    second = streams.Stream()
    for _ in range(3):
        late = list(map(torch.zeros_like, args))
        second.wait_stream(streams.current_stream())
        with streams.stream(second):
            if device == "cuda":
                torch.cuda._sleep(10_000_000)  # In clock cycles.
            results.append(program(*map(torch.Tensor.copy_, late, args)))
        results.append(program(*args))
        streams.synchronize()
    return results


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
    torch.backends.cudnn.set_flags(_allow_tf32=False)
    if case.tf32:  # For eager, whose time is given beside ours.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    exact_model, exact_args = case.build(device, torch.float64)
    exact, results = exact_model(*exact_args), []
    model, args = case.build(device, case.dtype)
    program = mlirpipe.load(path, emulate=emulate)

    def judged(*more: torch.Tensor) -> Facts:
        results.extend(more)
        error = ((torch.stack(results) - exact).flatten(1).norm(dim=1) / exact.norm()).max().item()
        is_right = error <= ERROR_LIMITS[torch.float16 if case.tf32 else case.dtype]
        return {"verdict": "ok" if is_right else "WRONG", "error": f"{error:.1e}"}

    # The second call builds the launcher's own graph, and the third moves its output.
    yield judged(*(program(*args) for _ in range(1 if emulate else 3)))
    if not all(map(torch.equal, (x.double() for x in args), (x.double() for x in exact_args))):
        raise mlirpipe.Error("after the call, its inputs differ from eager's")
    if case.two_streams:
        yield judged(*_results_on_two_streams(program, args, device))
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


def _in_a_process(facts: Iterator[Facts], first_seconds: float, seconds: float) -> Facts:
    """It has `first_seconds` for its first facts. This process never uses CUDA, so it may fork."""
    context, found = multiprocessing.get_context("fork"), Facts()
    receiving, sending = context.Pipe(duplex=False)
    child, started = context.Process(target=_send, args=(facts, sending)), time.monotonic()
    child.start()
    is_alive = True
    while is_alive and time.monotonic() - started < (seconds if found else first_seconds):
        wait([receiving, child.sentinel], 0.1)
        is_alive = child.is_alive()
        while receiving.poll():
            found |= receiving.recv()
    child.kill()
    child.join(10)  # A kernel that hangs holds the GPU until its process has gone.
    if is_alive or child.exitcode:
        failure = "it ran out of time" if is_alive else f"its process ended with {child.exitcode}"
        if "profile_us" in found:  # All that was left was Inductor.
            return found | {"inductor": failure}
        return found | {"verdict": "HUNG" if is_alive else "WRONG", "failure": failure}
    return found


def _in_turns(programs: list[Facts]) -> list[Facts]:
    """Architectures alternate, so that each has run some programs if time runs out."""
    architectures = sorted({program["arch"] for program in programs})
    queues = [[each for each in programs if each["arch"] == arch] for arch in architectures]
    return [program for turn in itertools.zip_longest(*queues) for program in turn if program]


def check(
    folder: Path, emulate: bool, names: list[str] | None = None, json_path: Path | None = None
) -> Facts:
    manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
    if manifest["version"] != VERSION:
        raise mlirpipe.Error(
            f"{folder} is a bundle of version {manifest['version']}, not {VERSION}"
        )
    programs = _in_turns(_chosen(manifest["programs"], names))
    whole, each = (math.inf, math.inf) if emulate else (SECONDS, CASE_SECONDS)
    deadline, hangs = time.monotonic() + whole, Counter[str]()
    report: Facts = {"gpu": "emulated, so not timed"}
    if not emulate:
        report = _in_a_process(_facts_of_gpu(), each, each)
    if "failure" in report:
        raise mlirpipe.Error(report["failure"])
    print(*report.values())

    def outcome(program: Facts) -> Facts:
        arch, left = program["arch"], deadline - time.monotonic()
        if not emulate and not spec_of(arch).runs_on(int(report["arch"][3:])):
            return {"verdict": "n/a", "reason": f"this GPU is {report['arch']}"}
        if hangs[arch] >= MOST_HANGS:
            return {"verdict": "skipped", "reason": f"{hangs[arch]} programs for {arch} hung"}
        if left < each * SHARE_FOR_A_VERDICT:
            return {"verdict": "skipped", "reason": "the check ran out of time"}
        path, case = folder / f"{_name(program)}.mlp", cases(manifest["small"])[program["case"]]
        facts = _facts_of_case(path, case, emulate)
        return _in_a_process(facts, each * SHARE_FOR_A_VERDICT, min(left, each))

    results = report["results"] = [{"verdict": "not reached"} | program for program in programs]
    for program, result in zip(programs, results, strict=True):
        result |= outcome(program)
        hangs[program["arch"]] += result["verdict"] == "HUNG"
        if json_path:
            json_path.write_text(json.dumps(report, indent=1))
        shown = {k: v for k, v in result.items() if k not in ("verdict", "case", "arch")}
        parts = (f"{k} {v:.1f}" if isinstance(v, float) else f"{k} {v}" for k, v in shown.items())
        print(f"{result['verdict']:7} {_name(program):34}", ", ".join(parts), flush=True)
    return report


def main() -> int | str:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=("write", "check"))
    parser.add_argument("bundle", type=Path, help="a folder")
    parser.add_argument("--cases", nargs="+", help="only these cases or architectures")
    parser.add_argument("--small", action="store_true", help="write: sizes that suit the emulator")
    parser.add_argument("--emulate", action="store_true", help="check: use the emulator")
    parser.add_argument("--json", type=Path, help="check: write the results there as they come")
    flags = parser.parse_args()
    try:
        if flags.command == "write":
            write(flags.bundle, flags.small, flags.cases)
            return 0
        report = check(flags.bundle, flags.emulate, flags.cases, flags.json)
    except (mlirpipe.Error, OSError) as error:
        return f"error: {error}"
    return any(result["verdict"] not in ("ok", "n/a") for result in report["results"])


if __name__ == "__main__":
    sys.exit(main())
