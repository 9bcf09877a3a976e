"""A call's tensors as plain records, with no objects: how C and a generator's loop pass them."""

from __future__ import annotations

from mlirpipe.runtime.cpu.native import tensors
from mlirpipe.runtime.cpu.native.language import (
    Struct,
    Trailing,
    Word,
    c,
    int32,
    load32,
    stack,
    store32,
)
from mlirpipe.runtime.cpu.native.layout import CPU, DEVICE_SHIFT, INT, Failure, Tensor

MAX_RANK = 8
ONE_LANE_ON_CPU = 1 << 16 | CPU << DEVICE_SHIFT
"""What a tensor's kind has besides the dtype's code and bits, which are all that a record has."""


class Argument(Struct):
    """`model_tensor`: a row-major tensor."""

    elements: Word
    dtype_and_rank: Word
    shape: Trailing


ARGUMENT_BYTES = 8 * (Argument.WORDS + MAX_RANK)


def take_argument(frame: Word, tensor: Word, position: Word) -> Word:
    """One that cannot be a tensor keeps a kind of 0, which no program takes."""
    given = frame.plain_inputs + position * ARGUMENT_BYTES
    rank = int32(load32(given + 12))
    if rank < 0 or rank > min(MAX_RANK, (frame.image.tensor_words - Tensor.WORDS) // 2):
        return 0
    tensor.rank = rank
    for dim in range(rank):
        tensor.dims[2 * dim] = given.shape[dim]
    _row_major(tensor)
    tensors.set_data(tensor, given.elements)
    if given.elements or not tensors.element_count(tensor):
        tensor.kind = load32(given + 8) | ONE_LANE_ON_CPU
    return 0


def give_arguments(frame: Word, operands: Word, count: Word) -> Word:
    """Each is in memory of its own, from `malloc`. A size is an int64 of rank 0."""
    result = stack(frame.image.tensor_words)
    for n in range(count):
        output, source = frame.plain_outputs + n * ARGUMENT_BYTES, frame.values + 8 * operands[n]
        c.memset(result, 0, 8 * Tensor.WORDS)
        result.kind, failure = INT | 64 << 8 | ONE_LANE_ON_CPU, 0
        if operands[n] > 0:
            result.kind, result.rank = source.kind, source.rank
            c.memcpy(result.dims, source.dims, 16 * source.rank)
            _row_major(result)
        is_row_major = not int32(c.memcmp(result.dims, source.dims, 16 * result.rank))
        if operands[n] > 0 and source.block and is_row_major:
            result.block, source.block = source.block, 0
        elif tensors.make(frame, result, False):
            return Failure.OUT_OF_MEMORY
        elif operands[n] > 0:
            failure = tensors.copy(frame, result, source)
        else:
            result.block[0] = frame.values[-operands[n]]
        output.elements = result.block
        store32(output + 8, result.kind & 0xFFFF)
        store32(output + 12, result.rank)
        for dim in range(result.rank):
            output.shape[dim] = result.dims[2 * dim]
        if failure:
            return failure
    return 0


def _row_major(tensor: Word) -> Word:
    stride = 1
    for n in range(tensor.rank):
        dim = tensor.rank - 1 - n
        tensor.dims[2 * dim + 1], stride = stride, stride * max(tensor.dims[2 * dim], 1)
