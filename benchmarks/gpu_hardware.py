"""The first run on a real GPU, in two commands.

    python benchmarks/gpu_hardware.py write BUNDLE
    PYTHONPATH=. python benchmarks/gpu_hardware.py check BUNDLE [--json results.json] [--cases ...]

The first needs no GPU. The second needs only torch, numpy, llvmlite, cuda-bindings and this source.
Each case runs in a process of its own, so a fault on the device spoils no other. It is checked
against eager, directly and from CUDA graphs, and timed. The check ends with races in bf16: three
matmuls against 90% of cuBLAS's speed, and BERT-base and a decoding step against Inductor's.

sm_80 and sm_90a take turns, and the JSON is written after each program. To run some again, name
cases, architectures or both: `--cases softmax matmul_f16-sm_90a`. A bundle written with `--small`
can be checked under `scripts/cuda_stand_ins`. The exit status is 0 only if all are `ok` or `n/a`.

    WRONG     a result differs from eager's, or the program raised an error or crashed
    HUNG      there was no first result in 30 s, or no end in 120 s
    skipped   two programs of its architecture have hung, or the 540 s are nearly used
    n/a       this GPU cannot run that architecture

The package requires torch 2.13 or 2.14. On a host with torch 2.11, which the tests do not cover,
you can still try the compiler and write the bundle there. Install the rest without touching torch:

    pip install torch-mlir==20261001 'llvmlite==0.50.*' --no-deps
    pip install sympy rich platformdirs jinja2 lightgbm cloudpickle psutil xxhash
    pip install cuda-bindings cuda-pathfinder
    pip install --no-deps .           # registers the backend's name with torch.compile
    export CUDA_HOME=/usr/local/cuda  # for libdevice and ptxas, without NVIDIA's wheels

With no network, carry the wheels there. torch-mlir's shrinks from 80 MB to 51 MB if you unpack it,
leave out the program `torch-mlir-opt`, and pack it with `xz -3`.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
from gpu_case_checks import Facts, Timer, facts_of_case
from gpu_cases import Race, cases

import mlirpipe
from mlirpipe.runtime.gpu.driver import attached_architecture
from mlirpipe.runtime.gpu.specs import spec_of

VERSION = 4
MANIFEST = "bundle.json"
SECONDS, CASE_SECONDS = 540, 120
"""For the whole check on a GPU, after which the rest is skipped; and for one case."""
SHARE_FOR_A_VERDICT = 1 / 4
"""Of a case's seconds. A kernel that has given no result by then is taken to hang."""
MOST_HANGS = 2
"""An architecture's kernels share their barriers' code, so after these its others are skipped."""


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


def write(folder: Path, small: bool, names: list[str] | None = None) -> None:
    from gpu_case_writing import write_case

    pairs = [(name, "sm_80") for name in cases(small)]
    pairs += [(name, "sm_90a") for name, case in cases(small).items() if case.hopper]
    programs = _chosen([{"case": name, "arch": arch} for name, arch in pairs], names)
    folder.mkdir(parents=True, exist_ok=True)
    for program in programs:
        path = folder / f"{_name(program)}.mlp"
        program |= write_case(path, cases(small)[program["case"]], program["arch"])
    manifest = {"version": VERSION, "small": small, "programs": programs}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    print(f"{folder}: {sum(file.stat().st_size for file in folder.iterdir()) / 1e6:.1f} MB")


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
        if "profile_us" in found:  # All that was left was the peers.
            return found | {"peers": failure}
        return found | {"verdict": "HUNG" if is_alive else "WRONG", "failure": failure}
    return found


def _in_turns(programs: list[Facts]) -> list[Facts]:
    """Architectures alternate, so that each has run some programs if time runs out."""
    architectures = sorted({program["arch"] for program in programs})
    queues = [[each for each in programs if each["arch"] == arch] for arch in architectures]
    return [program for turn in itertools.zip_longest(*queues) for program in turn if program]


def _standing(result: Facts, race: Race) -> str:
    if result["verdict"] != "ok" or f"{race.peer}_us" not in result:
        return f"untimed {_name(result):34} against {race.peer}"
    speed = result[f"{race.peer}_us"] / result["us"]
    standing = "met" if speed >= race.bar else "MISSED"
    return f"{standing:7} {_name(result):34} {speed:.2f} of {race.peer}'s speed (bar {race.bar})"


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
    # A small bundle is for stand-ins, where a call takes seconds and its time says nothing.
    timer = Timer(1, 1) if manifest["small"] else Timer()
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
        facts = facts_of_case(path, case, emulate, timer)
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
    for result in results:
        if race := getattr(cases(manifest["small"])[result["case"]], "race", None):
            print(_standing(result, race))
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
