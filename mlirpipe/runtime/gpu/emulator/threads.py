"""The state of the threads that run together: their registers, and which of them are active."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from mlirpipe.rounding import ceil_div
from mlirpipe.runtime.gpu.driver import MappedBuffer
from mlirpipe.runtime.gpu.emulator.ordering import Ordering
from mlirpipe.runtime.gpu.emulator.ptx import (
    TYPE_BYTES,
    Address,
    Fault,
    Instruction,
    Operand,
    Register,
)
from mlirpipe.runtime.gpu.specs import WARP_SIZE

if TYPE_CHECKING:
    from mlirpipe.runtime.gpu.emulator.barriers import Barriers
    from mlirpipe.runtime.gpu.emulator.counts import Counts
    from mlirpipe.runtime.gpu.emulator.memory import Memory
    from mlirpipe.runtime.gpu.emulator.warpgroup import Products

Handler = Callable[["Threads", Instruction], None]
HANDLERS: dict[str, Handler] = {}


def executes(*opcodes: str) -> Callable[[Handler], Handler]:
    """Decorator: this function is what those instructions do."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


@cache
def dtype_of(ptx_type: str) -> np.dtype:
    """Types that numpy lacks, such as bf16 and the packed pairs, are held as their bits."""
    if ptx_type == "pred":
        return np.dtype(bool)
    kind = "f" if ptx_type in ("f16", "f32", "f64") else "i" if ptx_type[0] == "s" else "u"
    return np.dtype(f"{kind}{TYPE_BYTES[ptx_type]}")


@cache
def _literal(bits: int, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return np.array([[bits != 0]])
    return np.array([[bits % 256**dtype.itemsize]], f"u{dtype.itemsize}").view(dtype)


@dataclass(eq=False)
class Pending:
    """An asynchronous operation that has been issued."""

    mask: np.ndarray
    """The threads that have not yet waited for it."""
    group: np.ndarray
    finish: Callable[[], None]
    """Called with those threads active that have just waited."""


class Groups:
    """Operations of one kind, which each thread commits in groups and waits for in order."""

    def __init__(self, threads: "Threads") -> None:
        self._threads, self._committed = threads, np.zeros((1, 1), np.int64)
        self.pending: list[Pending] = []

    def issue(self, finish: Callable[[], None]) -> Pending:
        self.pending.append(Pending(self._threads.mask, self._committed, finish))
        return self.pending[-1]

    def commit(self) -> None:
        self._committed = self._committed + self._threads.mask

    def wait(self, groups_left: int) -> None:
        threads, mask = self._threads, self._threads.mask
        for each in self.pending:
            done = each.mask & mask & (each.group < self._committed - groups_left)
            if done.any():
                each.mask = each.mask & ~done
                threads.activate(done)
                each.finish()
        self.pending = [each for each in self.pending if each.mask.any()]
        threads.activate(mask)


class Threads:
    """All the threads of several blocks.

    Every value is an array indexed by `[block, thread]`. Either axis has length 1 while the value
    is the same along it, so shared addresses are computed and checked once for all blocks.
    """

    def __init__(
        self,
        block_ids: np.ndarray,
        grid: tuple[int, int, int],
        block: tuple[int, int, int],
        counts: "Counts",
        mbarriers: int,
    ) -> None:
        self.shape = (len(block_ids), block[0] * block[1] * block[2])
        self.block_ids = block_ids[:, None]
        self.thread_ids = np.arange(self.shape[1])[None, :]
        self.counts = counts
        self.memory: Memory
        self.registers: dict[str, np.ndarray] = {}
        self.temporaries: set[str] = set()
        self.parameters: dict[str, dict[int, np.ndarray]] = {}
        """By name, then by offset."""
        self.symbols = {"%laneid": self.thread_ids % WARP_SIZE}
        """Special registers, and the addresses of variables."""
        self._name_axes("ctaid", self.block_ids, grid)
        self._name_axes("tid", self.thread_ids, block)
        self.warp_ids = self.thread_ids // WARP_SIZE
        self.ordering = Ordering(ceil_div(self.shape[1], WARP_SIZE), mbarriers)
        self.barriers: Barriers
        self.products: Products
        self.in_flight: dict[str, Pending] = {}
        """The registers that a `wgmma` has used, with the latest to do so."""
        self.tensor_maps: dict[int, MappedBuffer] = {}
        """By their addresses among the parameters."""
        self.mask = np.zeros((1, 1), bool)
        self.activate(np.ones((1, 1), bool))

    def _name_axes(self, name: str, flat: np.ndarray, sizes: tuple[int, int, int]) -> None:
        coordinates = np.unravel_index(flat, sizes, order="F")
        for axis, size, coordinate in zip("xyz", sizes, coordinates, strict=True):
            self.symbols[f"%{name}.{axis}"] = coordinate if size > 1 else np.zeros((1, 1), int)
            self.symbols[f"%n{name}.{axis}"] = np.array([[size]])

    def activate(self, mask: np.ndarray) -> None:
        if mask is self.mask:
            return
        if mask.shape[0] > 1 and (mask == mask[:1]).all():
            mask = mask[:1]
        self.mask, self.all_active = mask, bool(mask.all())
        self.warp_mask = self.warps_of(mask)
        self.active_warps = self.count(self.warp_mask)

    def warps_of(self, mask: np.ndarray) -> np.ndarray:
        """Whether each `[block, warp]` has a thread in `mask`."""
        return np.asarray(self.by_warp(mask, fill=False).any(axis=-1))

    def count(self, amounts: np.ndarray) -> int:
        """The sum over all blocks of an array whose first axis may stand for them all."""
        return int(amounts.sum()) * (self.shape[0] // len(amounts))

    def require_whole(self, size: int, unit: str) -> None:
        if self.all_active and not self.shape[1] % size:
            return
        mask = np.broadcast_to(self.mask, (len(self.mask), self.shape[1]))
        units = np.pad(mask, ((0, 0), (0, -self.shape[1] % size))).reshape(len(mask), -1, size)
        self.require(
            np.asarray(units.all(axis=-1)).repeat(size, axis=-1)[:, : self.shape[1]],
            f"is in a divergent {unit}: not all {size} of its threads reach this instruction",
        )

    def read(self, operand: Operand, ptx_type: str) -> np.ndarray:
        """An operand's value. A register that is wider than the type gives its low bits."""
        dtype = dtype_of(ptx_type)
        if isinstance(operand, Register):
            if self.in_flight:
                self._require_landed(operand)
            value = self.registers.get(operand.name)
            if value is None:
                # LLVM leaves a register unset where its value does not matter: make it conspicuous.
                return _literal(-1, dtype)
            if value.dtype == dtype:
                return value
            if value.itemsize != dtype.itemsize:
                value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
            return value.view(dtype)
        if isinstance(operand, int):
            return _literal(operand, dtype)
        if isinstance(operand, str) and operand in self.symbols:
            return self.symbols[operand].astype(dtype)
        raise Fault(f"the emulator does not know the operand {operand}")

    def sources(self, instruction: Instruction) -> list[np.ndarray]:
        return [self.read(operand, instruction.type) for operand in instruction.operands[1:]]

    def address(self, operand: Operand) -> np.ndarray:
        assert isinstance(operand, Address)
        if isinstance(operand.base, Register) and operand.base.nbytes == 4:
            return self.read(operand.base, "s32").astype(np.int64) + operand.offset
        return self.read(operand.base, "s64") + operand.offset

    def _require_landed(self, register: Register) -> None:
        if pending := self.in_flight.get(register.name):
            self.require(~pending.mask, f"uses {register.name} during an unfinished wgmma")

    def write(self, target: Operand, value: np.ndarray) -> None:
        """Set a register in the active threads. A narrow value is extended as its sign says."""
        if not isinstance(target, Register):
            return  # `_` discards
        if self.in_flight:
            self._require_landed(target)
        if value.itemsize < target.nbytes:
            narrow = value if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")
            value = narrow.astype(f"{narrow.dtype.kind}{target.nbytes}")
        if not self.all_active and target.name not in self.temporaries:
            kept = self.registers.get(target.name)
            if kept is not None:
                value = np.where(self.mask, value, kept.view(value.dtype))
        self.registers[target.name] = value

    def by_warp(self, value: np.ndarray, fill: int = 0) -> np.ndarray:
        """`value` indexed by `[block, warp, lane]`, with `fill` in the lanes that a block lacks."""
        if value.shape[1] != self.shape[1]:
            value = np.broadcast_to(value, (len(value), self.shape[1]))
        if missing := -self.shape[1] % WARP_SIZE:
            value = np.pad(value, ((0, 0), (0, missing)), constant_values=fill)
        return value.reshape(len(value), -1, WARP_SIZE)

    def by_thread(self, value: np.ndarray) -> np.ndarray:
        """The inverse of `by_warp`."""
        return value.reshape(len(value), -1)[:, : self.shape[1]]

    def require(self, holds: np.ndarray, problem: str, *values: np.ndarray) -> None:
        """Fault unless `holds` in every active thread. `problem` is formatted with `values`."""
        if holds.all():
            return
        failing = np.argwhere(np.broadcast_to(self.mask & ~holds, self.shape))
        if len(failing):
            block, thread = failing[0]
            details = [np.broadcast_to(value, self.shape)[block, thread] for value in values]
            where = f"thread {thread} of block {self.block_ids[block, 0]}"
            raise Fault(f"{where} {problem.format(*details)}")
