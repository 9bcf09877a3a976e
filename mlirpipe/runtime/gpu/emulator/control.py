"""Takes threads through a function: branches, calls, and turns for those that wait for others."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from mlirpipe.runtime.gpu.emulator.ptx import (
    BasicBlock,
    Fault,
    Function,
    Instruction,
    Module,
    leaves,
)
from mlirpipe.runtime.gpu.emulator.threads import HANDLERS, Threads, executes

MAX_BRANCHES = 20_000_000
"""A batch that takes more is taken to hang."""


@dataclass(eq=False)
class _Path:
    """Threads that are at the same basic block, and go on together as far as `stop`."""

    position: int
    stop: int
    mask: np.ndarray
    parent: "_Path | None"
    """The path that they rejoin there."""
    branches: int = 0
    """The paths that have parted from this one, and that it waits for."""


def run_function(threads: Threads, module: Module, function: Function) -> None:
    """Threads that part at a branch run one side, then the other, and go on together.

    A side that has to wait, at a barrier or for an mbarrier, gives the others their turns.
    """
    threads.temporaries, barriers = function.temporaries, threads.barriers
    paths, idle_turns = deque([_Path(0, len(function.blocks), threads.mask, None)]), 0
    for _ in range(MAX_BRANCHES):
        if not paths:
            return
        path = paths.pop()
        if (barriers.stalled & path.mask).any():
            is_waiting = True
        elif path.position == path.stop:
            is_waiting = False
            if path.parent:
                path.parent.branches -= 1
                paths += [] if path.parent.branches else [path.parent]
        else:
            barriers.is_polling, block = False, function.blocks[path.position]
            threads.activate(path.mask)
            _run_block(threads, module, block)
            following = _follow(threads, path, block)
            is_waiting = barriers.is_polling and following == [path]
            paths += [] if is_waiting else following
        idle_turns = idle_turns + 1 if is_waiting else 0
        if is_waiting:
            paths.appendleft(path)
        if idle_turns > len(paths):
            paths.append(_stop_waiting_to_rejoin(paths))
            idle_turns = 0
    raise Fault(f"{function.name} does not finish")


def _follow(threads: Threads, path: _Path, block: BasicBlock) -> list[_Path]:
    """The paths that go on from the end of `block`."""
    path.position += 1
    if block.branch is None:
        return [path]
    assert block.target is not None
    threads.counts.instructions += threads.active_warps
    jumping = _guarded(threads, block.branch)
    staying = path.mask & ~jumping
    if not staying.any():
        path.position = block.target
    elif jumping.any():
        sides = (block.target, jumping), (path.position, staying)
        path.position, path.branches = block.rejoin, len(sides)
        return [_Path(start, block.rejoin, mask, path) for start, mask in sides]
    return [path]


def _stop_waiting_to_rejoin(waiting: deque[_Path]) -> _Path:
    """A GPU does not hold threads back for the other side of a branch, so let some go on alone."""
    busy = np.zeros((1, 1), bool)
    for path in waiting:
        busy = busy | path.mask
    for path in waiting:
        while (parent := path.parent) is not None:
            arrived = parent.mask & ~busy
            if arrived.any():
                parent.mask = parent.mask & busy
                if parent.parent:
                    parent.parent.branches += 1
                return _Path(parent.position, parent.stop, arrived, parent.parent)
            path = parent
    raise Fault("deadlock: every thread that is left waits at a barrier or for an mbarrier")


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
    run_function(threads, module, callee)
    threads.registers, threads.parameters, threads.temporaries = caller
    for result in leaves(results):
        threads.parameters[str(result)] = frame[str(callee.result)]


@executes("trap")
def trap(threads: Threads, _: Instruction) -> None:
    threads.require(~threads.mask, "reached a trap")
