"""Instructions that move data: loads, stores, asynchronous copies and atomics."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlirpipe.runtime.gpu.emulator.barriers import MBARRIER_BYTES
from mlirpipe.runtime.gpu.emulator.bulk import copy_in_bulk
from mlirpipe.runtime.gpu.emulator.memory import LocalMemory
from mlirpipe.runtime.gpu.emulator.ptx import TYPE_BYTES, Address, Fault, Instruction, leaves
from mlirpipe.runtime.gpu.emulator.threads import Threads, dtype_of, executes

_SPACES = ("global", "const", "shared", "shared::cta", "local", "param")
_ATOMICS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def stored_bytes(instruction: Instruction, space: str) -> int | None:
    """How much each thread writes if the instruction may write to `space`."""
    if "bulk_group" in instruction.modifiers:
        return 1 if space == "global" else None
    if instruction.opcode == "mbarrier" and space == "shared":
        return MBARRIER_BYTES
    if instruction.which("ca", "cg") and instruction.opcode == "cp" and space == "shared":
        size = instruction.operands[2]
        assert isinstance(size, int)
        return size
    named = instruction.which(*_SPACES) or space
    if instruction.opcode not in ("st", "atom", "red") or not named.startswith(space):
        return None
    elements = len(leaves(instruction.operands[1])) if instruction.opcode == "st" else 1
    return TYPE_BYTES[instruction.type] * elements


@executes("ld")
def load(threads: Threads, instruction: Instruction) -> None:
    targets, source = leaves(instruction.operands[0]), instruction.operands[1]
    dtype, name = dtype_of(instruction.type), instruction.which(*_SPACES)
    if name == "param":
        assert isinstance(source, Address)
        for position, target in enumerate(targets):
            bits = threads.parameters[str(source.base)][source.offset + position * dtype.itemsize]
            threads.write(target, bits.astype(f"u{dtype.itemsize}").view(dtype))
        return
    address = threads.address(source)
    space = threads.memory.space(name, threads, address)
    size = dtype.itemsize * len(targets)
    if instruction.used_bytes is None:
        values = space.load(address, size).view(dtype)
    else:
        threads.require(address % size == 0, f"is misaligned: {size} bytes at {{:#x}}", address)
        values = _load_used(space.load, address, size, instruction.used_bytes).view(dtype)
    for position, target in enumerate(targets):
        threads.write(target, np.ascontiguousarray(values[..., position]))


def _load_used(
    load: Callable[[np.ndarray, int], np.ndarray], address: np.ndarray, size: int, used: int
) -> np.ndarray:
    """Only the used bytes need be in bounds. Each aligned run of them counts as an access."""
    everything = (1 << size) - 1
    if used & everything == everything:
        return load(address, size)
    if not used & everything:
        return np.full((1, 1, size), 0xFF, np.uint8)
    halves = [_load_used(load, address + at, size // 2, used >> at) for at in (0, size // 2)]
    return np.concatenate(np.broadcast_arrays(*halves), axis=-1)


@executes("st")
def store(threads: Threads, instruction: Instruction) -> None:
    target, name = instruction.operands[0], instruction.which(*_SPACES)
    size = TYPE_BYTES[instruction.type]
    values = [threads.read(source, f"b{8 * size}") for source in leaves(instruction.operands[1])]
    if name == "param":
        assert isinstance(target, Address)
        fields = threads.parameters.setdefault(str(target.base), {})
        for position, value in enumerate(values):
            offset = target.offset + position * size
            kept = fields.get(offset, value).astype(value.dtype)
            fields[offset] = np.where(threads.mask, value, kept)
        return
    address = threads.address(target)
    data = np.stack(np.broadcast_arrays(*values), axis=-1).view(np.uint8)
    if name == "global" and "volatile" in instruction.modifiers:
        threads.memory.global_.store(address, data, is_volatile=True)
    else:
        threads.memory.space(name, threads, address).store(address, data)


@executes("cp")
def copy_asynchronously(threads: Threads, instruction: Instruction) -> None:
    if "bulk" in instruction.modifiers:
        return copy_in_bulk(threads, instruction)
    copies = threads.memory.shared.copies
    if instruction.which("commit_group", "wait_all"):
        copies.commit()
    if instruction.which("wait_group", "wait_all"):
        groups_left = instruction.operands[0] if instruction.operands else 0
        assert isinstance(groups_left, int)
        copies.wait(groups_left)
        threads.counts.async_waits += threads.active_warps / (groups_left + 1)
    if instruction.which("ca", "cg"):
        _start_copy(threads, instruction)
    elif not instruction.which("commit_group", "wait_group", "wait_all"):
        raise Fault("the emulator does not know this kind of copy")


def _start_copy(threads: Threads, instruction: Instruction) -> None:
    """A fourth operand says how many bytes to read; the rest are filled with zeros."""
    target, source, size, *rest = instruction.operands
    assert isinstance(size, int)
    wanted = threads.read(rest[0] if rest else size, "u32")
    threads.require(
        (wanted == 0) | (wanted == size), "copies {} bytes: the emulator knows all or none", wanted
    )
    mask, reading = threads.mask, wanted != 0
    data = np.zeros((1, 1, size), np.uint8)
    if (mask & reading).any():
        threads.activate(mask & reading)
        threads.counts.async_requests += threads.active_warps
        data = threads.memory.global_.load(threads.address(source), size)
        threads.activate(mask)
    if not reading.all():
        data = data * reading[..., None]
    threads.memory.shared.start_copy(threads.address(target), data)


@executes("atom", "red")
def update_atomically(threads: Threads, instruction: Instruction) -> None:
    """Threads that name the same word take turns, in the order of their numbers."""
    returns = instruction.opcode == "atom"
    target, *sources = instruction.operands[returns:]
    name = instruction.which(*_ATOMICS)
    address, dtype = threads.address(target), dtype_of(instruction.type)
    space = threads.memory.space(instruction.which(*_SPACES), threads, address)
    if name is None or isinstance(space, LocalMemory) or instruction.type[:2] == "bf":
        raise Fault("the emulator does not know this atomic operation")
    data, offset = space.locate_atomic(address, dtype.itemsize)
    words = data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)

    def flat(value: np.ndarray) -> np.ndarray:
        return np.broadcast_to(value, threads.shape).ravel()

    index = flat(offset // dtype.itemsize)
    operands = [flat(threads.read(source, instruction.type)) for source in sources]
    before = np.zeros(len(index), dtype)
    waiting = np.flatnonzero(flat(threads.mask))
    while len(waiting):
        _, firsts = np.unique(index[waiting], return_index=True)
        turn, waiting = waiting[firsts], np.delete(waiting, firsts)
        before[turn] = words[index[turn]]
        words[index[turn]] = _ATOMICS[name](before[turn], *(value[turn] for value in operands))
    if returns:
        threads.write(instruction.operands[0], before.reshape(threads.shape))
