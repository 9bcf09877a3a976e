"""`mlirpipe run`."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from mlirpipe.cli import options
from mlirpipe.cli.programs import Prepared, prepare
from mlirpipe.cli.terminal import Outcome, print_json, progress, users_code
from mlirpipe.errors import InputError
from mlirpipe.report import text
from mlirpipe.report.agreement import default_tolerance, describe_error, without_tf32, worst_error
from mlirpipe.runtime.program import TensorSpec, describe_call
from mlirpipe.runtime.runner import Arguments
from mlirpipe.runtime.structure import flatten

_TIMING_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2.0, 5, 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, takes_saved=True)
    options.add_compile_options(parser)
    parser.set_defaults(keeps_original=True)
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
    inputs = Arguments.of(*program.fresh_inputs())
    specs = list(map(TensorSpec.of, inputs.tensors))
    facts |= {"inputs": list(map(str, specs)), "summary": summary.to_dict()}
    call = describe_call(inputs.structure, inputs.keywords, specs)
    outcome = Outcome(facts, [str(summary), "", f"Inputs: {call}."])
    if program.example is None:
        _run_saved(program, outcome)
    else:
        _compare_with_eager(program, arguments, outcome)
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
        outputs = _tensors_of_call(program.compiled, program)[0]
    specs = [
        f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in dict.fromkeys(outputs)
    ]
    outcome.facts |= {"load_seconds": program.seconds, "outputs": specs, "matches": None}
    outcome.lines += [
        f"Loaded for {program.target} in {text.duration(program.seconds)}.",
        f"On made-up inputs it returns {', '.join(specs) or 'no tensor'}. With no model at hand, "
        "nothing was compared with eager.",
    ]


def _compare_with_eager(program: Prepared, arguments: argparse.Namespace, outcome: Outcome) -> None:
    assert program.example is not None
    kernels = len(program.compiled.kernels)
    outcome.facts |= {"compile_seconds": program.seconds, "kernels": kernels}
    outcome.lines.append(
        f"Compiled {kernels} distinct kernels for {program.target} in "
        f"{text.duration(program.seconds)}."
    )
    reference = "an evaluation of the linalg" if program.example.is_linalg else "eager"
    with progress("Emulating" if arguments.emulate else "Running"):
        outputs, inputs = _tensors_of_call(program.compiled, program)
        if program.example.eager is None:
            outcome.facts["matches"] = None
            outcome.lines.append(
                "The result was NOT checked: an op in the file, such as a loop, has no evaluation."
            )
            return
        with users_code("the model fails in eager PyTorch"):
            expected, expected_inputs = _tensors_of_call(program.example.eager, program)
    error = worst_error(outputs + inputs, expected + expected_inputs)
    dtypes = {tensor.dtype for tensor in expected + expected_inputs} | program.example.dtypes
    tolerance = arguments.tolerance or default_tolerance(dtypes)
    if program.example.original is not None:
        with users_code("the model fails in eager PyTorch"):
            original = _tensors_of_call(program.example.original, program)[0]
        outcome.facts["quantization_error"] = loss = worst_error(outputs, original)
        outcome.lines.append(f"Against the model before quantising: {describe_error(loss)}.")
        if arguments.quantize == "int8" and not arguments.tolerance:
            # An activation near a tie may round the other way, which costs what quantising does.
            tolerance = max(tolerance, worst_error(expected, original))
    matches = error <= tolerance
    finite = error if math.isfinite(error) else None
    outcome.facts |= {"matches": matches, "relative_error": finite, "tolerance": tolerance}
    verdict = f"{describe_error(error)} (at most {tolerance:g} allowed)"
    outcome.lines.append(f"{'Matches' if matches else 'DIFFERS from'} {reference}: {verdict}.")
    if not matches:
        outcome.failure = f"the result differs from {reference}: {verdict}"
        if getattr(program.example.model, "training", False):
            outcome.hints.append("The model is in training mode: eval() switches dropout off.")
    if arguments.check:
        from mlirpipe.cli.check import check

        check(program, arguments, tolerance, outcome)
    elif not matches:
        outcome.hints.append("Run again with --check to find the first scope that differs.")


def _tensors_of_call(
    model: Callable[..., Any], program: Prepared
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Those of the result, and those of the inputs afterwards."""
    args, kwargs = program.fresh_inputs()
    torch.manual_seed(0)
    with torch.no_grad(), without_tf32():
        result = model(*args, **kwargs)
    outputs: list[torch.Tensor] = []
    inputs: list[torch.Tensor] = []
    flatten(result, outputs, [])
    flatten((args, kwargs), inputs, [])
    return outputs, inputs


def _time(program: Prepared, outcome: Outcome) -> None:
    """Calls alternate, so that a drift in the machine's speed falls on both alike."""
    models = {"seconds": program.compiled}
    if program.example is not None and not program.example.is_linalg:
        models["eager_seconds"] = program.example.eager
    wait = (lambda: None) if program.target == "cpu" else torch.cuda.synchronize
    samples: dict[str, list[float]] = {name: [] for name in models}
    with progress("Timing"), torch.no_grad():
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
    threads = torch.get_num_threads()
    line = f"Time: {text.duration(times['seconds'])}"
    if "eager_seconds" in times:
        times["speedup"] = times["eager_seconds"] / times["seconds"]
        line += (
            f", eager {text.duration(times['eager_seconds'])}: {times['speedup']:.2f}x its speed"
        )
    outcome.facts |= times | {"threads": threads}
    where = f" on {threads} thread{'s' * (threads != 1)}" if program.target == "cpu" else ""
    outcome.lines.append(f"{line} (median of {rounds} calls{where}).")
