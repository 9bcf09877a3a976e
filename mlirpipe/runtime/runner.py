"""Runs a program."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from mlirpipe.errors import InputError
from mlirpipe.runtime.binding import Binder, symbol_from
from mlirpipe.runtime.plan import Executor, Plan
from mlirpipe.runtime.plan_call import PlanCall
from mlirpipe.runtime.program import (
    CallOp,
    Operator,
    Program,
    Register,
    RunPlan,
    byte_range,
    registers_in,
)
from mlirpipe.runtime.shortcut import Shortcut, no_shortcut, shortcut_for
from mlirpipe.runtime.sizes import Symbolic, value_of
from mlirpipe.runtime.stepping import visible_to_profiler
from mlirpipe.runtime.structure import Structure, flatten, refill, unflatten

_Step = Callable[[dict[int, Any]], None]
SIZES = -1
"""The register that holds the list of the symbols' values."""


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

    def with_tensors(self, tensors: Sequence[Any], mutables: list[Any]) -> tuple[Any, Any]:
        """A copy of the call's `args` and `kwargs` that holds `tensors`."""
        values = unflatten(self.structure, iter(tensors), mutables)
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))


class Runner:
    """A program made ready to run. Safe to call from several threads.

    `executor_for` is asked once for each plan.
    """

    def __init__(self, program: Program, executor_for: Callable[[Plan], Executor]) -> None:
        self.program = program
        self.binder = Binder(program)
        self._executor_for, self._written = executor_for, set(program.written_inputs)
        self._shortcut: Shortcut | None = None
        self._calls_pytorch = any(isinstance(item, CallOp) for item in program.instructions)
        steps = [
            self._plan_step(item) if isinstance(item, RunPlan) else self._op_step(item)
            for item in program.instructions
        ]
        self._steps = list(zip(steps, _last_reads(program), strict=True))

    def shortcut(self, inputs: Sequence[torch.Tensor], is_oldest: bool) -> Shortcut:
        """A quicker way to `call`, for arguments like those of the first call that asks.

        A call goes to the oldest of a model's programs that serves it, so only that one may take
        calls of other sizes.
        """
        if self.program.example_sizes and not is_oldest:
            return no_shortcut
        if self._shortcut is None:
            self._shortcut = shortcut_for(self.program, inputs, self._executor_for, find_operator)
        return self._shortcut

    def call(self, arguments: Arguments, sizes: list[int] | None = None) -> Any:
        """Run on a call's own arguments, and return the model's own output structure."""
        signature = self.program.signature
        assert signature is not None
        self._refuse_overlap(arguments.tensors)
        outputs, mutables = iter(self.run(arguments.tensors, sizes)), list(arguments.mutables)
        result = unflatten(signature.result, outputs, mutables)
        for number, contents in signature.updates:
            refill(mutables[number], contents, outputs, mutables)
        return result

    def run(
        self, inputs: Any, sizes: list[int] | None = None, takes_inputs: bool = False
    ) -> list[Any]:
        """`sizes` is what `binder.sizes` gave for these inputs, if the caller has asked already.

        With `takes_inputs`, their list is emptied, and each is let go after its last use.
        """
        if sizes is None:
            sizes = self.binder.sizes(inputs) if self.program.example_sizes else []
        if sizes is None:
            raise InputError(self.binder.complaint(inputs))
        registers = dict(enumerate(inputs))
        if takes_inputs:
            inputs.clear()
        if not self._calls_pytorch:
            return self._run(registers, sizes)
        # Casts that autocast asked for are already in the program.
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._run(registers, sizes)

    def _run(self, registers: dict[int, Any], sizes: list[int]) -> list[Any]:
        registers |= self.program.constants
        registers[SIZES] = sizes
        for step, finished in self._steps:
            step(registers)
            for number in finished:
                del registers[number]
        return [_read(item, registers) for item in self.program.outputs]

    def _refuse_overlap(self, tensors: Sequence[torch.Tensor]) -> None:
        if not (written := self._written):
            return
        # In the order of addresses: how far the tensors so far reach, and the written ones.
        reach, written_reach = (0, 0), (0, 0)
        for (start, end), position in sorted(zip(map(_span, tensors), itertools.count())):
            limit, other = reach if position in written else written_reach
            if start < min(limit, end):
                changed, shared = (position, other) if position in written else (other, position)
                raise InputError(
                    f"the model writes to input {changed}, which shares memory with input "
                    f"{shared}; pass a copy, or use torch.compile"
                )
            reach = max(reach, (end, position))
            if position in written:
                written_reach = max(written_reach, (end, position))

    def _plan_step(self, instruction: RunPlan) -> _Step:
        call = PlanCall(instruction, visible_to_profiler(instruction.plan, self._executor_for))
        return lambda registers: call(registers, registers[SIZES])

    def _op_step(self, instruction: CallOp) -> _Step:
        function = find_operator(instruction.operator)
        template = map_aggregate((instruction.args, instruction.kwargs), self._link)

        def step(registers: dict[int, Any]) -> None:
            args, kwargs = map_aggregate(template, lambda arg: _read(arg, registers))
            registers[instruction.result] = function(*args, **kwargs)
            for source in instruction.sources:
                value = symbol_from(source, registers[source.register])
                if value < 1:
                    raise InputError(f"{instruction.operator.name} gave a size that is too small")
                registers[SIZES][source.symbol] = value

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


def _read(item: Any, registers: dict[int, Any]) -> Any:
    if isinstance(item, Register):
        return registers[item.number]
    return value_of(item, registers[SIZES]) if isinstance(item, Symbolic) else item


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses at which the tensor starts and ends."""
    start, end = (0, tensor.nbytes) if tensor.is_contiguous() else byte_range(tensor)
    return tensor.data_ptr(), tensor.data_ptr() + end - start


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
