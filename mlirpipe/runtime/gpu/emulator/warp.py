"""Instructions that the 32 threads of a warp perform together.

The layouts are those of the PTX ISA manual's "Matrix Fragments for mma.m16n8k16", the same for
m16n8k8, and "Warp-level matrix load instruction: ldmatrix". All are made of one 8x4 pattern: lane
`4 * group + member` holds the 32-bit word `member` of row `group`.
"""

import numpy as np

from mlirpipe.runtime.gpu.emulator.floats import decode
from mlirpipe.runtime.gpu.emulator.ptx import Fault, Instruction, Operand, leaves
from mlirpipe.runtime.gpu.emulator.threads import Threads, dtype_of, executes
from mlirpipe.runtime.gpu.specs import WARP_SIZE

_MMA_FORMS = {
    ("m16n8k16", "f16"),
    ("m16n8k16", "bf16"),
    ("m16n8k8", "tf32"),
    ("m16n8k4", "tf32"),
    ("m16n8k32", "s8"),
    ("m16n8k32", "u8"),
}


@executes("elect")
def elect(threads: Threads, instruction: Instruction) -> None:
    threads.require_whole(WARP_SIZE, "warp")
    lane, is_elected = leaves(instruction.operands[0])
    threads.write(lane, np.zeros((1, 1), np.uint32))
    threads.write(is_elected, threads.symbols["%laneid"] == 0)


@executes("shfl")
def shuffle(threads: Threads, instruction: Instruction) -> None:
    threads.require_whole(WARP_SIZE, "warp")
    value, amount, control, _members = threads.sources(instruction)
    lane = threads.symbols["%laneid"]
    segment, amount = control >> 8 & 31, amount & 31
    bound = lane & segment | control & 31 & ~segment
    mode = instruction.modifiers[1]
    source = {
        "up": lane - amount,
        "down": lane + amount,
        "bfly": lane ^ amount,
        "idx": lane & segment | amount & ~segment,
    }[mode]
    valid = source >= bound if mode == "up" else source <= bound
    lanes = threads.by_warp(np.where(valid, source, lane))
    result = threads.by_thread(np.take_along_axis(threads.by_warp(value), lanes, axis=-1))
    for target, part in zip(leaves(instruction.operands[0]), (result, valid), strict=False):
        threads.write(target, part)


@executes("ldmatrix")
def load_matrices(threads: Threads, instruction: Instruction) -> None:
    """Lanes 8i to 8i+7 give the addresses of the 16-byte rows of the 8x8 matrix i."""
    threads.require_whole(WARP_SIZE, "warp")
    targets = leaves(instruction.operands[0])
    mask = threads.mask
    threads.activate(mask & (threads.symbols["%laneid"] < 8 * len(targets)))
    address = threads.address(instruction.operands[1])
    rows = threads.memory.shared.load(address, 16, shared_by_warp=True)
    threads.activate(mask)
    blocks = len(rows)
    rows = np.broadcast_to(rows, (blocks, threads.shape[1], 16))
    matrices = rows.view(np.uint16).reshape(blocks, -1, 4, 8, 8)
    if "trans" in instruction.modifiers:
        matrices = matrices.swapaxes(-1, -2)
    for position, target in enumerate(targets):
        words = np.ascontiguousarray(matrices[:, :, position]).view(np.uint32)
        threads.write(target, words.reshape(blocks, -1))


@executes("stmatrix")
def store_matrices(threads: Threads, instruction: Instruction) -> None:
    """The inverse of `ldmatrix`."""
    threads.require_whole(WARP_SIZE, "warp")
    words = [threads.by_warp(threads.read(each, "b32")) for each in leaves(instruction.operands[1])]
    stacked = np.stack(np.broadcast_arrays(*(words * 4)[:4]), axis=2)
    matrices = stacked.view(np.uint16).reshape(len(stacked), -1, 4, 8, 8)
    if "trans" in instruction.modifiers:
        matrices = matrices.swapaxes(-1, -2)
    rows = np.ascontiguousarray(matrices).view(np.uint8).reshape(len(stacked), -1, 16)
    mask = threads.mask
    threads.activate(mask & (threads.symbols["%laneid"] < 8 * len(words)))
    threads.memory.shared.store(threads.address(instruction.operands[0]), rows, shared_by_warp=True)
    threads.activate(mask)


@executes("mma")
def multiply_matrices(threads: Threads, instruction: Instruction) -> None:
    """D = A B + C, summed in f32. Real tensor cores round that sum in their own way."""
    result_type, element, other, _ = instruction.types
    if (instruction.modifiers[2], element) not in _MMA_FORMS or result_type not in (
        "f32",
        "f16",
        "s32",
    ):
        raise Fault("the emulator does not know this form of mma")
    threads.require_whole(WARP_SIZE, "warp")
    targets, left, right, addends = (leaves(operand) for operand in instruction.operands)
    # The registers of B hold its columns as those of A hold rows.
    columns = _concatenate([_tile(threads, register, other) for register in right], axis=-1)
    product = left_operand(threads, left, element) @ columns.swapaxes(-1, -2)
    # Element i of a lane is in row `group + 8 * (i // 2)` and column `2 * member + i % 2`.
    by_element = product.reshape(len(product), -1, 2, WARP_SIZE, 2)
    totals = [threads.by_thread(by_element[:, :, i // 2, :, i % 2]) for i in range(4)]
    if result_type == "f16":  # Two to a register.
        totals = [_add_pair(threads, addends[i], totals[2 * i : 2 * i + 2]) for i in range(2)]
    elif result_type == "s32":
        totals = [x + threads.read(each, "s32") for x, each in zip(totals, addends, strict=True)]
        if "satfinite" in instruction.modifiers:
            totals = [total.clip(-(2**31), 2**31 - 1) for total in totals]
        totals = [total.astype(np.int64).astype(np.int32) for total in totals]
    else:
        totals = [x + threads.read(each, "f32") for x, each in zip(totals, addends, strict=True)]
    for target, total in zip(targets, totals, strict=True):
        threads.write(target, total)
    threads.counts.mma_instructions += threads.active_warps
    threads.counts.mma_flops += threads.active_warps * 2 * 16 * 8 * columns.shape[-1]


def _add_pair(threads: Threads, addend: Operand, pair: list[np.ndarray]) -> np.ndarray:
    earlier = np.ascontiguousarray(threads.read(addend, "b32"))[..., None].view(np.float16)
    return (np.stack(pair, axis=-1) + earlier).astype(np.float16).view(np.uint32)[..., 0]


def left_operand(threads: Threads, registers: list[Operand], element: str) -> np.ndarray:
    """The 16 rows that the registers hold, upper and lower in turn, as `[block, warp, row, k]`."""
    tiles = [_tile(threads, register, element) for register in registers]
    return _concatenate([_concatenate(tiles[half::2], axis=-1) for half in (0, 1)], axis=-2)


def _tile(threads: Threads, register: Operand, element: str) -> np.ndarray:
    """The 8 rows of 16 bytes that one register holds across a warp, as f32."""
    words = np.ascontiguousarray(threads.by_warp(threads.read(register, "b32")))
    rows = words.reshape(len(words), -1, 8, 4)
    # A sum of 32 products of bytes is exact in f32.
    return (
        rows.view(dtype_of(element)).astype(np.float32)
        if element in ("s8", "u8")
        else decode(rows, element)
    )


def _concatenate(tiles: list[np.ndarray], axis: int) -> np.ndarray:
    same = tiles[0].shape == tiles[-1].shape
    return np.concatenate(tiles if same else np.broadcast_arrays(*tiles), axis=axis)
