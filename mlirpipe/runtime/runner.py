"""Runs a program."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from mlirpipe.errors import InputError
from mlirpipe.runtime.plan import Executor, Plan
from mlirpipe.runtime.program import (
    Buffer,
    CallOp,
    Operator,
    Program,
    Register,
    RunPlan,
    TensorSpec,
    byte_range,
    registers_in,
)
from mlirpipe.runtime.stepping import visible_to_profiler
from mlirpipe.runtime.structure import Structure, flatten, refill, unflatten

_Step = Callable[[dict[int, Any]], None]


class Arguments(NamedTuple):
    """The arguments of one call, taken apart."""

    structure: Structure
    keywords: tuple[str, ...]
    tensors: list[torch.Tensor]
    mutables: list[Any]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        keywords = tuple(sorted(kwargs))
        tensors: list[torch.Tensor] = []
        mutables: list[Any] = []
        structure = flatten((*args, *[kwargs[name] for name in keywords]), tensors, mutables)
        try:
            hash(structure)
        except TypeError as error:
            if "numpy.ndarray" in str(error):
                raise InputError(
                    "an input is a numpy.ndarray; pass a tensor, as from torch.from_numpy(array)"
                ) from None
            raise InputError(f"inputs must be tensors or plain values; got an {error}") from None
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_nested:
                raise InputError("sparse and nested tensors cannot be inputs")
        return cls(structure, keywords, tensors, mutables)


class Runner:
    """A program made ready to run. Safe to call from several threads.

    `executor_for` is asked once for each plan.
    """

    def __init__(self, program: Program, executor_for: Callable[[Plan], Executor]) -> None:
        self.program = program
        self._executor_for = executor_for
        self._calls_pytorch = any(isinstance(item, CallOp) for item in program.instructions)
        steps = [
            self._plan_step(item) if isinstance(item, RunPlan) else self._op_step(item)
            for item in program.instructions
        ]
        self._steps = list(zip(steps, _last_reads(program), strict=True))

    def call(self, arguments: Arguments) -> Any:
        """Run on a call's own arguments, and return the model's own output structure."""
        signature = self.program.signature
        assert signature is not None
        self._refuse_overlap(arguments.tensors)
        outputs, mutables = iter(self.run(arguments.tensors)), list(arguments.mutables)
        result = unflatten(signature.result, outputs, mutables)
        for number, contents in signature.updates:
            refill(mutables[number], contents, outputs, mutables)
        return result

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if not self._calls_pytorch:
            return self._run(inputs)
        # Casts that autocast asked for are already in the program.
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._run(inputs)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        registers = dict(enumerate(inputs)) | self.program.constants
        for step, finished in self._steps:
            step(registers)
            for number in finished:
                del registers[number]
        outputs = self.program.outputs
        return [registers[item.number] if isinstance(item, Register) else item for item in outputs]

    def _refuse_overlap(self, tensors: Sequence[torch.Tensor]) -> None:
        for written in self.program.written_inputs:
            for position, other in enumerate(tensors):
                if position != written and _overlap(tensors[written], other):
                    raise InputError(
                        f"the model writes to input {written}, which shares memory with input "
                        f"{position}; pass a copy, or use torch.compile"
                    )

    def _plan_step(self, instruction: RunPlan) -> _Step:
        run = visible_to_profiler(instruction.plan, self._executor_for)

        def step(registers: dict[int, Any]) -> None:
            inputs = [_dense(registers[buffer.register], buffer) for buffer in instruction.inputs]
            outputs = []
            for buffer in instruction.outputs:
                tensor = registers[buffer.register] = buffer.spec.empty()
                outputs.append(tensor if buffer.order is None else tensor.permute(buffer.order))
            run(inputs, outputs)

        return step

    def _op_step(self, instruction: CallOp) -> _Step:
        function = find_operator(instruction.operator)
        template = map_aggregate((instruction.args, instruction.kwargs), self._link)

        def step(registers: dict[int, Any]) -> None:
            args, kwargs = map_aggregate(
                template, lambda arg: registers[arg.number] if isinstance(arg, Register) else arg
            )
            registers[instruction.result] = function(*args, **kwargs)

        return step

    def _link(self, arg: Any) -> Any:
        if isinstance(arg, Operator):
            return find_operator(arg)
        if not isinstance(arg, Program):
            return arg
        body = Runner(arg, self._executor_for)
        result = arg.signature.result if arg.signature else None
        return lambda *inputs: unflatten(result, iter(body.run(inputs)), [])


def find_operator(operator: Operator) -> Any:
    module, _, path = operator.name.rpartition(":")
    root = importlib.import_module(module) if module else torch.ops
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        raise InputError(
            f"the program calls {operator.name}; import the library that defines it first"
        ) from None


def _dense(tensor: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    """`tensor` as a kernel may read it. A fallback op need not return what it promised."""
    shape, dtype, _, device = buffer.spec
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise InputError(f"a kernel takes {buffer.spec}, but got {TensorSpec.of(tensor)}")
    if buffer.order is not None:
        tensor = tensor.permute(buffer.order)
    if tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if not tensor.data_ptr():
        raise InputError(f"a kernel cannot read a {type(tensor).__name__} that holds no data")
    return tensor


def _overlap(left: torch.Tensor, right: torch.Tensor) -> bool:
    def span(tensor: torch.Tensor) -> tuple[int, int]:
        start, end = byte_range(tensor)
        return tensor.data_ptr(), tensor.data_ptr() + end - start

    starts, ends = zip(span(left), span(right), strict=True)
    return max(starts) < min(ends)


def _last_reads(program: Program) -> list[list[int]]:
    """For each instruction, the registers that nothing reads after it."""
    last: dict[int, int] = {}
    for position, item in enumerate(program.instructions):
        if isinstance(item, RunPlan):
            numbers = [buffer.register for buffer in item.inputs + item.outputs]
        else:
            numbers = [item.result, *registers_in((item.args, item.kwargs))]
        last.update(dict.fromkeys(numbers, position))
    finished: list[list[int]] = [[] for _ in program.instructions]
    returned = {item.number for item in program.outputs if isinstance(item, Register)}
    for number in last.keys() - returned:
        finished[last[number]].append(number)
    return finished
