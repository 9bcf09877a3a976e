"""The memory of a decoder's cache. It is mapped, so only the columns in use take up pages."""

import mmap

from mlirpipe.runtime.cpu.native.arguments import ARGUMENT_BYTES
from mlirpipe.runtime.cpu.native.language import Word, c
from mlirpipe.runtime.program.generator import LEADING_INPUTS

_FIRST_COLUMNS = 512
"""So that few replies have to move the cache."""
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_COLUMN_DIM = 2


def operand(decoder: Word, position: Word) -> Word:
    return decoder.operands + position * ARGUMENT_BYTES


def is_recurrent(decoder: Word) -> Word:
    return decoder.state_end > decoder.growing_end


def clear(decoder: Word) -> Word:
    """Free all that it holds."""
    for n in range(LEADING_INPUTS, decoder.operand_count):
        tensor = operand(decoder, n)
        if n >= decoder.state_end:
            c.free(tensor.elements)
        elif tensor.elements:
            c.munmap(tensor.elements, decoder.cache_rows * _bytes_from(tensor, 1))
        tensor.elements = 0
    c.free(decoder.cached_tokens)
    c.free(decoder.logits.elements)
    decoder.cached_tokens, decoder.logits.elements = 0, 0
    decoder.cache_columns, decoder.filled = 0, 0


def reserve(decoder: Word, columns: Word) -> Word:
    """Make room for more than so many columns. If there is none, the cache must be cleared."""
    if columns < decoder.cache_columns:
        return True
    columns = max(2 * columns, _FIRST_COLUMNS)
    tokens = c.realloc(decoder.cached_tokens, 8 * columns)
    if not tokens:
        return False
    decoder.cached_tokens, decoder.cache_columns = tokens, columns
    for n in range(LEADING_INPUTS, decoder.state_end):
        tensor = operand(decoder, n)
        if n < decoder.growing_end:
            _widen(decoder, tensor)
        elif not tensor.elements:
            tensor.elements = _zeros(decoder.cache_rows * _bytes_from(tensor, 1))
        if not tensor.elements:
            return False
    return True


def move_row(decoder: Word, target: Word, source: Word) -> Word:
    for n in range(LEADING_INPUTS, decoder.operand_count if target != source else 0):
        tensor = operand(decoder, n)
        row = _bytes_from(tensor, 1)
        to, start = tensor.elements + target * row, tensor.elements + source * row
        if n >= decoder.growing_end:
            c.memcpy(to, start, row)
            continue
        head = _bytes_from(tensor, _COLUMN_DIM)
        used = decoder.filled * _bytes_from(tensor, _COLUMN_DIM + 1)
        for number in range(tensor.shape[1]):
            c.memcpy(to + number * head, start + number * head, used)


def _widen(decoder: Word, tensor: Word) -> Word:
    """One tensor at a time, so that the old cache and the new are never both whole."""
    heads, column = decoder.cache_rows * tensor.shape[1], _bytes_from(tensor, _COLUMN_DIM + 1)
    old, old_head = tensor.elements, column * tensor.shape[_COLUMN_DIM]
    head = column * decoder.cache_columns
    tensor.elements, tensor.shape[_COLUMN_DIM] = _zeros(heads * head), decoder.cache_columns
    if old:
        for n in range(heads if tensor.elements else 0):
            c.memcpy(tensor.elements + n * head, old + n * old_head, column * decoder.filled)
        c.munmap(old, heads * old_head)


def _zeros(nbytes: Word) -> Word:
    pages = c.mmap(0, nbytes, _READ_WRITE, _ANONYMOUS, -1, 0)
    return 0 if pages == -1 else pages


def _bytes_from(tensor: Word, first: Word) -> Word:
    """Of the dims from `first` on."""
    nbytes = (tensor.dtype_and_rank >> 8 & 255) // 8
    for dim in range(first, tensor.dtype_and_rank >> 32):
        nbytes *= tensor.shape[dim]
    return nbytes
