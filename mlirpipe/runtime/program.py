"""A whole model: compiled plans, with PyTorch's ops between them.

A program is plain data. Its instructions read and write numbered registers, of which the first
hold the inputs. Its sizes may hold symbols, which each call reads from registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from mlirpipe.runtime.plan import Plan
from mlirpipe.runtime.sizes import Size, is_static, value_of
from mlirpipe.runtime.structure import Container, Structure, describe
from mlirpipe.runtime.summary import OpRecord, Summary


class TensorSpec(NamedTuple):
    shape: tuple[Size, ...]
    dtype: torch.dtype
    strides: tuple[Size, ...]
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.device)

    @property
    def is_static(self) -> bool:
        return is_static(*self.shape, *self.strides)

    def at(self, symbols: Sequence[Size]) -> "TensorSpec":
        """With these values for the symbols."""
        shape, strides = (
            tuple([value_of(size, symbols) for size in sizes])
            for sizes in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def empty(self, device: torch.device | str | None = None) -> torch.Tensor:
        device = device or self.device
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def __str__(self) -> str:
        where = "" if self.device.type == "cpu" else f" on {self.device}"
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{where}"


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Where the tensor starts and ends in its storage."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + length * tensor.element_size()


@dataclass(frozen=True)
class Register:
    number: int


def registers_in(arguments: Any) -> list[int]:
    """The numbers of the registers among nested lists, tuples and dicts."""
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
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
    spec: TensorSpec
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
class Operator:
    """A function by name: `aten.add.Tensor`, `higher_order.cond`, or `math:ceil` for Python's."""

    name: str


@dataclass(frozen=True)
class CallOp:
    """An op that PyTorch runs.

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
    inputs: tuple[TensorSpec | None, ...]
    """None for an input that is not a tensor of a known shape."""
    constants: dict[int, torch.Tensor]
    """By register: weights that PyTorch's ops read, and the buffers that the model updates."""
    instructions: tuple[RunPlan | CallOp, ...]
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

    @property
    def plans(self) -> list[Plan]:
        """Every plan, those inside branches and loops too."""
        found = []
        for instruction in self.instructions:
            if isinstance(instruction, RunPlan):
                found.append(instruction.plan)
                continue
            bodies = [arg for arg in instruction.args if isinstance(arg, Program)]
            found += [plan for body in bodies for plan in body.plans]
        return found


def describe_call(arguments: Structure, keywords: tuple[str, ...], specs: Any) -> str:
    """A call's arguments for a message, such as `(float32[2, 3], scale=2)`."""
    assert isinstance(arguments, Container)
    supply = iter(specs)
    parts = [describe(item, supply) for _, item in arguments.items]
    names = [""] * (len(parts) - len(keywords)) + [f"{name}=" for name in keywords]
    return f"({', '.join(name + part for name, part in zip(names, parts, strict=True))})"
