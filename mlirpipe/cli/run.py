"""`mlirpipe run`. For a saved program it needs no PyTorch."""

import argparse
import contextlib
import statistics
import sys
import time
from typing import Any

from mlirpipe.cli import options
from mlirpipe.cli.programs import Prepared, prepare
from mlirpipe.cli.terminal import Outcome, print_json, progress
from mlirpipe.errors import InputError
from mlirpipe.report import text
from mlirpipe.runtime.calls.adapter import present_adapter
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.program import describe_call

_TIMING_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2.0, 5, 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, takes_saved=True)
    options.add_compile_options(parser)
    parser.add_argument(
        "--check",
        action="store_true",
        help="also compare kernel by kernel, and name the first scope that differs",
    )
    parser.add_argument(
        "--tolerance",
        type=options.positive(float),
        help="the relative L2 error allowed (default: 1e-4; float16 1e-2, bfloat16 5e-2)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.check and arguments.model.endswith(".mlp"):
        raise InputError("--check needs the model, and a saved program does not hold it")
    program = prepare(arguments)
    summary = program.compiled.summary
    facts = {"model": arguments.model, "target": program.target, "emulated": arguments.emulate}
    inputs = Arguments.of(*program.fresh_inputs(), takes_arrays=True)
    specs = list(map(present_adapter().layout, inputs.tensors))
    facts |= {"inputs": list(map(str, specs)), "summary": summary.to_dict()}
    call = describe_call(inputs.structure, inputs.keywords, specs)
    outcome = Outcome(facts, [str(summary), "", f"Inputs: {call}."])
    if program.example is None:
        _run_saved(program, outcome)
    else:
        from mlirpipe.cli.comparing import compare_with_eager

        compare_with_eager(program, arguments, outcome)
    if arguments.emulate:
        outcome.lines.append("The emulator ran it with all checks on, so there is no time to show.")
    elif outcome.failure is None:
        _time(program, outcome)
    if arguments.json:
        print_json(outcome.facts)
    else:
        print("\n".join(outcome.lines + outcome.hints), flush=True)
    if outcome.failure:
        print(f"mlirpipe: error: {outcome.failure}", file=sys.stderr)
    return 1 if outcome.failure else 0


def _run_saved(program: Prepared, outcome: Outcome) -> None:
    with progress("Running"):
        args, kwargs = program.fresh_inputs()
        result = Arguments.of((program.compiled(*args, **kwargs),), {}, takes_arrays=True)
    specs = [str(present_adapter().layout(x)) for x in {id(x): x for x in result.tensors}.values()]
    outcome.facts |= {"load_seconds": program.seconds, "outputs": specs, "matches": None}
    outcome.lines += [
        f"Loaded for {program.target} in {text.duration(program.seconds)}.",
        f"On made-up inputs it returns {', '.join(specs) or 'no tensor'}. With no model at hand, "
        "nothing was compared with eager.",
    ]


def _time(program: Prepared, outcome: Outcome) -> None:
    """Calls alternate, so that a drift in the machine's speed falls on both alike."""
    models = {"seconds": program.compiled}
    if program.example is not None and not program.example.is_linalg:
        models["eager_seconds"] = program.example.eager
    torch: Any = sys.modules.get("torch")
    wait = (lambda: None) if program.target == "cpu" else torch.cuda.synchronize
    samples: dict[str, list[float]] = {name: [] for name in models}
    with progress("Timing"), torch.no_grad() if torch else contextlib.nullcontext():
        deadline = time.perf_counter() + _TIMING_SECONDS
        for rounds in range(1, _MOST_ROUNDS + 1):
            for name, model in models.items():
                args, kwargs = program.fresh_inputs()
                wait()
                start = time.perf_counter()
                model(*args, **kwargs)
                wait()
                samples[name].append(time.perf_counter() - start)
            if rounds >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
    times = {name: statistics.median(values) for name, values in samples.items()}
    threads = present_adapter().thread_count()
    line = f"Time: {text.duration(times['seconds'])}"
    if "eager_seconds" in times:
        times["speedup"] = times["eager_seconds"] / times["seconds"]
        line += (
            f", eager {text.duration(times['eager_seconds'])}: {times['speedup']:.2f}x its speed"
        )
    outcome.facts |= times | {"threads": threads}
    where = f" on {threads} thread{'s' * (threads != 1)}" if program.target == "cpu" else ""
    outcome.lines.append(f"{line} (median of {rounds} calls{where}).")
