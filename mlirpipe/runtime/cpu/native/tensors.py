"""Makes, compares, copies and frees the tensors of a frame."""

from mlirpipe.runtime.cpu.native import host
from mlirpipe.runtime.cpu.native.language import (
    Word,
    c,
    int32,
    load8,
    load16,
    load32,
    product_overflows,
    stack,
    store8,
    store16,
    store32,
)
from mlirpipe.runtime.cpu.native.layout import INT, Failure, Strides, Tensor

_ALIGNMENT = 64
_MOST_BACKED_UP = 64 << 10
"""Bytes. A larger tensor, such as a cache, must cost a call only the part that is written."""
_MOST_COPIED_HERE = 4096
"""Elements. With more in another order, the host's copy is faster than the plain loop here."""


def item_bytes(tensor: Word) -> Word:
    return (tensor.kind >> 8 & 255) // 8


def element_count(tensor: Word) -> Word:
    count = 1
    for dim in range(tensor.rank):
        count *= tensor.dims[2 * dim]
    return count


def span_bytes(tensor: Word) -> Word:
    """From its first element to the end of its last. -1 if that is more than a word holds."""
    span = item_bytes(tensor)
    for dim in range(tensor.rank):
        steps, stride = tensor.dims[2 * dim] - 1, tensor.dims[2 * dim + 1] * item_bytes(tensor)
        if steps < 0:
            return 0
        if product_overflows(steps, stride) or span + steps * stride < 0:
            return -1
        span += steps * stride
    return span


def set_layout(tensor: Word, layout: Word, values: Word) -> Word:
    tensor.kind, tensor.rank = layout[0], layout[1]
    for n in range(2 * tensor.rank):
        tensor.dims[n] = values[layout[2 + n]]


def set_data(tensor: Word, address: Word) -> Word:
    tensor.data, tensor.is_readable = address if element_count(tensor) else 0, True


def has_layout(tensor: Word, strides: Word, layout: Word, values: Word) -> Word:
    if tensor.kind != layout[0] or tensor.rank != layout[1]:
        return False
    for dim in range(tensor.rank):
        size = tensor.dims[2 * dim]
        if size != values[layout[2 + 2 * dim]]:
            return False
        matters = strides == Strides.ALL or (strides == Strides.OF_LONG_DIMS and size > 1)
        if matters and tensor.dims[2 * dim + 1] != values[layout[3 + 2 * dim]]:
            return False
    return True


def make(frame: Word, tensor: Word, is_for_host: Word) -> Word:
    nbytes = span_bytes(tensor)
    if nbytes < 0:
        return Failure.OUT_OF_MEMORY
    failure = host.make_object(frame, tensor) if is_for_host and not frame.is_plain else 0
    if failure or tensor.handle:
        return failure
    tensor.block = c.aligned_alloc(_ALIGNMENT, (nbytes // _ALIGNMENT + 1) * _ALIGNMENT)
    set_data(tensor, tensor.block)
    return 0 if tensor.block else Failure.OUT_OF_MEMORY


def view(tensor: Word, base: Word, offset: Word) -> Word:
    set_data(tensor, base.data + offset * item_bytes(base))
    tensor.is_readable, tensor.base = base.is_readable, base


def dense(frame: Word, tensor: Word, source: Word, failure: Word, layout: Word) -> Word:
    set_layout(tensor, layout, frame.values)
    has_data = source.data or not element_count(tensor)
    if has_data and has_layout(source, Strides.OF_LONG_DIMS, layout, frame.values):
        view(tensor, source, 0)
        tensor.is_alias = True
        return 0
    if not has_layout(source, Strides.NONE, layout, frame.values):
        host.blame(frame, source)
        return failure
    failure = make(frame, tensor, source.handle)
    return failure if failure else copy(frame, tensor, source)


def clone(frame: Word, tensor: Word, source: Word, is_for_host: Word) -> Word:
    """It has no gaps, and its dims lie in the order of the source's."""
    if not source.is_readable:
        return host.clone_object(frame, tensor, source)
    tensor.kind, tensor.rank, is_expanded = source.kind, source.rank, False
    for dim in range(source.rank):
        is_expanded |= source.dims[2 * dim + 1] == 0
    for dim in range(source.rank):
        stride = 1
        for other in range(source.rank):
            gap = 0 if is_expanded else source.dims[2 * dim + 1] - source.dims[2 * other + 1]
            is_later = other > dim if is_expanded else _is_inner_at_tie(source, other, dim)
            if gap > 0 or (gap == 0 and is_later):
                stride *= max(source.dims[2 * other], 1)
        tensor.dims[2 * dim], tensor.dims[2 * dim + 1] = source.dims[2 * dim], stride
    failure = make(frame, tensor, is_for_host)
    return failure if failure else copy(frame, tensor, source)


def back_up(frame: Word, tensor: Word, source: Word) -> Word:
    if not source.is_readable or span_bytes(source) > _MOST_BACKED_UP:
        return 0
    failure = clone(frame, tensor, source, False)
    tensor.original = 0 if failure else source
    return failure


def _is_inner_at_tie(tensor: Word, other: Word, dim: Word) -> Word:
    """Of two dims with one stride, the shorter lies inside, and else the later."""
    gap = tensor.dims[2 * dim] - tensor.dims[2 * other]
    return gap > 0 or (gap == 0 and other > dim)


def copy(frame: Word, tensor: Word, source: Word) -> Word:
    if source.is_alias and source.base == tensor:
        return 0
    is_native = tensor.is_readable and source.is_readable
    is_native &= tensor.kind == source.kind and tensor.rank == source.rank
    is_alike, count = True, element_count(source) if is_native else 0
    for dim in range(source.rank if is_native else 0):
        size = source.dims[2 * dim]
        is_native &= size == tensor.dims[2 * dim]
        is_alike &= size == 1 or source.dims[2 * dim + 1] == tensor.dims[2 * dim + 1]
    if is_native and is_alike and span_bytes(source) == count * item_bytes(source):
        c.memmove(tensor.data, source.data, count * item_bytes(source))
    elif not is_native or (count > _MOST_COPIED_HERE and tensor.handle and source.handle):
        return host.copy_object(frame, tensor, source)
    elif count:
        _copy_dims(tensor, source, 0, tensor.data, source.data)
    return 0


def _copy_dims(tensor: Word, source: Word, dim: Word, to: Word, start: Word) -> Word:
    width = item_bytes(source)
    size = source.dims[2 * dim]
    to_step, step = tensor.dims[2 * dim + 1] * width, source.dims[2 * dim + 1] * width
    for _ in range(size):
        if dim + 1 < source.rank:
            _copy_dims(tensor, source, dim + 1, to, start)
        elif width == 4:
            store32(to, load32(start))
        elif width == 8:
            to[0] = start[0]
        elif width == 2:
            store16(to, load16(start))
        else:
            store8(to, load8(start))
        to, start = to + to_step, start + step


def read_item(frame: Word, tensor: Word, result: Word) -> Word:
    """Of a tensor of integers or bools."""
    if not tensor.is_readable:
        return host.read_object(frame, tensor, result)
    result[0], sign = 0, 1 << 8 * item_bytes(tensor) - 1
    c.memcpy(result, tensor.data, item_bytes(tensor))
    if tensor.kind & 255 == INT:
        result[0] = (result[0] ^ sign) - sign
    return 0


def move(frame: Word, tensor: Word, source: Word) -> Word:
    release(frame, tensor)
    c.memcpy(tensor, source, 8 * frame.image.tensor_words)
    c.memset(source, 0, 8 * Tensor.WORDS)


def release(frame: Word, tensor: Word) -> Word:
    if tensor.handle:
        host.drop_object(frame, tensor.handle)
    if tensor.block:
        c.free(tensor.block)
    tensor.handle, tensor.block, tensor.base, tensor.is_alias = 0, 0, 0, False


def find_overlap(pairs: Word, count: Word, values: Word) -> Word:
    """The failure of a written tensor that shares memory with another."""
    spans = stack(3 * count)
    for n in range(count):
        tensor = values + 8 * pairs[2 * n]
        spans[3 * n], spans[3 * n + 2] = tensor.data, pairs[2 * n + 1]
        spans[3 * n + 1] = tensor.data + span_bytes(tensor) if tensor.data else 0
    c.qsort(spans, count, 24, _compare_starts)
    # In the order of addresses: how far the tensors so far reach, and how far the written ones do.
    reach, written_reach, written_failure = 0, 0, 0
    for n in range(count):
        start, end, failure = spans[3 * n], spans[3 * n + 1], spans[3 * n + 2]
        if start < min(end, reach if failure else written_reach):
            return failure if failure else written_failure
        reach = max(reach, end)
        if failure and end > written_reach:
            written_reach, written_failure = end, failure
    return 0


def _compare_starts(left: Word, right: Word) -> Word:
    return int32((left[0] > right[0]) - (left[0] < right[0]))
