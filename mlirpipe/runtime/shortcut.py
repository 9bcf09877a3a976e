"""Calls a small program with hardly more Python than an eager op has.

The general path takes arguments apart, finds a program and fills in registers, which costs as much
as ten small ops. This is the same work for one kind of call, written out as one function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._ops import OpOverload
from torch.autograd import profiler

from mlirpipe.runtime.binding import Binder
from mlirpipe.runtime.memory import result_maker
from mlirpipe.runtime.plan import Executor, Plan
from mlirpipe.runtime.program import (
    Buffer,
    CallOp,
    Operator,
    Program,
    Register,
    RunPlan,
    registers_in,
)
from mlirpipe.runtime.sizes import evaluator
from mlirpipe.runtime.structure import Container, Structure

Shortcut = Callable[[tuple[Any, ...]], Any]
"""Takes the positional arguments. Returns None if they, or the moment, need the general path."""

_MOST_BYTES, _MOST_OPS, _MOST_PAIRS = 4 << 20, 8, 64
"""Of its own arena, of PyTorch's ops, and of inputs to test for overlap. More gain little."""


def no_shortcut(_args: tuple[Any, ...]) -> None:
    return None


def shortcut_for(
    program: Program,
    inputs: Sequence[torch.Tensor],
    executor_for: Callable[[Plan], Executor],
    find_operator: Callable[[Operator], Any],
) -> Shortcut:
    """For calls whose tensors are like `inputs`, which `program` has just served."""
    if not (_is_simple(program, inputs) and all(map(_is_plain, inputs))):
        return no_shortcut
    calls = [item for item in program.instructions if isinstance(item, CallOp)]
    tensors = [*inputs, *program.constants.values()]
    # The guards see both of these, so PyTorch's ops need no `no_grad` and no autocast turned off.
    if calls and (torch._C._is_any_autocast_enabled() or any(x.requires_grad for x in tensors)):
        return no_shortcut
    writer = _Writer(program, inputs)
    for item in program.instructions:
        if isinstance(item, CallOp):
            writer.call(item, find_operator(item.operator))
        elif program.example_sizes:
            writer.run_dynamic_plan(item, executor_for(item.plan))
        else:
            writer.run_plan(item, executor_for(item.plan))
    return writer.finish()


class _Writer:
    """Register n is the variable `rn`, and an input's address is `pn`."""

    def __init__(self, program: Program, inputs: Sequence[torch.Tensor]) -> None:
        self._program, self._lines = program, list[str]()
        self._values: dict[str, Any] = {f"r{n:d}": x for n, x in program.constants.items()}
        shapes: list[list[Any]] = [list(x.shape) for x in inputs]
        strides: list[list[Any]] = [list(x.stride()) for x in inputs]
        if program.example_sizes:
            shapes = strides = [[None] * x.dim() for x in inputs]
        guards = TensorGuards(*inputs, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
        self._leave_if(f"len(args) != {len(inputs)} or not {self._name(guards.check)}(*args)")
        self._lines.append(f"{', '.join(f'r{n}' for n in range(len(inputs)))}, = args")
        if program.plans or program.written_inputs:
            self._lines += [f"p{n} = r{n}.data_ptr()" for n in range(len(inputs))]
            self._leave_if(f"not ({' and '.join(f'p{n}' for n in range(len(inputs)))})")
        for n in program.written_inputs:
            for other in set(range(len(inputs))) - {n}:
                self._leave_if(f"-{inputs[other].nbytes} < p{other} - p{n:d} < {inputs[n].nbytes}")

    def run_plan(self, call: RunPlan, executor: Any) -> None:
        frame = executor.private_frame()
        threads, idle = frame.placed[1], self._name([frame])
        self._leave_in_special_modes()
        if not frame.is_small:
            self._leave_if(f"{self._name(torch.get_num_threads)}() != {threads}")
        read = [buffer.register for buffer in call.inputs]
        for buffer in call.outputs:
            spec = buffer.spec
            layout = ", ".join(map(self._name, (spec.shape, spec.strides, spec.dtype)))
            made = f"{self._name(result_maker(spec.shape, spec.dtype))}({layout})"
            value = made if buffer.updates is None else f"r{read[buffer.updates]:d}"
            self._lines.append(f"r{buffer.register:d} = {value}")
        addresses = {
            "input": [f"p{register:d}" for register in read],
            "output": [f"r{buffer.register:d}.data_ptr()" for buffer in call.outputs],
        }
        # Another thread may have the frame.
        self._lines += [f"try: frame = {idle}.pop()", "except IndexError: return None", "try:"]
        cells = self._name(frame.cells)
        for space, given in frame.given.items():
            self._lines += [f" {cells}[{cell}] = {addresses[space][n]}" for cell, n in given]
        self._lines.append(f" {self._name(frame.team.run)}({frame.job_address}, {threads})")
        self._lines += [" frame.check()"] * frame.has_checks + [f"finally: {idle}.append(frame)"]
        if updated := [Register(b.register) for b in call.outputs if b.updates is not None]:
            self._lines.append(f"{self._name(torch._C._increment_version)}({self._spell(updated)})")

    def run_dynamic_plan(self, call: RunPlan, executor: Executor) -> None:
        """The guards have checked all but the inputs' sizes and strides."""
        self._leave_in_special_modes()
        self._leave_if(f"(symbols := {self._name(Binder(self._program).sizes)}(args)) is None")
        for buffer in call.inputs:
            order = f".permute({self._name(buffer.order)})" if buffer.order else ""
            self._leave_if(f"not r{buffer.register:d}{order}.is_contiguous()")
        layouts = [(buffer.spec.shape, buffer.spec.strides) for buffer in call.outputs]
        self._lines.append(f"layouts = {self._name(evaluator([*layouts, call.sizes]))}(symbols)")
        for n, buffer in enumerate(call.outputs):
            dtype = self._name(buffer.spec.dtype)
            make = f"{self._name(result_maker)}(layouts[{n}][0], {dtype})"
            self._lines.append(f"r{buffer.register:d} = {make}(*layouts[{n}], {dtype})")
        operands = ([Register(b.register) for b in each] for each in (call.inputs, call.outputs))
        arguments = ", ".join(map(self._spell, operands))
        self._lines.append(f"{self._name(executor.run)}({arguments}, layouts[-1])")

    def call(self, call: CallOp, function: Any) -> None:
        if isinstance(function, OpOverload):
            function = function._op  # Its own `__call__` is a Python function that only calls this.
        arguments = [*map(self._spell, call.args)]
        arguments += [f"**{{{self._name(k)}: {self._spell(v)}}}" for k, v in call.kwargs.items()]
        self._lines.append(f"r{call.result:d} = {self._name(function)}({', '.join(arguments)})")

    def finish(self) -> Shortcut:
        signature, outputs = self._program.signature, self._program.outputs
        result = outputs[0] if signature and signature.result is None else outputs
        lines = ["def shortcut(args):", *self._lines, f"return {self._spell(result)}"]
        exec("\n ".join(lines), self._values)
        return self._values.pop("shortcut")

    def _leave_in_special_modes(self) -> None:
        """The profiler needs a span for each kernel, and deterministic mode fills new memory."""
        is_deterministic = self._name(torch._C._get_deterministic_algorithms)
        self._leave_if(f"{self._name(profiler)}._is_profiler_enabled or {is_deterministic}()")

    def _leave_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return None")

    def _spell(self, value: Any) -> str:
        if isinstance(value, Register):
            return f"r{value.number:d}"
        if not registers_in(value):
            return self._name(value)
        items = "".join(f"{self._spell(item)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"

    def _name(self, value: Any) -> str:
        """Values are passed by name, so nothing but numbers of the program gets into the code."""
        self._values[name := f"v{len(self._values)}"] = value
        return name


def _is_simple(program: Program, inputs: Sequence[torch.Tensor]) -> bool:
    """It takes tensors, returns one or a tuple, and any plan comes first."""
    signature, instructions = program.signature, program.instructions
    if signature is None or signature.keywords or signature.updates:
        return False
    if program.example_sizes and not _only_runs_a_plan(program):
        return False
    count = len(program.inputs)
    starts_with_plan = bool(instructions) and isinstance(instructions[0], RunPlan)
    rest = instructions[starts_with_plan:]
    return (
        all(_is_simple_plan(item, program, inputs) for item in instructions[:starts_with_plan])
        and len(rest) <= _MOST_OPS
        and all(isinstance(item, CallOp) and _is_simple_op(item) for item in rest)
        and len(program.written_inputs) * count <= _MOST_PAIRS
        and all(isinstance(item, Register) for item in program.outputs)
        and _is_tuple_of_tensors(signature.arguments)
        and (signature.result is None or _is_tuple_of_tensors(signature.result))
    )


def _only_runs_a_plan(program: Program) -> bool:
    """Which makes new tensors, whatever the strides of its inputs."""
    match program.instructions:
        case [RunPlan() as call] if not (program.needs_strides or program.written_inputs):
            return all(buffer.updates is None for buffer in call.outputs)
    return False


def _is_simple_plan(call: Any, program: Program, inputs: Sequence[torch.Tensor]) -> bool:
    if call.plan.target != "cpu" or not all(_is_read_in_place(b, inputs) for b in call.inputs):
        return False
    # With run-time sizes it has no arena of its own, but the one that all plans share.
    return bool(program.example_sizes) or call.plan.arena_bytes <= _MOST_BYTES


def _is_read_in_place(buffer: Buffer, inputs: Sequence[torch.Tensor]) -> bool:
    if buffer.register >= len(inputs):
        return False
    tensor = inputs[buffer.register]
    return (tensor.permute(buffer.order) if buffer.order else tensor).is_contiguous()


def _is_simple_op(call: CallOp) -> bool:
    return call.operator.name.startswith(("aten.", "_operator:"))


def _is_tuple_of_tensors(structure: Structure) -> bool:
    if not isinstance(structure, Container) or structure.kind is not tuple:
        return False
    return bool(structure.items) and all(item is None for _, item in structure.items)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.permute(tensor.dim_order()).is_contiguous() and not tensor.is_neg()
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and is_dense
