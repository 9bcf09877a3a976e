"""Tiles of a matrix in shared memory: their swizzled layout, and the pipeline that fills them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir
from torch_mlir.dialects import gpu, nvgpu, nvvm

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.integers import resized
from mlirpipe.gpu.mapping.thread import Blocking, Thread, Values, add_each, axis_values
from mlirpipe.index_ir import dtypes, scalar
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Load
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.scalar import zero
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.mlir import builder
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import Size, common_factor, is_static

_BANK_CHUNKS = 8
"""The 16-byte chunks that one pass through the banks can serve."""
_SMALLEST_ASYNC_BYTES = 4
_UNROLLED_PASSES = 8


@dataclass(frozen=True)
class Operand:
    """One side of a product, as a matrix. Its `k_axes` are summed over; `outer` are M or N.

    `element` may be any expression. For a convolution it is the padded image, so that the matrix
    of patches is never built.
    """

    element: Expr
    outer: tuple[Axis, ...]
    k_axes: tuple[Axis, ...]
    k_major: bool | None = None
    """Overrides what `is_k_major` would find."""
    is_unsigned: bool = False
    aligned: tuple[int, ...] = ()
    """The numbers of the symbols that are known to be multiples of the widest access."""

    @property
    def factors(self) -> runs.Factors:
        return dict.fromkeys(self.aligned, runs.MAX_WIDTH)

    @property
    def dtype(self) -> str:
        return self.element.dtype

    @cached_property
    def is_k_major(self) -> bool:
        """Whether the operand is contiguous along K, or more nearly so than the other way."""
        if self.k_major is not None:
            return self.k_major
        load = runs.main_load(self.element)
        along, across = (
            runs.stride_along(load, axes[-1]) if axes else 0 for axes in (self.k_axes, self.outer)
        )
        return not 0 < across < (along or math.inf)

    @cached_property
    def width(self) -> Size:
        """How many elements one instruction can fetch."""
        axes = self.k_axes if self.is_k_major else self.outer
        load = runs.main_load(self.element)
        if load and dtypes.BYTES[load.dtype] < dtypes.BYTES[self.dtype]:
            # It is dequantised on its way, perhaps from codes that share a byte.
            return common_factor(extent(axes), runs.full_width(self.dtype))

        def address_at(position: Index) -> Index | None:
            load = runs.main_load(scalar.rewrite(self.element, axis_values(axes, position)))
            return None if load is None else load.address

        return runs.run_width(address_at, extent(axes), runs.full_width(self.dtype), self.factors)

    def at_k(self, position: Index, point: dict[Axis, Index]) -> Expr:
        """The element at `position` along K, or zero past its end. Wide loads stay possible."""
        width = self.width if self.is_k_major else 1
        run, count = position // width, extent(self.k_axes) // width
        inside = run.clamp(0, count - 1) * width + position % width
        element = scalar.rewrite(self.element, point | axis_values(self.k_axes, inside))
        return scalar.select(scalar.inside(run, count), element, zero(self.dtype))

    def run_at(self, outer: Index, k_index: Index, batch: dict[Axis, Index]) -> list[Expr]:
        """`width` neighbouring elements: zeros past the end of K, and clamped along M or N."""
        outer_width, k_width = (1, self.width) if self.is_k_major else (self.width, 1)

        def clamped(position: Index, axes: tuple[Axis, ...], width: int) -> Index:
            return (position // width).clamp(0, extent(axes) // width - 1) * width

        inside = scalar.inside(k_index, extent(self.k_axes))
        outer = clamped(outer, self.outer, outer_width)
        k_index = clamped(k_index, self.k_axes, k_width)
        points = (
            batch | axis_values(self.outer, outer + i) | axis_values(self.k_axes, k_index + k)
            for i in range(outer_width)
            for k in range(k_width)
        )
        nothing = zero(self.dtype)
        return [scalar.select(inside, scalar.rewrite(self.element, p), nothing) for p in points]


class Tile:
    """`slots` copies of an outer-by-K tile, contiguous along the same side as its source.

    The 16-byte chunks of a line are permuted by an xor with the line's number. Eight threads
    that read the same chunk of lines `spacing` apart then hit different banks.
    """

    def __init__(
        self,
        thread: Thread,
        dtype: str,
        shape: tuple[int, int],
        is_k_major: bool,
        slots: int = 1,
        spacing: int = 1,
        buffer: ir.Value | None = None,
    ) -> None:
        self.thread, self.dtype, self.is_k_major = thread, dtype, is_k_major
        self.outer, self.k_size = shape
        self.lines, self.line_length = shape if is_k_major else shape[::-1]
        self.chunk = runs.VECTOR_BYTES // dtypes.BYTES[dtype]
        whole = [slots, self.lines, self.line_length]
        self.tensor = Tensor(whole, dtype) if buffer else thread.allocate_shared(whole, dtype)
        if buffer:
            thread.buffers[self.tensor] = buffer
        lines_in_a_pass = _BANK_CHUNKS // math.gcd(self.line_length // self.chunk, _BANK_CHUNKS)
        self._period = max(spacing, lines_in_a_pass)

    def position(self, slot: Index, outer: Index, k_index: Index) -> ir.Value:
        thread, span = self.thread, _BANK_CHUNKS * self.chunk
        line, column = (outer, k_index) if self.is_k_major else (k_index, outer)
        plain = line * self.line_length + column
        low, twist = plain % span, line // self._period % _BANK_CHUNKS * self.chunk
        key = ("swizzle", low, twist)
        if key not in thread.known:
            swizzled = builder.binary("arith.xori", thread.index(low), thread.index(twist))
            thread.known[key] = swizzled
            thread.known[key, "axis"] = thread.bind(swizzled, span)
        start = slot * (self.lines * self.line_length) + plain // span * span
        return thread.address(start + thread.known[key, "axis"])

    def fetch(
        self, operand: Operand, slot: Index, start: tuple[Index, Index], batch: dict[Axis, Index]
    ) -> None:
        """All threads together start copying the part of `operand` that begins at `start`."""
        thread, width = self.thread, operand.width
        line_runs = self.line_length // width
        count = self.lines * line_runs

        def copy(round_: Index, _: Values) -> Values:
            with thread.within([round_ * thread.threads + thread.id], [count]) as (run,):
                line, column = run // line_runs, run % line_runs * width
                outer, k_index = (line, column) if self.is_k_major else (column, line)
                elements = operand.run_at(start[0] + outer, start[1] + k_index, batch)
                self._copy(elements, self.position(slot, outer, k_index))
            return []

        rounds = ceil_div(count, thread.threads)
        group = math.gcd(rounds, _UNROLLED_PASSES // 2) if rounds > _UNROLLED_PASSES else rounds

        def copy_group(number: Index, _: Values) -> Values:
            for member in range(group):
                copy(number * group + member, [])
            return []

        thread.loop(rounds // group, [], copy_group)

    def _copy(self, elements: list[Expr], position: ir.Value) -> None:
        thread, width = self.thread, len(elements)
        nbytes = width * dtypes.BYTES[self.dtype]
        plain = _as_plain_copy(elements, thread.factors)
        if plain is None or nbytes < _SMALLEST_ASYNC_BYTES:
            thread.write(self.tensor, position, thread.values(elements))
            return
        condition, load = plain
        thread.values([condition, *load.children])
        wanted = None
        if condition is not scalar.TRUE:
            count = scalar.select(condition, Constant(width, "i32"), Constant(0, "i32"))
            wanted = resized(thread.value(count), "index")
        nvgpu.device_async_copy(
            thread.buffers[self.tensor],
            [position],
            thread.buffers[load.tensor],
            [thread.address(load.address)],
            width,
            src_elements=wanted,
            bypass_l1=nbytes == runs.VECTOR_BYTES or None,
        )


def _as_plain_copy(elements: Sequence[Expr], factors: runs.Factors) -> tuple[Expr, Load] | None:
    """Match `elements` as consecutive loads, or zeros, by one condition: it and the first load."""
    conditions, loads = set(), []
    for element in elements:
        condition: Expr = scalar.TRUE
        while isinstance(element, Apply) and element.name == "arith.select":
            if element.operands[2] is not zero(element.dtype):
                return None
            condition, element = scalar.both(condition, element.operands[0]), element.operands[1]
        if not isinstance(element, Load):
            return None
        conditions.add(condition)
        loads.append(element)
    is_one_run = len({x.tensor for x in loads}) == 1 and runs.is_run(
        [x.address for x in loads], factors
    )
    return (conditions.pop(), loads[0]) if is_one_run and len(conditions) == 1 else None


def slots_for(stages: int, steps: Size) -> int:
    return min(stages, steps) if is_static(steps) else stages


def pipeline(
    thread: Thread,
    steps: Size,
    slots: int,
    fetch: Callable[[Index, Index], None],
    compute: Callable[[Index, Index, Values], Values],
    state: Values,
    blocking: Blocking | None,
    end: Index | None = None,
    merge: Callable[[Values, Values], Values] = add_each,
) -> Values:
    """Computes each step while the tiles of the next `slots - 1` are on their way.

    Both functions get a step and its slot. One barrier a step does two jobs: it shows everyone the
    tiles that have arrived, and it frees the slot of the step before for the next fetch.
    The last four arguments are those of `Thread.loop_in_blocks`.
    """
    ahead = max(slots - 1, 1)
    for first in map(ix.constant, range(ahead)):
        with thread.when(scalar.inside(first, steps)):
            fetch(first, first)
        nvvm.cp_async_commit_group()

    def step(current: Index, state: Values) -> Values:
        nvvm.cp_async_wait_group(ahead - 1)
        gpu.barrier()
        if not steps <= ahead:
            needed = scalar.TRUE if end is None else scalar.guard(end - current - ahead - 1)
            with thread.when(needed), thread.within([current + ahead], [steps]) as (later,):
                fetch(later, later % slots)
        nvvm.cp_async_commit_group()
        return compute(current, current % slots, state)

    state = thread.loop_in_blocks(steps, state, step, blocking, end, merge)
    nvvm.cp_async_wait_group(0)
    return state
