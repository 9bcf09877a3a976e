"""Kernels for Triton to compile. Its PTX is right on hardware, so it tests the emulator."""

import triton
import triton.language as tl


@triton.jit
def _tile(base, rows, columns, height, width, TURNED: tl.constexpr):
    """Of a matrix that is stored by rows, or if TURNED by columns."""
    rows, columns = rows[:, None], columns[None, :]
    offsets = columns * height + rows if TURNED else rows * width + columns
    return tl.load(base + offsets, (rows < height) & (columns < width), 0.0)


@triton.jit
def matmul(
    left,
    right,
    result,
    m,
    n,
    k,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LEFT_TURNED: tl.constexpr,
    RIGHT_TURNED: tl.constexpr,
    PRECISION: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, k, DEPTH):
        along = first + tl.arange(0, DEPTH)
        a = _tile(left, rows, along, m, k, LEFT_TURNED)
        b = _tile(right, along, columns, k, n, RIGHT_TURNED)
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(result + rows[:, None] * n + columns[None, :], sums, inside)


@triton.jit
def whole_matmul(
    left, right, result, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """For sizes that the tiles divide: no masks, and pointers that only move on."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    left += rows * k + tl.arange(0, DEPTH)[None, :]
    right += tl.arange(0, DEPTH)[:, None] * n + columns
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(0, k, DEPTH):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left, right = left + DEPTH, right + DEPTH * n
    tl.store(result + rows * n + columns, sums)


@triton.jit
def matmul_by_tma(
    left,
    right,
    result,
    k,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LEFT_TURNED: tl.constexpr,
    RIGHT_TURNED: tl.constexpr,
    SPECIALIZE: tl.constexpr,
):
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(0, k, DEPTH, warp_specialize=SPECIALIZE):
        a = left.load([first, row]).T if LEFT_TURNED else left.load([row, first])
        b = right.load([column, first]).T if RIGHT_TURNED else right.load([first, column])
        sums = tl.dot(a, b, sums)
    result.store([row, column], sums.to(result.dtype))


@triton.jit
def byte_matmul(left, right, result, SIDE: tl.constexpr):
    offsets = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(result + offsets, tl.dot(tl.load(left + offsets), tl.load(right + offsets).T))


@triton.jit
def softmax(source, result, length, WIDTH: tl.constexpr):
    along = tl.arange(0, WIDTH)
    offsets = tl.program_id(0) * length + along
    values = tl.load(source + offsets, along < length, -float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(result + offsets, powers / tl.sum(powers), along < length)


@triton.jit
def _attend(queries, keys, values, visible, peaks, totals, sums, SIZE: tl.constexpr):
    """One step of an online softmax, in powers of two."""
    scores = tl.dot(queries, keys.T) * (1.4426950408889634 / SIZE**0.5)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    raised = tl.maximum(peaks, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - raised[:, None]), tl.exp2(peaks - raised)
    sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])
    return raised, totals * shrink + tl.sum(weights, 1), sums


@triton.jit
def attention(
    query,
    key,
    value,
    result,
    length,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
):
    """`length` is a multiple of both tile sides."""
    rows, within = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    head = tl.program_id(1) * length * SIZE
    queries = tl.load(query + head + rows[:, None] * SIZE + within)
    peaks, totals = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, SIZE), tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * ROWS if CAUSAL else length, KEYS):
        along = first + tl.arange(0, KEYS)
        offsets = head + along[:, None] * SIZE + within
        keys, values = tl.load(key + offsets), tl.load(value + offsets)
        visible = along[None, :] <= rows[:, None] if CAUSAL else None
        peaks, totals, sums = _attend(queries, keys, values, visible, peaks, totals, sums, SIZE)
    tl.store(result + head + rows[:, None] * SIZE + within, sums / totals[:, None])


@triton.jit
def attention_by_tma(
    query, key, value, result, length, ROWS: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr
):
    """The heads are stacked as the rows of one matrix."""
    head = tl.program_id(1) * length
    queries = query.load([head + tl.program_id(0) * ROWS, 0])
    peaks, totals = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, SIZE), tl.float32)
    for first in range(0, length, KEYS):
        keys, values = key.load([head + first, 0]), value.load([head + first, 0])
        peaks, totals, sums = _attend(queries, keys, values, None, peaks, totals, sums, SIZE)
    result.store([head + tl.program_id(0) * ROWS, 0], (sums / totals[:, None]).to(result.dtype))
