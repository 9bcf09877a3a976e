"""Runs a launch: lays out memory, then takes batches of blocks through the code."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.runtime.gpu.driver import Argument, Buffer, MappedBuffer

# Importing these fills HANDLERS.
from mlirpipe.runtime.gpu.emulator import arithmetic, transfers, warp  # noqa: F401
from mlirpipe.runtime.gpu.emulator.barriers import MOST_MBARRIERS, Barriers
from mlirpipe.runtime.gpu.emulator.bulk import check_tensor_map
from mlirpipe.runtime.gpu.emulator.control import run_function
from mlirpipe.runtime.gpu.emulator.counts import Counts
from mlirpipe.runtime.gpu.emulator.memory import (
    BUFFER_SHIFT,
    FIRST_GLOBAL,
    LOCAL_BASE,
    GlobalBuffer,
    GlobalMemory,
    LocalMemory,
    Memory,
)
from mlirpipe.runtime.gpu.emulator.ptx import Fault, Module
from mlirpipe.runtime.gpu.emulator.shared import SharedMemory
from mlirpipe.runtime.gpu.emulator.threads import Threads
from mlirpipe.runtime.gpu.emulator.warpgroup import Products, check_registers
from mlirpipe.runtime.program.plan import Launch

BATCH_THREADS = 16384
"""Enough to spread the cost of a numpy call, few enough for registers to stay in the cache."""
_TENSOR_MAP_BYTES = 128


class Kernel:
    """An entry point, and where its variables lie."""

    def __init__(self, module: Module, entry: str) -> None:
        if entry not in module.functions:
            raise Fault(f"the PTX has no function {entry}")
        self.module, self.function = module, module.functions[entry]
        self._constants: list[GlobalBuffer] = []
        self._addresses: dict[str, int] = {}
        self._sizes = {"shared": 0, "local": 0}
        variables = module.variables_of(self.function)
        # Dynamic shared memory, which has no size, comes after the static.
        for name, variable in sorted(variables.items(), key=lambda item: item[1].nbytes is None):
            if variable.space not in self._sizes:
                self._addresses[name] = FIRST_GLOBAL + len(self._constants) << BUFFER_SHIFT
                data = np.frombuffer(variable.initial.ljust(variable.nbytes or 0, b"\0"), np.uint8)
                self._constants.append(GlobalBuffer(name, data, writable=False, cell_bytes=1))
                continue
            start = round_up(self._sizes[variable.space], variable.alignment)
            self._addresses[name] = start + (LOCAL_BASE if variable.space == "local" else 0)
            self._sizes[variable.space] = start + (variable.nbytes or 0)
        self.static_shared_bytes = self._sizes["shared"]
        self._global_cell, self._shared_cell = map(self._narrowest_store, ("global", "shared"))
        has_mbarriers = any(i.opcode == "mbarrier" for i in self.function.instructions)
        self._mbarriers = MOST_MBARRIERS if has_mbarriers else 0

    def _narrowest_store(self, space: str) -> int:
        sizes = (transfers.stored_bytes(i, space) for i in self.function.instructions)
        return min(filter(None, sizes), default=16)

    def run(
        self, launch: Launch, arguments: Sequence[Argument], blocks: np.ndarray | None = None
    ) -> Counts:
        """`blocks` picks only some."""
        expected = len(self.function.parameters)
        if len(arguments) != expected:
            raise Fault(f"{launch.entry} takes {expected} arguments, not {len(arguments)}")
        buffers: dict[Buffer, GlobalBuffer] = {}
        for position, argument in enumerate(arguments):
            if isinstance(argument, MappedBuffer):
                check_tensor_map(argument)
            for source in set(buffers_in([argument])) - buffers.keys():
                data, name = _bytes_at(source), f"argument {position}"
                buffers[source] = GlobalBuffer(
                    name, data, source.writable, self._global_cell, source
                )
        counts = Counts()
        blocks = np.arange(math.prod(launch.grid)) if blocks is None else blocks
        batches = ceil_div(len(blocks) * math.prod(launch.block), BATCH_THREADS)
        with np.errstate(all="ignore"):
            for batch in np.array_split(blocks, batches):
                threads = Threads(batch, launch.grid, launch.block, counts, self._mbarriers)
                self._prepare(threads, list(buffers.values()), launch.dynamic_shared_bytes)
                self._pass(threads, arguments, list(buffers))
                run_function(threads, self.module, self.function)
                if threads.memory.shared.bulk_stores.pending or threads.products.pending:
                    raise Fault("a block ends while a bulk store or a wgmma reads its memory")
                check_registers(threads)
        counts.footprint_sectors = sum(int(each.touched_sectors.sum()) for each in buffers.values())
        return counts

    def _prepare(self, threads: Threads, buffers: list[GlobalBuffer], dynamic_bytes: int) -> None:
        threads.memory = Memory(
            GlobalMemory(threads, self._constants + buffers),
            SharedMemory(threads, self.static_shared_bytes + dynamic_bytes, self._shared_cell),
            LocalMemory(threads, self._sizes["local"]),
        )
        threads.barriers = Barriers(threads)
        threads.products = Products(threads, self.function.max_registers)
        threads.symbols |= {name: np.array([[at]]) for name, at in self._addresses.items()}

    def _pass(self, threads: Threads, arguments: Sequence[Argument], buffers: list[Buffer]) -> None:
        for name, argument in zip(self.function.parameters, arguments, strict=True):
            if isinstance(argument, MappedBuffer):
                address = _TENSOR_MAP_BYTES * len(threads.tensor_maps)
                threads.symbols[name], threads.tensor_maps[address] = (
                    np.array([[address]]),
                    argument,
                )
                continue
            if isinstance(argument, Buffer):
                number = FIRST_GLOBAL + len(self._constants) + buffers.index(argument)
                argument = number << BUFFER_SHIFT
            threads.parameters[name] = {0: np.array([[argument]], np.int64).view(np.uint64)}


def buffers_in(arguments: Sequence[Argument]) -> list[Buffer]:
    found = (each.buffer if isinstance(each, MappedBuffer) else each for each in arguments)
    return [each for each in found if isinstance(each, Buffer)]


def _bytes_at(buffer: Buffer) -> np.ndarray:
    if not buffer.nbytes:
        return np.zeros(0, np.uint8)
    return np.ctypeslib.as_array((ctypes.c_uint8 * buffer.nbytes).from_address(buffer.address))
