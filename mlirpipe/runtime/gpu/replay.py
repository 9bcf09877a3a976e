"""A plan's launches for one set of sizes, made ready once and queued many times.

The second time, they become a CUDA graph. After that, a call costs the host one launch, and an
update for each kernel whose input or output has moved.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu.driver import (
    Argument,
    Buffer,
    Call,
    DeviceError,
    Driver,
    Function,
    Graph,
    MappedBuffer,
)
from mlirpipe.runtime.gpu.limits import POINTER_ALIGNMENT, check_grid, resident_blocks
from mlirpipe.runtime.program.plan import Launch, LibraryCall, Plan, Scalar, Slot, TensorMap
from mlirpipe.runtime.torch.stepping import profiler_span
from mlirpipe.sizes import Size, Symbolic, evaluator

Tensors = Sequence[torch.Tensor]

_STATUS_BYTES = 4
_LIBRARY_DTYPES = {
    "f16": torch.half,
    "bf16": torch.bfloat16,
    "tf32": torch.float,
    "f32": torch.float,
    "f64": torch.double,
}


class Values(dict[Size, int]):
    """The number that each size stands for."""

    def __missing__(self, number: int) -> int:
        return number

    def each(self, sizes: Sequence[Size]) -> tuple[int, ...]:
        return tuple(self[size] for size in sizes)


def _evaluator(item: object) -> Callable[[Sequence[int]], Values]:
    sizes = list(dict.fromkeys(_sizes_in(item)))
    evaluate = evaluator(sizes)
    return lambda symbols: Values(zip(sizes, evaluate(symbols), strict=True))


def _sizes_in(item: object) -> Iterator[Size]:
    if isinstance(item, Symbolic):
        yield item
    elif isinstance(item, tuple) or hasattr(item, "__dataclass_fields__"):
        for part in item if isinstance(item, tuple) else vars(item).values():
            yield from _sizes_in(part)


@dataclass(eq=False)
class LoadedPlan:
    """A plan whose code and weights are on a device."""

    plan: Plan
    driver: Driver
    functions: dict[str, list[Function]]
    weights: Tensors

    @cached_property
    def plan_sizes(self) -> Callable[[Sequence[int]], Values]:
        return _evaluator((self.plan.arena_bytes, self.plan.steps))

    @cached_property
    def kernel_sizes(self) -> dict[str, Callable[[Sequence[int]], Values]]:
        """A kernel has symbols of its own, whose values each step gives."""
        return {name: _evaluator(code) for name, code in self.plan.kernels.items()}


class _Launch(NamedTuple):
    step: int
    launch: Launch
    function: Function
    grid: tuple[int, ...]


class Replay:
    """Serves one call at a time: `point_at` its tensors, launch, and `release` them."""

    def __init__(self, loaded: LoadedPlan, symbols: Sequence[int]) -> None:
        self._plan, self._driver = loaded.plan, loaded.driver
        self._values = loaded.plan_sizes(symbols)
        self._kernel_values = [
            loaded.kernel_sizes[step.kernel](self._values.each(step.sizes))
            for step in self._plan.steps
        ]
        self.arena_bytes = self._values[self._plan.arena_bytes]
        with torch.inference_mode(False):
            has_checks = any(code.checks for code in self._plan.kernels.values())
            words = torch.zeros if has_checks else torch.empty
            shape = len(self._plan.steps), POINTER_ALIGNMENT // _STATUS_BYTES
            self.status = words(shape, dtype=torch.int32, device=self._driver.device)[:, 0]
        self._tensors: dict[str, Tensors] = {"weight": loaded.weights}
        self._by_step = [list(self._launches(loaded, n)) for n in range(len(self._plan.steps))]
        self._needed: dict[tuple[str, int], int] = {}
        for slot in (slot for step in self._plan.steps for slot in step.slots):
            if slot.space in ("input", "output"):
                key = slot.space, slot.position
                self._needed[key] = max(self._needed.get(key, 0), self._values[slot.nbytes])
        self._has_run = False
        self._graphs: list[tuple[int, Graph | None]] = []
        """Each with its first step. cuBLAS is called between graphs, through torch."""
        self._users: dict[tuple[str, int], list[tuple[Graph, int, _Launch]]] = defaultdict(list)
        self._addresses: dict[tuple[str, int], int] = {}
        """What the graphs hold for each tensor that may move between calls."""

    def point_at(self, inputs: Tensors, outputs: Tensors, arena: torch.Tensor) -> None:
        given = {"input": list(inputs), "output": list(outputs)}
        for (space, position), nbytes in self._needed.items():
            tensor = given[space][position]
            if not tensor.numel():  # A clamped index may still read it.
                given[space][position] = tensor.new_zeros(nbytes, dtype=torch.uint8)
            elif tensor.nbytes < nbytes:
                raise InputError(f"{space} {position} has {tensor.nbytes} bytes, not {nbytes}")
        self._tensors |= {**given, "arena": [arena]}

    def release(self) -> None:
        self._tensors = {"weight": self._tensors["weight"]}

    def launch(self, stream: int) -> None:
        if not self._has_run:  # Sizes that come only once are not worth a graph.
            self._has_run = True
            return self.launch_each()
        if self._graphs:
            self._update_graphs()
        else:
            self._build_graphs()
        for step, graph in self._graphs:
            self._call_library(step)
            if graph:
                graph.launch(stream)

    def launch_each(self) -> None:
        stream = self._driver.stream()
        for number in range(len(self._plan.steps)):
            self.launch_step(number, stream)

    def launch_step(self, number: int, stream: int | None = None) -> None:
        stream = self._driver.stream() if stream is None else stream
        with profiler_span(self._plan.steps[number]), self._naming(number):
            self._call_library(number)
            for launch in self._by_step[number]:
                self._driver.launch(self._call(launch), stream)

    @contextmanager
    def _naming(self, step: int) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            raise type(error)(f"{self._plan.steps[step]}: {error}") from None

    def _launches(self, loaded: LoadedPlan, step: int) -> Iterator[_Launch]:
        name = self._plan.steps[step].kernel
        launches = self._plan.kernels[name].launches
        for launch, function in zip(launches, loaded.functions[name], strict=True):
            grid = self._kernel_values[step].each(launch.grid)
            if launch.is_persistent:
                grid = (min(grid[0], resident_blocks(launch, self._driver)), *grid[1:])
            if grid != launch.grid:
                with self._naming(step):
                    check_grid(grid)
            if math.prod(grid):
                yield _Launch(step, launch, function, grid)

    # Graphs

    def _build_graphs(self) -> None:
        steps, kernels = self._plan.steps, self._plan.kernels
        starts = [n for n, step in enumerate(steps) if not n or kernels[step.kernel].library]
        graphs = []
        self._users.clear()
        for start, end in itertools.pairwise([*starts, len(steps)]):
            launches = [launch for own in self._by_step[start:end] for launch in own]
            graph = self._driver.graph(list(map(self._call, launches))) if launches else None
            graphs.append((start, graph))
            for position, launch in enumerate(launches):
                assert graph is not None
                for key in self._movable(launch):
                    self._users[key].append((graph, position, launch))
        self._addresses = {
            (space, n): self._tensors[space][n].data_ptr() for space, n in self._users
        }
        self._graphs = graphs

    def _movable(self, launch: _Launch) -> set[tuple[str, int]]:
        slots, arguments = self._plan.steps[launch.step].slots, launch.launch.arguments
        numbers = [each.slot if isinstance(each, TensorMap) else each for each in arguments]
        used = [slots[n] for n in numbers if isinstance(n, int) and n < len(slots)]
        return {
            (slot.space, 0 if slot.space == "arena" else slot.position)
            for slot in used
            if slot.space != "weight"
        }

    def _update_graphs(self) -> None:
        now = {(space, n): self._tensors[space][n].data_ptr() for space, n in self._users}
        if now == self._addresses:
            return
        moved = [key for key in now if now[key] != self._addresses.get(key)]
        stale = {(graph, n): launch for key in moved for graph, n, launch in self._users[key]}
        self._addresses = {}  # If this is interrupted, the next call updates everything.
        for (graph, position), launch in stale.items():
            graph.update(position, self._call(launch))
        self._addresses = now

    # Arguments

    def _call(self, ready: _Launch) -> Call:
        arguments = [self._argument(ready.step, each) for each in ready.launch.arguments]
        step = self._plan.steps[ready.step]
        return Call(step, ready.function, ready.launch, ready.grid, arguments)

    def _argument(self, step: int, wanted: int | Scalar | TensorMap) -> Argument:
        if isinstance(wanted, int):
            return self._buffer(step, wanted)
        values = self._kernel_values[step]
        if isinstance(wanted, Scalar):
            return values[wanted.value]
        shape, strides = values.each(wanted.shape), values.each(wanted.strides)
        described = replace(wanted, offset=values[wanted.offset], shape=shape, strides=strides)
        return MappedBuffer(self._buffer(step, wanted.slot), described)

    def _buffer(self, number: int, position: int) -> Buffer:
        step = self._plan.steps[number]
        if position == len(slots := step.slots):
            return Buffer(self.status.data_ptr() + POINTER_ALIGNMENT * number, _STATUS_BYTES, True)
        tensor, offset = self._locate(slots[position])
        nbytes = self._values[slots[position].nbytes]
        is_written = position >= len(step.reads) or not (position or step.writes)  # Or updated.
        return Buffer(tensor.data_ptr() + offset, nbytes, is_written)

    def _locate(self, slot: Slot) -> tuple[torch.Tensor, int]:
        if slot.space == "arena":
            return self._tensors["arena"][0], self._values[slot.position]
        return self._tensors[slot.space][slot.position], 0

    def _call_library(self, number: int) -> None:
        step = self._plan.steps[number]
        if call := self._plan.kernels[step.kernel].library:
            _multiply(call, *(self._matrices(call, number, side) for side in range(3)))

    def _matrices(self, call: LibraryCall, step: int, side: int) -> torch.Tensor:
        position, shape, strides = call.operands[side]
        slot, values = self._plan.steps[step].slots[position], self._kernel_values[step]
        tensor, start = self._locate(slot)
        memory = tensor.detach().view(-1).view(torch.uint8)[start:][: self._values[slot.nbytes]]
        elements = memory.view(_LIBRARY_DTYPES[call.dtype])
        return elements.as_strided(values.each(shape), values.each(strides))


def _multiply(
    call: LibraryCall, left: torch.Tensor, right: torch.Tensor, result: torch.Tensor
) -> None:
    """With the precision that held when compiling, whatever torch's setting is now."""
    matmul = torch.backends.cuda.matmul
    setting, is_rounded = matmul.fp32_precision, call.dtype == "tf32"
    if left.dtype != torch.float or is_rounded == (setting == "tf32"):
        torch.bmm(left, right, out=result)
        return
    matmul.fp32_precision = "tf32" if is_rounded else "ieee"
    try:
        torch.bmm(left, right, out=result)
    finally:
        matmul.fp32_precision = setting
