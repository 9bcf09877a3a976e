"""Hopper's copy engine (TMA): copies of a box of a tensor, to or from swizzled shared memory."""

import math
from collections.abc import Iterator

import numpy as np

from mlirpipe.runtime.gpu.driver import MappedBuffer
from mlirpipe.runtime.gpu.emulator import memory
from mlirpipe.runtime.gpu.emulator.barriers import each_value
from mlirpipe.runtime.gpu.emulator.counts import BANK_BYTES, BANKS
from mlirpipe.runtime.gpu.emulator.ptx import Fault, Instruction, Operand, leaves
from mlirpipe.runtime.gpu.emulator.shared import CHUNK_BYTES, swizzled
from mlirpipe.runtime.gpu.emulator.threads import Threads

_LONGEST_SIDE = 256
_SHARED_ALIGNMENT = 128


def check_tensor_map(mapped: MappedBuffer) -> None:
    """What `cuTensorMapEncodeTiled` demands, and that the tensor lies inside its buffer."""
    tensor, size = mapped.map, mapped.map.element_bytes
    line = tensor.box[0] * size
    steps = zip(tensor.shape, (size, *tensor.strides), strict=True)
    end = tensor.offset + size + sum((extent - 1) * stride for extent, stride in steps)
    rules = {
        "1 to 5 dims, none of them empty": len(tensor.shape) <= 5 and min(tensor.shape) > 0,
        f"an address, strides and a box width that are multiples of {CHUNK_BYTES} bytes": not any(
            n % CHUNK_BYTES for n in (mapped.buffer.address + tensor.offset, line, *tensor.strides)
        ),
        f"a box of at most {_LONGEST_SIDE} a side": max(tensor.box) <= _LONGEST_SIDE,
        "a box as wide as its swizzle": tensor.swizzle_bytes in (0, line),
        "a tensor inside its buffer": tensor.offset >= 0 and end <= mapped.buffer.nbytes,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise Fault(f"a tensor map needs {broken[0]}: {tensor}")


def copy_in_bulk(threads: Threads, instruction: Instruction) -> None:
    stores = threads.memory.shared.bulk_stores
    if "commit_group" in instruction.modifiers:
        stores.commit()
    elif "wait_group" in instruction.modifiers:
        assert isinstance(instruction.operands[0], int)
        stores.wait(instruction.operands[0])
    elif "tensor" not in instruction.modifiers:
        raise Fault("the emulator knows only the bulk copies that take a tensor map")
    elif "bulk_group" in instruction.modifiers:
        for box in _boxes(threads, *instruction.operands):
            box.store()
    else:
        target, source, mbarrier = instruction.operands
        for box in _boxes(threads, source, target):
            for each in threads.barriers.mbarriers_at(mbarrier):
                threads.memory.shared.write_in_bulk(box.chunks, box.load(), each.agent, each.epochs)
                each.update(0, np.where(threads.mask.any(axis=1), -box.nbytes, 0))


def _boxes(threads: Threads, tensor: Operand, shared: Operand) -> Iterator["_Box"]:
    """With one thread of each block active at a time."""
    address, *coordinates = leaves(tensor)
    for thread in each_value(threads, threads.thread_ids):
        for at in each_value(threads, threads.read(address, "s64")):
            if at not in threads.tensor_maps:
                raise Fault("the emulator knows only tensor maps that are parameters")
            place = threads.address(shared)
            threads.require(place % _SHARED_ALIGNMENT == 0, "is misaligned: a box at {}", place)
            values = [place, *(threads.read(each, "s32").astype(np.int64) for each in coordinates)]
            own = [value[:, thread % value.shape[1]] for value in values]
            yield _Box(threads, threads.tensor_maps[at], own[0], own[1:])


class _Box:
    """One copy in each block. `place` and each of `corner` are indexed by block."""

    def __init__(
        self, threads: Threads, mapped: MappedBuffer, place: np.ndarray, corner: list[np.ndarray]
    ) -> None:
        self._threads, self._buffer, tensor = threads, mapped.buffer, mapped.map
        size = tensor.element_bytes
        if len(corner) != len(tensor.shape):
            raise Fault(f"the tensor map has {len(tensor.shape)} dims")
        first_byte = corner[0][:, None] * size
        threads.require(
            first_byte % CHUNK_BYTES == 0, "is misaligned: a box at byte {}", first_byte
        )
        self.nbytes = size * math.prod(tensor.box)
        plain = place[:, None, None] + np.arange(0, self.nbytes, CHUNK_BYTES)
        self.chunks = swizzled(plain, tensor.swizzle_bytes)
        self._unit = math.gcd(tensor.shape[0] * size, CHUNK_BYTES)
        sides = tensor.box[0] * size // self._unit, *tensor.box[1:]
        within = [*np.unravel_index(np.arange(math.prod(sides)), sides, order="F")]
        within[0] = within[0] * (self._unit // size)
        offsets = np.full((threads.shape[0], 1), tensor.offset)
        inside = np.broadcast_to(threads.mask.any(axis=1, keepdims=True), offsets.shape)
        dims = zip(corner, within, tensor.shape, (size, *tensor.strides), strict=True)
        for start, steps, extent, stride in dims:
            index = start[:, None] + steps
            offsets, inside = offsets + index * stride, inside & (index >= 0) & (index < extent)
        self._offsets, self._inside = offsets, inside
        threads.counts.bulk_copies += threads.active_warps
        threads.counts.shared_wavefronts += (
            threads.active_warps * self.nbytes // BANKS // BANK_BYTES
        )

    def load(self) -> np.ndarray:
        """Indexed by `[block, chunk, byte]`."""
        values = np.zeros(self._inside.shape, f"V{self._unit}")
        values[self._inside] = self._units("read")[self._offsets[self._inside] // self._unit]
        return values.view(np.uint8).reshape(len(values), -1, CHUNK_BYTES)

    def store(self) -> None:
        shared = self._threads.memory.shared
        shared.bulk_stores.issue(shared.start_reading(self.chunks, "a bulk store"))
        values = shared.chunks_at(self.chunks).reshape(len(self._inside), -1).view(f"V{self._unit}")
        self._units("write")[self._offsets[self._inside] // self._unit] = values[self._inside]

    def _units(self, action: str) -> np.ndarray:
        where = self._offsets, self._inside, self._unit
        data = self._threads.memory.global_.locate_bulk(self._buffer, *where, action)
        return memory.in_units(data, self._unit)
