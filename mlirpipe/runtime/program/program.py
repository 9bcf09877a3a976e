"""A whole model: compiled plans, with PyTorch's ops between them.

A program is plain data. Its instructions read and write numbered registers, of which the first
hold the inputs. Its sizes may hold symbols, which each call reads from registers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlirpipe.runtime.program.plan import Plan
from mlirpipe.runtime.program.structure import Container, Structure, describe
from mlirpipe.runtime.program.summary import OpRecord, Summary
from mlirpipe.sizes import Size, value_of


class Layout(NamedTuple):
    """A tensor without its elements. Dtypes and devices have torch's names: `float32`, `cuda:0`."""

    shape: tuple[Size, ...]
    dtype: str
    strides: tuple[Size, ...]
    device: str = "cpu"

    def at(self, symbols: Sequence[Size]) -> "Layout":
        """With these values for the symbols."""
        shape, strides = (
            tuple([value_of(size, symbols) for size in sizes])
            for sizes in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def __str__(self) -> str:
        where = "" if self.device == "cpu" else f" on {self.device}"
        return f"{self.dtype}{list(self.shape)}{where}"


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    steps = zip(shape, strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if math.prod(shape) else 0


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor of a saved program. The compiler's programs hold torch's tensors in its place."""

    layout: Layout
    memory: Any
    """A NumPy vector of bytes, from its first element to its last."""

    @property
    def nbytes(self) -> int:
        return len(self.memory)


@dataclass(frozen=True)
class Register:
    number: int


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to all that nested lists, tuples, dicts and slices hold."""
    if isinstance(value, list | tuple):
        items = [map_leaves(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves([value.start, value.stop, value.step], function))
    return function(value)


def registers_in(arguments: Any) -> list[int]:
    leaves: list[Any] = []
    map_leaves(arguments, leaves.append)
    return [leaf.number for leaf in leaves if isinstance(leaf, Register)]


@dataclass(frozen=True)
class Source:
    """Where a symbol comes from: a number that is `scale * symbol + offset`."""

    symbol: int
    register: int
    dim: int | None = None
    """The number is this size of the register's tensor; with None, the register's int."""
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Guard:
    """A condition on the inputs' sizes, without which the program would be wrong."""

    margin: Size
    """The condition holds where this is not negative."""
    text: str


@dataclass(frozen=True)
class Buffer:
    """A tensor that a plan reads or writes."""

    register: int
    spec: Layout
    order: tuple[int, ...] | None = None
    """The plan sees the dimensions in this order, which spares channels-last tensors a copy."""
    updates: int | None = None
    """For an output: the position of the plan's input whose memory it is written to."""


@dataclass(frozen=True)
class RunPlan:
    plan: Plan
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: tuple[Size, ...] = ()
    """The value of each of the plan's own symbols, in those of the program."""


@dataclass(frozen=True)
class View:
    """Other sizes and strides for a tensor's memory. If `base` is not as expected, for a copy's."""

    result: int
    base: Buffer
    spec: Layout
    offset: Size
    """In elements."""


@dataclass(frozen=True)
class Operator:
    """By name, an op such as `aten.add.Tensor`, or a part of a module, such as `math:ceil`."""

    name: str


@dataclass(frozen=True)
class CallOp:
    """An op that PyTorch runs, unless it is a copy, a branch, a loop or a check of sizes.

    Arguments nest lists, tuples and dicts of: None, numbers, strings, torch's dtypes, devices,
    layouts and memory formats, `Symbolic`, `Register`, `Operator`, and `Program` for a branch or
    loop body.
    """

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int
    record: OpRecord | None = None
    """None for what only moves data about: views, copies and picking one of several results."""
    sources: tuple[Source, ...] = ()
    """The symbols that are read from its result: sizes that depend on data."""


Instruction = RunPlan | View | CallOp
CONTROL_FLOW = ("higher_order.cond", "higher_order.while_loop")
"""The ops with bodies that a native entry runs itself."""


def registers_of(item: Instruction) -> list[int]:
    """Those that it reads or writes."""
    if isinstance(item, RunPlan):
        return [buffer.register for buffer in item.inputs + item.outputs]
    if isinstance(item, View):
        return [item.result, item.base.register]
    return [item.result, *registers_in((item.args, item.kwargs))]


@dataclass(frozen=True)
class Signature:
    """How a call's Python values map to a program's tensors."""

    arguments: Structure
    """Of the positional arguments, then the keyword arguments in the order of their names."""
    keywords: tuple[str, ...]
    result: Structure
    updates: tuple[tuple[int, Container], ...] = ()
    """New contents for the mutable containers among the arguments that the model changes."""


@dataclass(frozen=True)
class Program:
    inputs: tuple[Layout | None, ...]
    """None for an input that is not a tensor of a known shape."""
    constants: dict[int, Any]
    """By register: weights that PyTorch's ops read, and the buffers that the model updates."""
    instructions: "tuple[Instruction, ...]"
    outputs: tuple[Any, ...]
    """Each is a `Register`, a `Symbolic` or a plain value."""
    summary: Summary
    written_inputs: tuple[int, ...] = ()
    needs_strides: bool = False
    """Whether results depend on the inputs' strides, as a returned view of an input does."""
    signature: Signature | None = None
    """None when the inputs and outputs are flat lists."""
    sources: tuple[Source, ...] = ()
    """The symbols that are read from the inputs."""
    guards: tuple[Guard, ...] = ()
    example_sizes: tuple[int, ...] = ()
    """For every symbol, its value in the call that was compiled, or a typical one."""
    features: tuple[str, ...] = ()
    """Those of the CPU that it was compiled for, if it has no plan to name them."""

    @property
    def plans(self) -> list[Plan]:
        """Every plan, those inside branches and loops too."""
        found = []
        for instruction in self.instructions:
            if isinstance(instruction, RunPlan):
                found.append(instruction.plan)
            elif isinstance(instruction, CallOp):
                bodies = [arg for arg in instruction.args if isinstance(arg, Program)]
                found += [plan for body in bodies for plan in body.plans]
        return found

    @property
    def state(self) -> set[int]:
        """The registers of the constants that a call writes."""
        written = set()
        for item in self.instructions:
            if isinstance(item, RunPlan):
                updated = (buffer.updates for buffer in item.outputs)
                written |= {item.inputs[n].register for n in updated if n is not None}
            elif isinstance(item, CallOp) and item.operator.name == "aten.copy_.default":
                written.add(item.args[0].number)
        return written & self.constants.keys()


def describe_call(arguments: Structure, keywords: tuple[str, ...], specs: Any) -> str:
    """A call's arguments for a message, such as `(float32[2, 3], scale=2)`."""
    assert isinstance(arguments, Container)
    supply = iter(specs)
    parts = [describe(item, supply) for _, item in arguments.items]
    names = [""] * (len(parts) - len(keywords)) + [f"{name}=" for name in keywords]
    return f"({', '.join(name + part for name, part in zip(names, parts, strict=True))})"
