"""The part of `mlirpipe run` that compares a compiled model with eager PyTorch."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch

from mlirpipe.cli.check import check
from mlirpipe.cli.programs import Prepared
from mlirpipe.cli.terminal import Outcome, progress, users_code
from mlirpipe.report import text
from mlirpipe.report.agreement import default_tolerance, describe_error, without_tf32, worst_error
from mlirpipe.runtime.program.structure import flatten


def compare_with_eager(program: Prepared, arguments: argparse.Namespace, outcome: Outcome) -> None:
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
    if arguments.quantize and not arguments.tolerance:
        # No limit holds for what rounding costs a model. But each kernel must round as it was told.
        outcome.lines.append(f"Against {reference}, before quantising: {describe_error(error)}.")
        check(program, arguments, tolerance, outcome)
        outcome.facts |= {"matches": outcome.failure is None, "quantization_error": _finite(error)}
        return
    matches = error <= tolerance
    outcome.facts |= {"matches": matches, "relative_error": _finite(error), "tolerance": tolerance}
    verdict = f"{describe_error(error)} (at most {tolerance:g} allowed)"
    outcome.lines.append(f"{'Matches' if matches else 'DIFFERS from'} {reference}: {verdict}.")
    if arguments.quantize:
        outcome.facts["quantization_error"] = _finite(error)
    if not matches:
        outcome.failure = f"the result differs from {reference}: {verdict}"
        if getattr(program.example.model, "training", False):
            outcome.hints.append("The model is in training mode: eval() switches dropout off.")
    if arguments.check:
        check(program, arguments, tolerance, outcome)
    elif not matches:
        outcome.hints.append("Run again with --check to find the first scope that differs.")


def _finite(error: float) -> float | None:
    """JSON has no infinity."""
    return error if math.isfinite(error) else None


def _tensors_of_call(
    model: Callable[..., Any], program: Prepared
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Call `model`. Returns the tensors of its result, and those of its inputs afterwards."""
    args, kwargs = program.fresh_inputs()
    torch.manual_seed(0)
    with torch.no_grad(), without_tf32():
        result = model(*args, **kwargs)
    outputs: list[torch.Tensor] = []
    inputs: list[torch.Tensor] = []
    flatten(result, outputs, [])
    flatten((args, kwargs), inputs, [])
    return outputs, inputs
