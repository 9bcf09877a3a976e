"""A `.mlir` file as MODEL: inputs to run it on, and what it should return for them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch_mlir import ir

from mlirpipe.cli.opt.source import check_limits, read_source
from mlirpipe.errors import InputError, OutOfRangeError
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.evaluate import evaluate
from mlirpipe.index_ir.tensor import CallResult, Graph, in_order
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import new_context
from mlirpipe.mlir.parsing import parse_module
from mlirpipe.passes.fuse import Fuse
from mlirpipe.tuning.measuring.values import random_operands


def read_linalg(path: str) -> tuple[list[torch.Tensor], Callable[..., Any] | None]:
    """Random inputs, and the function as torch evaluates it; None if an op has no evaluation."""
    graph = _graph(path)
    if any(isinstance(tensor, CallResult) for tensor in in_order(graph.results)):
        return next(random_operands(graph.arguments)), None

    def evaluation(*inputs: torch.Tensor) -> list[torch.Tensor]:
        results = evaluate(graph, [tensor.cpu() for tensor in inputs])
        return [result.to(inputs[0].device) for result in results] if inputs else results

    usable = None
    # NaN would match NaN and show nothing, so the first inputs with finite results are taken.
    for inputs in random_operands(graph.arguments):
        with suppress(OutOfRangeError):
            is_finite = all(result.isfinite().all() for result in evaluation(*inputs))
            usable = inputs if is_finite else usable or inputs
            if is_finite:
                break
    if usable is None:
        raise InputError(f"no random inputs pass the checks in {path}")
    return usable, evaluation


def _graph(path: str) -> Graph:
    """The file's entry function as a graph, before any pass that could change a result."""
    source = read_source(path)
    check_limits(source)
    module = parse_module(source.content, source.name, new_context())
    with module.context, ir.Location.unknown():
        Fuse().prepare(module.operation.opview)
        candidates = functions.entry_points(module)
        candidates = [each for each in candidates if builder.name_of(each) == "main"] or candidates
        if len(candidates) != 1:
            raise InputError(f"{path} must have exactly one function, or one called @main")
        return functions.read_function(candidates[0])
