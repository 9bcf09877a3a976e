"""Queues a plan's launches, call after call, at any sizes.

From the second call they are a CUDA graph. A call then costs the host one launch, and an update
for each kernel whose sizes or addresses have changed.
"""

import itertools
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime.cpu.native.language import array
from mlirpipe.runtime.gpu.driver import DeviceError, Graph
from mlirpipe.runtime.gpu.limits import MAX_GRID, POINTER_ALIGNMENT, check_grid
from mlirpipe.runtime.gpu.loaded import STATUS_BYTES, LoadedPlan
from mlirpipe.runtime.gpu.records import Operands
from mlirpipe.runtime.torch.stepping import profiler_span

Tensors = Sequence[torch.Tensor]


class Replay:
    """Serves one call at a time: `resize` it, point it at tensors, launch, and `release` them.

    After each step among the `gates`, the launching methods call their `check`.
    """

    def __init__(self, loaded: LoadedPlan, gates: Collection[int] = ()) -> None:
        self._loaded, self._plan, self._driver = loaded, loaded.plan, loaded.driver
        self._gates, self._values = gates, array(loaded.initial)
        self._numbers = np.frombuffer(self._values, np.int64)
        self._varying = np.array(loaded.varying, np.intp)
        self._grids = np.array(list(loaded.varying_grids), np.intp).reshape(-1, len(MAX_GRID))
        self._symbols: Sequence[int] | None = None
        with torch.inference_mode(False):
            has_checks = any(code.checks for code in self._plan.kernels.values())
            words = torch.zeros if has_checks else torch.empty
            shape = len(self._plan.steps), POINTER_ALIGNMENT // STATUS_BYTES
            self.status = words(shape, dtype=torch.int32, device=self._driver.device)[:, 0]
        self._values[loaded.status] = self.status.data_ptr()
        self._operands = Operands(self._driver.device, loaded.operands)
        self._held: object = None
        """The memory of this call that its caller may not be holding."""
        self._has_run = False
        self._graphs: list[tuple[int, Graph | None, int]] = []
        """Each with its first and last step. cuBLAS and the gates come between graphs."""

    def resize(self, symbols: tuple[int, ...]) -> int:
        """Returns the bytes that the arena needs."""
        if symbols != self._symbols:
            self._symbols = None
            self._numbers[self._varying] = self._loaded.evaluate(symbols)
            if (self._numbers[self._grids] > MAX_GRID).any():
                self._refuse_grid()
            self._symbols = symbols
        return self._values[self._loaded.arena_bytes]

    def point_at_usual(self, inputs: Tensors, outputs: Tensors, arena: torch.Tensor) -> bool:
        """False unless all are on the device, aligned, large enough, not empty, and apart."""
        self._values[self._loaded.arena] = arena.data_ptr()
        return self._operands.take(self._values, inputs, outputs)

    def point_at(self, inputs: Tensors, outputs: Tensors, arena: torch.Tensor) -> None:
        """The caller has checked their devices and alignment."""
        given = {"input": list(inputs), "output": list(outputs)}
        for (space, position), (address, needed) in self._loaded.operands.items():
            tensor, nbytes = given[space][position], self._values[needed]
            if not tensor.numel():  # A clamped index may still read it.
                tensor = given[space][position] = tensor.new_zeros(nbytes, dtype=torch.uint8)
            elif tensor.nbytes < nbytes:
                raise InputError(f"{space} {position} has {tensor.nbytes} bytes, not {nbytes}")
            self._values[address] = tensor.data_ptr()
        self._operands.check_apart(self._values)
        self._values[self._loaded.arena], self._held = arena.data_ptr(), (given, arena)

    def release(self) -> None:
        self._held = None

    def launch(self, stream: int, check: Callable[["Replay"], None]) -> None:
        if not self._has_run:  # A plan that runs only once is not worth a graph.
            self._has_run = True
            return self.launch_each(stream, check)
        self._graphs = self._graphs or self._built_graphs()
        for first, graph, last in self._graphs:
            if first in self._loaded.products:
                self._loaded.products[first].launch(self._values)
            if graph:
                graph.launch(stream)
            if last in self._gates:
                check(self)

    def launch_each(self, stream: int, check: Callable[["Replay"], None]) -> None:
        for number in range(len(self._plan.steps)):
            self.launch_step(number, stream)
            if number in self._gates:
                check(self)

    def launch_step(self, number: int, stream: int | None = None) -> None:
        stream = self._driver.stream() if stream is None else stream
        with profiler_span(self._plan.steps[number]):
            if number in self._loaded.products:
                self._loaded.products[number].launch(self._values)
            for call in self._loaded.calls[number]:
                self._driver.launch(call, self._values, stream)

    def _each(self, positions: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._values[position] for position in positions)

    def _refuse_grid(self) -> None:
        for grid, step in self._loaded.varying_grids.items():
            try:
                check_grid(self._each(grid))
            except DeviceError as error:
                raise DeviceError(f"{step}: {error}") from None

    def _built_graphs(self) -> list[tuple[int, Graph | None, int]]:
        cuts = {0, *self._loaded.products, *(n + 1 for n in self._gates), len(self._plan.steps)}
        graphs = []
        for start, end in itertools.pairwise(sorted(cuts)):
            calls = [call for own in self._loaded.calls[start:end] for call in own]
            graph = self._driver.graph(calls, self._values) if calls else None
            graphs.append((start, graph, end - 1))
        return graphs
