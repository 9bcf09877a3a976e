"""Matmul, batch matmul and convolution, as one tiled matrix product with a fused epilogue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch_mlir.dialects import gpu

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.products import HALVES, FmaProduct, MmaProduct, Product, zeros
from mlirpipe.gpu.mapping.results import PADDING, ResultTile
from mlirpipe.gpu.mapping.thread import Blocking, Thread, Values, axis_values
from mlirpipe.gpu.mapping.tiles import Operand, Tile, pipeline, slots_for
from mlirpipe.index_ir import dtypes, scalar
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.contraction import Contraction, Factor, has_window
from mlirpipe.index_ir.expr import (
    Apply,
    Expr,
    Reduce,
    find,
    guarded,
    outer_nodes,
    outer_reductions,
    reduce,
)
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.integers import bounds, lies_within
from mlirpipe.index_ir.scalar import zero
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.rounding import ceil_div
from mlirpipe.runtime.gpu.specs import WARP_SIZE
from mlirpipe.sizes import Size, is_static

_PRODUCT_SUMS = Blocking(longest=1024, block=256, fan_in=128)
"""Each level doubles the accumulators. PyTorch's CPU matmul adds up about 256 terms at a time, and
one running total of 1,024 has 3.6 times its error."""
_COARSE_PRODUCT_SUMS = Blocking(longest=1 << 16, block=1 << 13, fan_in=1 << 10, levels=0)
"""Longer blocks for tf32 and 16-bit results, whose own rounding exceeds the sum's error."""


def product_sums(task: Task, dtype: str, tensor_cores: bool) -> Blocking | None:
    """The blocks, in terms, in which products of `dtype` are summed. Integers need none."""
    if dtype not in dtypes.FLOATS:
        return None
    is_rounded = any(n.dtype in HALVES and find(n, Reduce) for n in outer_nodes([task.body]))
    is_coarse = tensor_cores and (is_rounded or dtype == "f32")
    return _COARSE_PRODUCT_SUMS if is_coarse else _PRODUCT_SUMS


def matrix_product(axes: tuple[Axis, ...], reduction: Reduce) -> Contraction | None:
    """`reduction` as a contraction that tiles can do, with its factors as narrow as they can be."""
    found = Contraction.of(axes, reduction)
    # A mask around the products belongs to neither operand, so neither tile could hold it.
    if found is None or not reduction.combining or guarded(reduction.combining[1]):
        return None
    left, right = narrowed(found.lhs.element, found.rhs.element)
    if left.dtype not in (*dtypes.FLOATS, "i32", "i64"):
        return None
    return replace(found, lhs=Factor(left, found.lhs.load), rhs=Factor(right, found.rhs.load))


def narrowed(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """Two factors as 16-bit floats, for tensor cores, if both are only widened from those."""
    for half in HALVES if left.dtype == "f32" else ():
        if (first := _narrowed(left, half)) and (second := _narrowed(right, half)):
            return first, second
    return left, right


def _narrowed(value: Expr, half: str) -> Expr | None:
    """`value` in the 16-bit type `half` if that is exact: a widened half, a byte, or a zero."""
    match value:
        case Apply("arith.sitofp", (code,)) if _is_a_byte(code):
            return scalar.apply("arith.sitofp", (code,), half, origin=value.origin)
        case Apply("arith.uitofp", (code,)) if code.dtype == "i8":
            return scalar.apply("arith.uitofp", (code,), half, origin=value.origin)
        case Apply("arith.extf", (source,)) if source.dtype == half:
            return source
        case Apply("arith.select", (condition, then, otherwise)):
            if (first := _narrowed(then, half)) and (second := _narrowed(otherwise, half)):
                return scalar.select(condition, first, second)
    return zero(half) if value is zero(value.dtype) else None


def accumulator_dtype(dtype: str) -> str:
    return "f32" if dtype in HALVES else "i32" if dtype == "i8" else dtype


def _is_a_byte(code: Expr) -> bool:
    """Whether an integer fits 8 bits, signed or not. Both 16-bit floats hold those exactly."""
    return any(lies_within(bounds(code), byte) for byte in ((-128, 127), (0, 255)))


def _in_bytes(left: Operand, rights: tuple[Operand, ...]) -> tuple[Operand, tuple[Operand, ...]]:
    """Narrow the operands to bytes if all fit. Those go K-major: `ldmatrix` cannot turn bytes."""
    if not all(side.dtype == "i32" and _is_a_byte(side.element) for side in (left, *rights)):
        return left, rights
    first, *others = (
        replace(
            side,
            element=_byte(side.element),
            k_major=True,
            is_unsigned=bounds(side.element)[1] > 127,
        )
        for side in (left, *rights)
    )
    return (
        (first, tuple(others))
        if len({side.is_unsigned for side in others}) == 1
        else (left, rights)
    )


def _byte(value: Expr) -> Expr:
    match value:
        case Apply("arith.extsi" | "arith.extui", (source,)) if source.dtype == "i8":
            return source
        case Apply("arith.select", (condition, then, otherwise)):
            return scalar.select(condition, _byte(then), _byte(otherwise))
    return scalar.apply("arith.trunci", (value,), "i8")


def adder(dtype: str) -> str:
    return "arith.addf" if dtype in dtypes.FLOATS else "arith.addi"


def split_k(k: Size, depth: int, splits: int) -> tuple[Size, int]:
    """Cut K among blocks: the steps of `depth` in each split, and how many splits have work."""
    steps = ceil_div(ceil_div(k, depth), splits)
    return steps, ceil_div(k, steps * depth) if is_static(k) else splits


def product_for(
    thread: Thread,
    dtype: str,
    shape: tuple[int, int],
    grid: tuple[int, int],
    tensor_cores: bool,
    unsigned: Sequence[bool] = (),
) -> Product:
    """A product of tiles, by tensor cores or FMA. `unsigned` has a flag for each side's bytes."""
    if tensor_cores:
        return MmaProduct(thread, dtype, shape, grid, unsigned)
    return FmaProduct(thread, dtype, shape, grid)


def finished(reduction: Reduce, total: Expr) -> Expr:
    """The value of `reduction`, given the sum of its products."""
    assert reduction.combining is not None
    if total.dtype != reduction.dtype:
        total = scalar.apply("arith.truncf", (total,), reduction.dtype, origin=reduction.origin)
    if reduction.inits[0] is zero(reduction.dtype):
        return total
    return scalar.binary(reduction.combining[0], reduction.inits[0], total, reduction.origin)


@dataclass(frozen=True)
class MatrixWork:
    """A task made of contractions that share their left operand. A gated MLP has two."""

    task: Task
    reductions: tuple[Reduce, ...]
    left: Operand
    rights: tuple[Operand, ...]
    batch: tuple[Axis, ...]

    @classmethod
    def of(cls, task: Task) -> "MatrixWork | None":
        reductions = outer_reductions([task.body])
        if not reductions or len(find(task.body, Reduce)) > len(reductions):
            return None
        k_axes = reductions[0].over
        if any([a.extent for a in r.over] != [a.extent for a in k_axes] for r in reductions):
            return None
        products = [p for r in reductions if (p := matrix_product(task.axes, renamed(r, k_axes)))]
        if len(products) < len(reductions) or len({p.lhs.element.dtype for p in products}) > 1:
            return None
        # Threads write along the columns, so those should end in the output's last axis.
        turns = products[0], products[0].transposed()
        for first in sorted(turns, key=lambda p: not p.lhs.axes.isdisjoint(task.axes[-1:])):
            alike = [p if p.lhs == first.lhs else p.transposed() for p in products]
            if all(p.lhs == first.lhs and p.rhs.axes == first.rhs.axes for p in alike):
                left = Operand(first.lhs.element, first.rows, k_axes)
                rights = tuple(Operand(p.rhs.element, first.columns, k_axes) for p in alike)
                return cls(task, tuple(reductions), *_in_bytes(left, rights), first.batch)
        return None

    @property
    def dtype(self) -> str:
        return self.left.dtype

    @property
    def rows(self) -> tuple[Axis, ...]:
        return self.left.outer

    @property
    def columns(self) -> tuple[Axis, ...]:
        return self.rights[0].outer

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        """M, N and K."""
        return extent(self.rows), extent(self.columns), extent(self.left.k_axes)

    @cached_property
    def is_windowed(self) -> bool:
        loads = (runs.main_load(side.element) for side in (self.left, *self.rights))
        return any(load and has_window(load, self.reductions[0]) for load in loads)

    def epilogue(self, totals: Sequence[Expr]) -> Task:
        values = zip(self.reductions, totals, strict=True)
        body = scalar.replace(self.task.body, {r: finished(r, total) for r, total in values})
        return replace(self.task, body=body)


def renamed(reduction: Reduce, over: tuple[Axis, ...]) -> Reduce:
    values = {old: new.index for old, new in zip(reduction.over, over, strict=True)}
    return (
        reduction if reduction.over == over else scalar.reindex_reduction(reduction, over, values)
    )


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    k: int
    grid: tuple[int, int]
    """Warps along the rows and the columns of a tile; threads, without tensor cores."""
    slots: int
    """Tiles in shared memory at once: the `stages` knob."""
    splits: int
    """Blocks that share the K of one tile of results."""
    tensor_cores: bool

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * (WARP_SIZE if self.tensor_cores else 1)

    def blocking(self, task: Task, dtype: str, terms: int) -> Blocking | None:
        """For a loop that adds `terms` products of `dtype` in each step."""
        blocking = product_sums(task, dtype, self.tensor_cores)
        return blocking and blocking.for_steps_of(terms)

    def product(self, thread: Thread, dtype: str, columns: int) -> Product:
        return product_for(thread, dtype, (self.rows, columns), self.grid, self.tensor_cores)


@dataclass(frozen=True)
class Tiled:
    """Each block computes one tile of results.

    With several splits, each writes partial sums, and `combining` is left for a second launch.
    """

    work: MatrixWork
    tiling: Tiling

    @cached_property
    def steps(self) -> Size:
        return split_k(self.work.sizes[2], self.tiling.k, self.tiling.splits)[0]

    @cached_property
    def splits(self) -> int:
        return split_k(self.work.sizes[2], self.tiling.k, self.tiling.splits)[1]

    @property
    def slots(self) -> int:
        return slots_for(self.tiling.slots, self.steps)

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @cached_property
    def _block_grid(self) -> list[int]:
        (rows, columns, _), tiling = self.work.sizes, self.tiling
        tiles = ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns)
        return [self.splits, extent(self.work.batch), *tiles]

    @property
    def blocks(self) -> Size:
        return math.prod(self._block_grid)

    @property
    def shared_bytes(self) -> int:
        tiling, count, dtype = self.tiling, len(self.work.rights), self.work.dtype
        operands = self.slots * tiling.k * (tiling.rows + count * tiling.columns)
        results = count * tiling.rows * (tiling.columns + PADDING)
        return max(operands * dtypes.BYTES[dtype], results * dtypes.BYTES[accumulator_dtype(dtype)])

    @cached_property
    def partial_sums(self) -> list[Tensor]:
        """The workspace of a split product, one for each right operand."""
        shape = [self.splits, *(a.extent for a in self.work.task.axes)]
        dtype = accumulator_dtype(self.work.dtype)
        return [Tensor(shape, dtype) for _ in self.work.rights] if self.splits > 1 else []

    @property
    def combining(self) -> Task:
        split, work = Axis(self.splits), self.work
        at = [split.index, *(axis.index for axis in work.task.axes)]
        origin = work.reductions[0].origin
        return work.epilogue(
            [reduce(adder(work.dtype), [split], t.load(at), origin) for t in self.partial_sums]
        )

    def emit(self, thread: Thread) -> None:
        work, tiling = self.work, self.tiling
        split, batch, row_tile, column_tile = ix.delinearize(thread.block, self._block_grid)
        point = axis_values(work.batch, batch)
        corner = row_tile * tiling.rows, column_tile * tiling.columns
        shape = (tiling.rows, tiling.columns)
        unsigned = (work.left.is_unsigned, work.rights[0].is_unsigned)
        product = product_for(thread, work.dtype, shape, tiling.grid, tiling.tensor_cores, unsigned)
        results = ResultTile(thread, (work.rows, work.columns), corner, shape)
        with thread.location(work.reductions[0].origin):
            totals = self._multiply(thread, product, point, corner, split * self.steps)
            thread.release_shared()
            loads = [results.share(product, own) for own in totals]
            gpu.barrier()
        if self.splits == 1:
            results.store(work.epilogue(loads), point)
            return
        which = Axis(self.splits)
        for partial, load in zip(self.partial_sums, loads, strict=True):
            results.store(Task(partial, (which, *work.task.axes), load), point | {which: split})

    def _multiply(
        self,
        thread: Thread,
        product: Product,
        point: dict[Axis, Index],
        corner: tuple[Index, Index],
        first_step: Index,
    ) -> list[Values]:
        work, tiling = self.work, self.tiling

        def tile_for(operand: Operand, side: int) -> tuple[Tile, Operand, Index]:
            shape = (tiling.rows, tiling.columns)[side], tiling.k
            layout = operand.is_k_major, self.slots, product.spacing[side]
            return Tile(thread, work.dtype, shape, *layout), operand, corner[side]

        sides = [tile_for(work.left, 0), *(tile_for(right, 1) for right in work.rights)]
        left, *rights = (tile for tile, _, _ in sides)
        start = zeros(thread, product, accumulator_dtype(work.dtype))

        def each(totals: Values) -> list[Values]:
            return [totals[at : at + len(start)] for at in range(0, len(totals), len(start))]

        def fetch(step: Index, slot: Index) -> None:
            for tile, operand, outer in sides:
                tile.fetch(operand, slot, (outer, (first_step + step) * tiling.k), point)

        def compute(_: Index, slot: Index, totals: Values) -> Values:
            pairs = zip(rights, each(totals), strict=True)
            return [
                v
                for right, own in pairs
                for v in product.accumulate((left, slot), (right, slot), own)
            ]

        empty, blocking = start * len(rights), tiling.blocking(work.task, work.dtype, tiling.k)
        return each(pipeline(thread, self.steps, self.slots, fetch, compute, empty, blocking))
