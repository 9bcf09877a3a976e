"""Calls a small program of one plan with hardly more Python than an eager op has.

The general path takes arguments apart, finds a program and fills in registers, which costs as much
as ten small ops. This is the same work for one kind of call, written out as one function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu
from torch.autograd import profiler

from mlirpipe.runtime.plan import Executor, Plan
from mlirpipe.runtime.program import Program, Register, RunPlan
from mlirpipe.runtime.structure import Container, Structure

Shortcut = Callable[[tuple[Any, ...]], Any]
"""Takes the positional arguments. Returns None if they, or the moment, need the general path."""

_MOST_BYTES = 4 << 20
"""Of an arena, since a shortcut has its own. Programs that need more hide the general path."""

_SOURCE = """
def shortcut(args):
    if len(args) != {count} or not matches(*args) or profiler._is_profiler_enabled:
        return None
    if is_deterministic() or {has_other_threads}:
        return None
    {pointers}, = {addresses},
    if not ({has_memory}):
        return None
    try:
        frame = idle.pop()
    except IndexError:
        return None
    try:
        {outputs}, = {allocations},
        {stores}
        run(job, threads)
        {check}
    finally:
        idle.append(frame)
    return {result}
"""


def no_shortcut(_args: tuple[Any, ...]) -> None:
    return None


def shortcut_for(
    program: Program, inputs: Sequence[torch.Tensor], executor_for: Callable[[Plan], Executor]
) -> Shortcut:
    """For calls whose tensors are like `inputs`, which `program` has just served."""
    if not (_is_simple(program) and all(map(_is_plain, inputs))):
        return no_shortcut
    (call,) = program.instructions
    assert isinstance(call, RunPlan) and program.signature is not None
    frame = executor_for(call.plan).private_frame()  # type: ignore[attr-defined]
    threads = frame.placed[1]
    addresses = {
        "input": [f"p{buffer.register:d}" for buffer in call.inputs],
        "output": [f"r{buffer.register:d}.data_ptr()" for buffer in call.outputs],
    }
    stores = (
        f"cells[{cell}] = {addresses[space][position]}"
        for space, given in frame.given.items()
        for cell, position in given
    )
    results = ", ".join(f"r{register.number:d}" for register in program.outputs)
    source = _SOURCE.format(
        count=len(inputs),
        has_other_threads="False" if frame.is_small else "get_threads() != threads",
        pointers=", ".join(f"p{n}" for n in range(len(inputs))),
        addresses=", ".join(f"args[{n}].data_ptr()" for n in range(len(inputs))),
        has_memory=" and ".join(f"p{n}" for n in range(len(inputs))),
        outputs=", ".join(f"r{buffer.register:d}" for buffer in call.outputs),
        allocations=", ".join(f"empty(*layouts[{n}])" for n in range(len(call.outputs))),
        stores="; ".join(stores),
        check="frame.check()" * frame.has_checks,
        result=results if program.signature.result is None else f"({results},)",
    )
    shapes = {"dynamic_dims_sizes": [list(x.shape) for x in inputs]}
    strides = {"dynamic_dims_strides": [list(x.stride()) for x in inputs]}
    names = {
        "matches": TensorGuards(*inputs, **shapes, **strides).check,
        "layouts": [(b.spec.shape, b.spec.strides, b.spec.dtype) for b in call.outputs],
        "is_deterministic": torch._C._get_deterministic_algorithms,
        "get_threads": torch.get_num_threads,
        "empty": _empty_strided_cpu,
        "profiler": profiler,
        **{"idle": [frame], "cells": frame.cells, "job": frame.job_address},
        **{"run": frame.team.run, "threads": threads},
    }
    exec(source, names)
    return names.pop("shortcut")  # type: ignore[return-value]


def _is_simple(program: Program) -> bool:
    """One plan of fixed sizes for the CPU, which takes tensors and returns one or a tuple."""
    signature = program.signature
    if len(program.instructions) != 1 or program.example_sizes or signature is None:
        return False
    (call,) = program.instructions
    if not isinstance(call, RunPlan) or call.plan.target != "cpu" or program.constants:
        return False
    made = {Register(buffer.register) for buffer in call.outputs if buffer.updates is None}
    return (
        call.plan.arena_bytes <= _MOST_BYTES
        and len(made) == len(call.outputs)
        and all(isinstance(item, Register) and item in made for item in program.outputs)
        and not any(buffer.order for buffer in call.inputs)
        and not (signature.keywords or signature.updates)
        and _is_tuple_of_tensors(signature.arguments)
        and (signature.result is None or _is_tuple_of_tensors(signature.result))
    )


def _is_tuple_of_tensors(structure: Structure) -> bool:
    if not isinstance(structure, Container) or structure.kind is not tuple:
        return False
    return bool(structure.items) and all(item is None for _, item in structure.items)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.is_contiguous() and not tensor.is_neg()
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and is_dense
