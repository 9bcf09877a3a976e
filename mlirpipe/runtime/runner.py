"""Runs a program."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from mlirpipe.errors import InputError
from mlirpipe.runtime.binding import Binder, symbol_from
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
from mlirpipe.runtime.sizes import Symbolic, evaluator, value_of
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
        self._executor_for = executor_for
        self._calls_pytorch = any(isinstance(item, CallOp) for item in program.instructions)
        steps = [
            self._plan_step(item) if isinstance(item, RunPlan) else self._op_step(item)
            for item in program.instructions
        ]
        self._steps = list(zip(steps, _last_reads(program), strict=True))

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

    def run(self, inputs: Sequence[Any], sizes: list[int] | None = None) -> list[Any]:
        """`sizes` is what `binder.sizes` gave for these inputs, if the caller has asked already."""
        if sizes is None:
            sizes = self.binder.sizes(inputs) if self.program.example_sizes else []
        if sizes is None:
            raise InputError(self.binder.complaint(inputs))
        if not self._calls_pytorch:
            return self._run(inputs, sizes)
        # Casts that autocast asked for are already in the program.
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._run(inputs, sizes)

    def _run(self, inputs: Sequence[Any], sizes: list[int]) -> list[Any]:
        registers: dict[int, Any] = dict(enumerate(inputs))
        registers |= self.program.constants
        registers[SIZES] = sizes
        for step, finished in self._steps:
            step(registers)
            for number in finished:
                del registers[number]
        return [_read(item, registers) for item in self.program.outputs]

    def _refuse_overlap(self, tensors: Sequence[torch.Tensor]) -> None:
        spans = list(map(_span, tensors)) if self.program.written_inputs else []
        for written in self.program.written_inputs:
            start, end = spans[written]
            for position, (first, last) in enumerate(spans):
                if first < end and start < last and position != written and first < last:
                    raise InputError(
                        f"the model writes to input {written}, which shares memory with input "
                        f"{position}; pass a copy, or use torch.compile"
                    )

    def _plan_step(self, instruction: RunPlan) -> _Step:
        run = visible_to_profiler(instruction.plan, self._executor_for)
        # Layers repeat, so each distinct shape is computed once in a call.
        specs = dict.fromkeys(b.spec for b in instruction.inputs + instruction.outputs)
        numbers = {spec: number for number, spec in enumerate(specs)}
        evaluate = evaluator([instruction.sizes, *((spec.shape, spec.strides) for spec in specs)])
        reads = [(buffer, numbers[buffer.spec]) for buffer in instruction.inputs]
        writes = [(buffer, numbers[buffer.spec]) for buffer in instruction.outputs]
        updated = [
            (buffer.register, buffer.updates, instruction.inputs[buffer.updates])
            for buffer in instruction.outputs
            if buffer.updates is not None
        ]

        def step(registers: dict[int, Any]) -> None:
            sizes: Any
            layouts: Any
            sizes, *layouts = evaluate(registers[SIZES])
            inputs = [_dense(registers[b.register], b, layouts[n][0]) for b, n in reads]
            outputs = []
            for buffer, number in writes:
                if buffer.updates is not None:
                    outputs.append(inputs[buffer.updates])
                    continue
                _, dtype, _, device = buffer.spec
                tensor = torch.empty_strided(*layouts[number], dtype=dtype, device=device)
                registers[buffer.register] = tensor
                outputs.append(tensor if buffer.order is None else tensor.permute(buffer.order))
            run(inputs, outputs, sizes)
            for register, position, old in updated:
                registers[register] = registers[old.register]
                _finish_update(registers[register], inputs[position], old.order)

        return step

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


def _dense(tensor: torch.Tensor, buffer: Buffer, shape: tuple[int, ...]) -> torch.Tensor:
    """`tensor` as a kernel may read it. A fallback op need not return what it promised."""
    _, dtype, _, device = buffer.spec
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        expected = buffer.spec._replace(shape=shape)
        raise InputError(f"a kernel takes {expected}, but got {TensorSpec.of(tensor)}")
    if buffer.order is not None:
        tensor = tensor.permute(buffer.order)
    if tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    if not tensor.data_ptr() and tensor.numel():
        raise InputError(f"a kernel cannot read a {type(tensor).__name__} that holds no data")
    return tensor


def _finish_update(target: torch.Tensor, written: torch.Tensor, order: Any) -> None:
    """A plan has updated `written`, which is `target` as `_dense` gave it."""
    if written is target or written.data_ptr() == target.data_ptr():
        torch._C._increment_version((target,))
    else:
        (target if order is None else target.permute(order)).detach().copy_(written)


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
