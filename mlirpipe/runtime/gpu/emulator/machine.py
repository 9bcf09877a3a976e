"""Runs a launch: lays out memory, then takes batches of blocks through the code."""

import math
from collections.abc import Sequence

import numpy as np

# Importing these fills HANDLERS.
from mlirpipe.runtime.gpu.emulator import arithmetic, transfers, warp  # noqa: F401
from mlirpipe.runtime.gpu.emulator.counts import Counts
from mlirpipe.runtime.gpu.emulator.memory import (
    BUFFER_SHIFT,
    FIRST_GLOBAL,
    LOCAL_BASE,
    GlobalBuffer,
    GlobalMemory,
    LocalMemory,
    Memory,
    SharedMemory,
)
from mlirpipe.runtime.gpu.emulator.ptx import (
    BasicBlock,
    Fault,
    Function,
    Instruction,
    Module,
    leaves,
)
from mlirpipe.runtime.gpu.emulator.threads import HANDLERS, Threads, executes
from mlirpipe.runtime.plan import Launch
from mlirpipe.runtime.rounding import ceil_div, round_up

BATCH_THREADS = 16384
"""Enough to spread the cost of a numpy call, few enough for registers to stay in the cache."""
MAX_BRANCHES = 20_000_000
"""A batch that takes more is taken to hang."""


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

    def _narrowest_store(self, space: str) -> int:
        sizes = (transfers.stored_bytes(i, space) for i in self.function.instructions)
        return min(filter(None, sizes), default=16)

    def run(
        self,
        launch: Launch,
        arguments: Sequence[tuple[np.ndarray, bool]],
        blocks: np.ndarray | None = None,
    ) -> Counts:
        """Each argument is its bytes and whether it may be written. `blocks` picks only some."""
        expected = len(self.function.parameters)
        if len(arguments) != expected:
            raise Fault(f"{launch.entry} takes {expected} arguments, not {len(arguments)}")
        buffers = [
            GlobalBuffer(f"argument {position}", data, writable, self._global_cell)
            for position, (data, writable) in enumerate(arguments)
        ]
        counts = Counts()
        blocks = np.arange(math.prod(launch.grid)) if blocks is None else blocks
        batches = ceil_div(len(blocks) * math.prod(launch.block), BATCH_THREADS)
        with np.errstate(all="ignore"):
            for batch in np.array_split(blocks, batches):
                threads = Threads(batch, launch.grid, launch.block, counts)
                self._prepare(threads, buffers, launch.dynamic_shared_bytes)
                _run_function(threads, self.module, self.function)
        counts.footprint_sectors = sum(int(buffer.touched_sectors.sum()) for buffer in buffers)
        return counts

    def _prepare(self, threads: Threads, buffers: list[GlobalBuffer], dynamic_bytes: int) -> None:
        threads.memory = Memory(
            GlobalMemory(threads, self._constants + buffers),
            SharedMemory(threads, self.static_shared_bytes + dynamic_bytes, self._shared_cell),
            LocalMemory(threads, self._sizes["local"]),
        )
        threads.symbols |= {name: np.array([[at]]) for name, at in self._addresses.items()}
        first = FIRST_GLOBAL + len(self._constants)
        for number, name in enumerate(self.function.parameters, first):
            threads.parameters[name] = {0: np.array([[number << BUFFER_SHIFT]], np.uint64)}


def _run_function(threads: Threads, module: Module, function: Function) -> None:
    """Threads that part at a branch run one side, then the other, and go on together."""
    threads.temporaries = function.temporaries
    # Each path: the block it is at, the block where it stops, and the threads on it.
    paths = [(0, len(function.blocks), threads.mask)]
    for _ in range(MAX_BRANCHES):
        if not paths:
            return
        position, stop, mask = paths.pop()
        if position == stop:
            continue
        block = function.blocks[position]
        threads.activate(mask)
        _run_block(threads, module, block)
        if block.branch is None:
            paths.append((position + 1, stop, mask))
            continue
        assert block.target is not None
        threads.counts.instructions += threads.active_warps
        jumping = _guarded(threads, block.branch)
        staying = mask & ~jumping
        if not staying.any():
            paths.append((block.target, stop, mask))
        elif not jumping.any():
            paths.append((position + 1, stop, mask))
        else:
            paths.append((block.rejoin, stop, mask))
            paths += [(block.target, block.rejoin, jumping), (position + 1, block.rejoin, staying)]
    raise Fault(f"{function.name} does not finish")


def _guarded(threads: Threads, instruction: Instruction) -> np.ndarray:
    if instruction.guard is None:
        return threads.mask
    return threads.mask & (threads.read(instruction.guard, "pred") != instruction.guard_negated)


def _run_block(threads: Threads, module: Module, block: BasicBlock) -> None:
    mask = threads.mask
    threads.counts.instructions += threads.active_warps * len(block.instructions)
    for instruction in block.instructions:
        threads.activate(_guarded(threads, instruction))
        try:
            if not threads.active_warps:
                pass
            elif instruction.opcode == "call":
                _call(threads, module, instruction)
            elif instruction.opcode in HANDLERS:
                HANDLERS[instruction.opcode](threads, instruction)
            else:
                raise Fault("the emulator does not know this instruction")
        except Fault as fault:
            raise Fault(f"{fault}, at `{instruction.text}`") from None
        threads.activate(mask)
        for name in instruction.last_uses:
            threads.registers.pop(name, None)


def _call(threads: Threads, module: Module, instruction: Instruction) -> None:
    *results, name, arguments = instruction.operands
    if name not in module.functions:
        raise Fault(f"calls {name}, which is not defined")
    callee = module.functions[str(name)]
    caller = threads.registers, threads.parameters, threads.temporaries
    values = [threads.parameters[str(argument)] for argument in leaves(arguments)]
    frame = dict(zip(callee.parameters, values, strict=True))
    threads.registers, threads.parameters = {}, frame
    _run_function(threads, module, callee)
    threads.registers, threads.parameters, threads.temporaries = caller
    for result in leaves(results):
        threads.parameters[str(result)] = frame[str(callee.result)]


@executes("bar", "barrier")
def barrier(threads: Threads, instruction: Instruction) -> None:
    if instruction.operands != [0] or "sync" not in instruction.modifiers:
        raise Fault("the emulator knows only the barrier of a whole block")
    whole = np.asarray(threads.mask.all(axis=1, keepdims=True))
    threads.require(whole, "is at a divergent barrier: not all threads of its block reach it")
    threads.barriers_passed = threads.barriers_passed + whole
    threads.counts.barriers += int(whole.sum()) * (threads.shape[0] // len(whole))
    threads.memory.shared.pass_barrier()


@executes("trap")
def trap(threads: Threads, _: Instruction) -> None:
    threads.require(~threads.mask, "reached a trap")
