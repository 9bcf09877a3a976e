"""The emulator as a `Driver`, so that the launcher runs the same code with it as with a GPU."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mlirpipe.rounding import ceil_div
from mlirpipe.runtime.gpu.assembler import assemble
from mlirpipe.runtime.gpu.driver import (
    Argument,
    Buffer,
    Call,
    DeviceError,
    Function,
    Graph,
    Limits,
    Mapped,
    MappedBuffer,
    Pointer,
    Values,
)
from mlirpipe.runtime.gpu.emulator import ptx
from mlirpipe.runtime.gpu.emulator.counts import Counts
from mlirpipe.runtime.gpu.emulator.estimate import estimate_seconds
from mlirpipe.runtime.gpu.emulator.machine import Kernel, buffers_in
from mlirpipe.runtime.gpu.specs import SECTOR_BYTES, spec_of
from mlirpipe.runtime.program.plan import Launch

_DEFAULT_SHARED_BYTES = 48 * 1024
"""What a block gets unless its function has been allowed more."""


class EmulatedDriver:
    """A GPU of one architecture whose memory is the CPU's.

    With `sampled_blocks`, only that many blocks of each launch run and their counts are scaled
    up: results are then incomplete, which is enough for an estimate of time.
    """

    def __init__(self, arch: str, sampled_blocks: int | None = None) -> None:
        self.spec, self.sampled_blocks = spec_of(arch), sampled_blocks
        self.device = torch.device("cpu")
        self.limits = Limits(
            self.spec.capability, (13, 0), self.spec.block_shared_bytes, self.spec.multiprocessors
        )
        self.step_counts: list[Counts] = []
        """What each piece of work did in the latest call of `time`."""
        self._sources: dict[Kernel, bytes] = {}
        self._allowed_shared: dict[Kernel, int] = {}
        self._recording = threading.local()

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stream(self) -> int:
        return 0

    def load(self, code: bytes, entries: Sequence[str]) -> list[Function]:
        module = ptx.parse(code.decode())
        kernels = [Kernel(module, entry) for entry in entries]
        self._sources |= dict.fromkeys(kernels, code)
        return [Function(k, k.static_shared_bytes, k.function.max_threads) for k in kernels]

    def allow_dynamic_shared(self, function: Function, nbytes: int) -> None:
        self._allowed_shared[function.handle] = nbytes

    def upload(self, weight: torch.Tensor) -> torch.Tensor:
        return weight

    def keep_for_stream(self, tensors: Sequence[torch.Tensor]) -> None:
        """A launch here has finished when it returns."""

    def launch(self, call: Call, values: Values, stream: int) -> None:
        grid: Any = tuple(values[position] for position in call.grid)
        if not all(grid):
            return
        arguments = [_argument(each, values) for each in call.arguments]
        try:
            self._run(call.function.handle, replace(call.launch, grid=grid), arguments)
        except DeviceError as error:
            raise type(error)(f"{call.step}: {error}") from None

    def _run(self, kernel: Kernel, launch: Launch, arguments: Sequence[Argument]) -> None:
        by_default = _DEFAULT_SHARED_BYTES - kernel.static_shared_bytes
        if launch.dynamic_shared_bytes > self._allowed_shared.get(kernel, by_default):
            raise DeviceError("the launch asks for more shared memory than was allowed")
        total = math.prod(launch.grid)
        blocks = np.linspace(0, total - 1, min(self.sampled_blocks or total, total)).round()
        counts = kernel.run(launch, arguments, blocks.astype(np.int64))
        if len(blocks) < total:
            counts = counts.scaled(total / len(blocks))
            whole = sum(ceil_div(each.nbytes, SECTOR_BYTES) for each in buffers_in(arguments))
            counts.footprint_sectors = min(counts.footprint_sectors, whole)
        if (launches := getattr(self._recording, "launches", None)) is not None:
            launches.append((kernel, launch, counts))

    def graph(self, calls: Sequence[Call], values: Values) -> Graph:
        return _Graph(self, calls, values)

    def is_capturing(self) -> bool:
        return False

    def time(self, work: Sequence[Callable[[], None]]) -> list[float]:
        """Estimates, from the counts: nothing here is measured."""
        seconds, step_counts = [], []
        for queue in work:
            launches: list[tuple[Kernel, Launch, Counts]] = []
            self._recording.launches = launches
            try:
                queue()
            finally:
                self._recording.launches = None
            seconds.append(sum(self._estimate(*launch) for launch in launches))
            step_counts.append(sum((counts for _, _, counts in launches), Counts()))
        self.step_counts = step_counts
        return seconds

    def _estimate(self, kernel: Kernel, launch: Launch, counts: Counts) -> float:
        resources = assemble(self._sources[kernel], self.spec.arch)[launch.entry]
        resources = resources._replace(static_shared_bytes=kernel.static_shared_bytes)
        return estimate_seconds(self.spec, launch, counts, resources)


@dataclass(eq=False)
class _Graph:
    driver: EmulatedDriver
    calls: Sequence[Call]
    values: Values

    def launch(self, stream: int) -> None:
        for call in self.calls:
            self.driver.launch(call, self.values, stream)


def _argument(given: Pointer | Mapped | int, values: Values) -> Argument:
    if isinstance(given, int):
        return values[given]
    if isinstance(given, Pointer):
        return _buffer(given, values)
    pointer, described = given
    shape, strides = (tuple(values[n] for n in x) for x in (described.shape, described.strides))
    offset = values[described.offset] - values[pointer.offset]
    described = replace(described, offset=offset, shape=shape, strides=strides)
    return MappedBuffer(_buffer(pointer, values), described)


def _buffer(pointer: Pointer, values: Values) -> Buffer:
    address = values[pointer.base] + values[pointer.offset]
    return Buffer(address, values[pointer.nbytes], pointer.writable)
