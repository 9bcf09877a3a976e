"""`mlirpipe run --check`."""

import argparse
import functools
import math
import warnings
from typing import Any

import torch

import mlirpipe
from mlirpipe.cli.options import compile_keywords
from mlirpipe.cli.programs import Prepared
from mlirpipe.cli.terminal import Outcome, progress
from mlirpipe.import_.capture.capture import root_module
from mlirpipe.report.agreement import describe_error
from mlirpipe.report.culprit import Comparison, Tapped, compare_kernels, compare_modules
from mlirpipe.runtime.program.arguments import Arguments


def check(
    program: Prepared, arguments: argparse.Namespace, tolerance: float, outcome: Outcome
) -> None:
    """Find what is wrong: compare each kernel with its linalg, and then each module with eager."""
    with progress("Checking each kernel"):
        inputs = Arguments.of(*program.fresh_inputs())
        kernels = compare_kernels(program.compiled._serve(inputs), inputs, arguments.tolerance)
    culprit, modules = _first_that_differs(kernels), []
    if culprit is None:
        worst = describe_error(max((kernel.error for kernel in kernels), default=0.0))
        outcome.lines.append(
            f"All {len(kernels)} kernel calls match their linalg: {worst} at most."
        )
    assert program.example is not None
    if culprit is None and outcome.failure and not program.example.is_linalg:
        with progress("Checking each module"):
            eager = [f"root.{pattern}".rstrip(".") for pattern in arguments.eager]  # See `Tapped`.
            keywords = compile_keywords(arguments) | {"eager": eager}
            compile_model = functools.partial(mlirpipe.compile, **keywords)
            modules = compare_modules(
                _tapped(program), program.fresh_inputs, compile_model, tolerance
            )
        culprit = _first_that_differs(modules)
        if culprit is None:
            outcome.lines.append(
                "Each module matches eager when its output is kept, so the fault is in what "
                "passes between kernels, or in a pass that works across modules."
            )
    outcome.facts["check"] = {
        "kernel_calls": len(kernels),
        "module_values": len(modules),
        "first_difference": culprit and _facts(culprit),
    }
    if culprit is not None:
        outcome.lines.append(f"The first scope that differs is {culprit}.")
        outcome.failure = f"the first scope that differs is {culprit}"


def _first_that_differs(comparisons: list[Comparison]) -> Comparison | None:
    return next((comparison for comparison in comparisons if comparison.differs), None)


def _tapped(program: Prepared) -> Tapped:
    assert program.example is not None
    model = program.example.model
    if isinstance(model, torch.export.ExportedProgram):
        with warnings.catch_warnings(action="ignore"):
            model = torch.export.unflatten(model)
    return Tapped(model, root_module(model))


def _facts(culprit: Comparison) -> dict[str, Any]:
    return {
        "scope": culprit.scope,
        "compared": culprit.subject,
        "source": culprit.source,
        "relative_error": culprit.error if math.isfinite(culprit.error) else None,
    }
