"""`wgmma`: an asynchronous matrix product by four warps, with operands in shared memory.

The layouts are those of the PTX ISA manual's "Asynchronous Warpgroup Level Matrix Multiply-
Accumulate". Each warp has 16 rows of the result, laid out as those of `mma.sync` side by side.
"""

import re
from functools import cache

import numpy as np

from mlirpipe.runtime.gpu.emulator import warp
from mlirpipe.runtime.gpu.emulator.counts import BANK_BYTES, BANKS
from mlirpipe.runtime.gpu.emulator.floats import decode
from mlirpipe.runtime.gpu.emulator.ptx import (
    TYPE_BYTES,
    Fault,
    Instruction,
    Operand,
    Register,
    leaves,
)
from mlirpipe.runtime.gpu.emulator.shared import CHUNK_BYTES, swizzled
from mlirpipe.runtime.gpu.emulator.threads import Groups, Threads, executes
from mlirpipe.runtime.gpu.specs import (
    WARP_SIZE,
    WARPGROUP_SIZE,
)

_ROWS, _K_BYTES = 64, 32
_WARPS = WARPGROUP_SIZE // WARP_SIZE
_FIELD = (1 << 14) - 1
"""A descriptor has three such fields, in units of 16 bytes."""
_SWIZZLES = (0, 128, 64, 32)


class Products(Groups):
    """The state of the warpgroups: their `wgmma`s, and their shares of the registers."""

    def __init__(self, threads: Threads, registers: int | None) -> None:
        super().__init__(threads)
        self.fenced = np.zeros((1, 1), bool)
        """The threads that have had a `wgmma.fence` since they last waited for all products."""
        self.registers = None if registers is None else np.full((1, threads.shape[1]), registers)
        self.register_pool = (registers or 0) * threads.shape[1]


@executes("setmaxnreg")
def set_registers(threads: Threads, instruction: Instruction) -> None:
    """Asking for more than others will ever give up hangs a GPU; the machine checks at the end."""
    threads.require_whole(WARPGROUP_SIZE, "warpgroup")
    held, wanted = threads.products.registers, threads.read(instruction.operands[0], "s32")
    if held is None:
        raise Fault("setmaxnreg needs a kernel with .maxnreg")
    is_right_way = wanted >= held if "inc" in instruction.modifiers else wanted <= held
    threads.require(is_right_way, "has {} registers, so this goes the wrong way", held)
    threads.products.registers = np.where(threads.mask, wanted, held)


def check_registers(threads: Threads) -> None:
    held = threads.products.registers
    if held is not None and held.sum(axis=1).max() > threads.products.register_pool:
        raise Fault("its warpgroups ask for more registers than the block started with")


@executes("wgmma")
def wgmma(threads: Threads, instruction: Instruction) -> None:
    threads.require_whole(WARPGROUP_SIZE, "warpgroup")
    products, action = threads.products, instruction.modifiers[0]
    if action == "fence":
        products.fenced = products.fenced | threads.mask
    elif action == "commit_group":
        products.commit()
    elif action == "wait_group":
        assert isinstance(instruction.operands[0], int)
        products.wait(instruction.operands[0])
        if instruction.operands[0] == 0:
            products.fenced = products.fenced & ~threads.mask
        threads.in_flight = {
            name: each for name, each in threads.in_flight.items() if each in products.pending
        }
    else:
        threads.require(products.fenced, "starts a wgmma with no wgmma.fence before it")
        _multiply(threads, instruction)


def _multiply(threads: Threads, instruction: Instruction) -> None:
    result_type, element, other = instruction.types
    shape = re.search(r"m64n(\d+)k(\d+)", instruction.text)
    assert shape is not None
    columns, k = int(shape[1]), int(shape[2])
    targets, left, right, accumulates, *flags = instruction.operands
    scales, turned = flags[:2], [0, 0, *flags[2:]][-2:]
    is_known = element in ("f16", "bf16", "tf32") and k * TYPE_BYTES[element] == _K_BYTES
    if not is_known or (result_type, other, scales) != ("f32", element, [1, 1]):
        raise Fault("the emulator does not know this form of wgmma")
    shared, reads = threads.memory.shared, []

    def operand(descriptor: Operand, lines: int, is_turned: Operand) -> np.ndarray:
        """Indexed by `[block, warpgroup, line, k]`."""
        chunks = _chunks(threads, descriptor, lines, bool(is_turned))
        reads.append(shared.start_reading(chunks.repeat(_WARPS, axis=1), "an unfinished wgmma"))
        passes = lines * _K_BYTES // (BANKS * BANK_BYTES)
        threads.counts.shared_wavefronts += threads.active_warps // _WARPS * passes
        values = decode(shared.chunks_at(chunks), element)
        if is_turned:
            return values.reshape(*values.shape[:2], k, lines).swapaxes(-1, -2)
        return values.reshape(*values.shape[:2], lines, k)

    # One product may follow another in the same registers, so no use of them is checked here.
    in_flight, threads.in_flight = threads.in_flight, {}
    if isinstance(left, list):
        rows = warp.left_operand(threads, left, element)
        rows = rows.reshape(len(rows), -1, _ROWS, k)
    else:
        rows = operand(left, _ROWS, turned[0])
    product = rows @ operand(right, columns, turned[1]).swapaxes(-1, -2)
    # Element i of a lane is in row `group + 8 * (i // 2 % 2)`, column `8 * (i // 4) + 2 * member`.
    parts = product.reshape(len(product), -1, 2, 8, columns // 8, 4, 2)
    by_register = parts.transpose(4, 2, 6, 0, 1, 3, 5).reshape(columns // 2, len(product), -1)
    keeps = threads.read(accumulates, "pred")
    for target, value in zip(leaves(targets), by_register, strict=True):
        earlier = threads.read(target, "f32")
        threads.write(target, value + (earlier if keeps.all() else np.where(keeps, earlier, 0)))

    def finish() -> None:
        for finish_reading in reads:
            finish_reading()

    used = leaves([targets, left if isinstance(left, list) else []])
    names = [register.name for register in used if isinstance(register, Register)]
    threads.in_flight = in_flight | dict.fromkeys(names, threads.products.issue(finish))
    flops = threads.active_warps * 2 * (_ROWS // _WARPS) * columns * k
    threads.counts.mma_instructions += threads.active_warps
    threads.counts.wgmma_instructions += threads.active_warps
    threads.counts.mma_flops += flops
    threads.counts.wgmma_flops += flops * TYPE_BYTES[element] // 2


def _chunks(threads: Threads, descriptor: Operand, lines: int, is_turned: bool) -> np.ndarray:
    """The addresses that a descriptor stands for, indexed by `[block, warpgroup, chunk]`."""
    bits = threads.read(descriptor, "u64")
    bits = np.broadcast_to(bits, (len(bits), threads.shape[1]))
    firsts = bits[:, ::WARPGROUP_SIZE]
    threads.require(
        bits == firsts.repeat(WARPGROUP_SIZE, axis=1)[:, : threads.shape[1]],
        "has another descriptor than the rest of its warpgroup",
    )
    formats, active = np.broadcast_arrays(firsts >> 16, threads.warp_mask[:, ::_WARPS])
    layout, *others = np.unique(formats[active]).tolist()
    if others or layout >> 33 & 7:
        raise Fault("the emulator knows one layout at a time, with no base offset")
    leading, stride = (CHUNK_BYTES * (layout >> shift & _FIELD) for shift in (0, 16))
    swizzle = _SWIZZLES[layout >> 46]
    start = (firsts & _FIELD).astype(np.int64) * CHUNK_BYTES
    return swizzled(
        start[..., None] + _offsets(lines, leading, stride, swizzle, is_turned), swizzle
    )


@cache
def _offsets(lines: int, leading: int, stride: int, swizzle: int, is_turned: bool) -> np.ndarray:
    """Before swizzling. A chunk holds 16 bytes of K of one line; turned, eight lines at one k."""
    pitch = swizzle or CHUNK_BYTES
    if not is_turned:
        line, chunk = np.divmod(np.arange(2 * lines), 2)
        return line // 8 * stride + line % 8 * pitch + chunk * (CHUNK_BYTES if swizzle else leading)
    k, chunk = np.divmod(np.arange(2 * lines), lines // 8)
    along_k, across = (stride, leading) if swizzle else (leading, stride)
    span, within = np.divmod(chunk, pitch // CHUNK_BYTES)
    return k // 8 * along_k + k % 8 * pitch + span * across + within * CHUNK_BYTES
