"""Writes loops over buffers that change, around the index IR's vector code."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects import memref, scf

from mlirpipe.cpu.lowering.float_ops import OEQ, OGT, where
from mlirpipe.cpu.lowering.vector_math import exp_up_to_one
from mlirpipe.cpu.ops.attention.work import ZERO, Work
from mlirpipe.cpu.ops.vectorize.memory import can_fail, flat_buffer
from mlirpipe.cpu.ops.vectorize.registers import RegisterEmitter, Values
from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.emitter import Lane, PartialLane, lane_of
from mlirpipe.index_ir.expr import Apply, AxisValues, Constant, Expr, Load, reduce
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.integers import as_i32, with_number
from mlirpipe.index_ir.masks import Span, Tile, in_tile, outcomes
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.mlir import builder
from mlirpipe.mlir.locations import Origin
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import Size

_CACHE_LINE = 64
_UNROLL = 2
START = ix.constant(0)


class BufferLoops(RegisterEmitter):
    def __init__(self, element: Expr, arguments: Mapping[Tensor, ir.Value], lanes: int) -> None:
        """`element` is that of the kernel's result."""
        super().__init__(_UNROLL)
        self.lanes, self.lane = lanes, Lane(lanes)
        self.repeats_last_lane = can_fail(element)
        for tensor, value in arguments.items():
            self.known[tensor] = flat_buffer(Stored(value, tensor.shape), self)

    def allocate(self, *shape: Size, dtype: str = "f32") -> Stored:
        kind = ir.MemRefType.get(builder.static_part(shape), builder.element_type(dtype))
        buffer = memref.alloc(kind, self.dynamic_part(shape), [], alignment=_CACHE_LINE)
        return Stored(buffer, shape)

    def values(self, elements: Sequence[Expr]) -> Values:
        """Emits `elements` without caching them, since a later store may change what they load."""
        outer, self.known = self.known, dict(self.known)
        self.prepare(elements)
        values = [self.value(element) for element in elements]
        self.known = outer
        return values

    def store(self, stores: Iterable[tuple[Load, Expr]]) -> None:
        """For each pair, stores the element at the address that the load would read."""
        places, elements = zip(*stores, strict=True)
        for place, value in zip(places, self.values(elements), strict=True):
            self.put(place, value)

    def put(self, place: Load, value: ir.Value) -> None:
        self.write(value, place.tensor, place.address)

    def bound(self, value: ir.Value, most: Size) -> Index:
        """Lets expressions use `value`, an `index` that is known to lie between 0 and `most`."""
        self.known[axis := Axis(most + 1)] = value
        return axis.index

    def fold(
        self, start: Index, end: Index, inits: Values, step: Callable[[Index, Values], Values]
    ) -> Values:
        loop = scf.ForOp(self.index(start), self.index(end), builder.index_constant(1), inits)
        with self.scope(loop.body):
            position = self.bound(loop.induction_variable, end.bounds[1] - 1)
            scf.yield_(step(position, list(loop.inner_iter_args)))
        return list(loop.results)

    @contextmanager
    def loop(self, end: Index, start: Index = START) -> Iterator[Index]:
        loop = scf.ForOp(self.index(start), self.index(end), builder.index_constant(1))
        with self.scope(loop.body):
            yield self.bound(loop.induction_variable, end.bounds[1] - 1)
            scf.yield_([])

    @contextmanager
    def shared_loop(self, extents: Sequence[Size]) -> Iterator[list[Index]]:
        counts = [n if isinstance(n, int) else self.size(n) for n in extents]
        loop = scf.ForallOp([0] * len(counts), counts, [1] * len(counts))
        with self.scope(loop.body):
            pairs = zip(loop.body.arguments, extents, strict=True)
            yield [self.bound(variable, extent - 1) for variable, extent in pairs]
            loop.terminator()

    @contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        with self.scope(scf.IfOp(self.value(condition)).then_block):
            yield
            scf.yield_([])

    @contextmanager
    def unrolling(self, steps: int) -> Iterator[None]:
        outer, self.unroll = self.unroll, steps
        yield
        self.unroll = outer

    def vectors(self, length: int) -> list[Index]:
        """The lanes that cover a row."""
        return [
            Lane(min(self.lanes, length - at)).index + at for at in range(0, length, self.lanes)
        ]

    def partial(self, start: Index, end: Index | Size) -> Index:
        """Lanes from `start`, which stop before `end`."""
        return start + PartialLane(self.lanes, last=start * -1 + end - 1).index

    def seen_range(
        self,
        is_seen: Callable[[Index], ir.Value],
        vectors: Index,
        count: Index,
        most: int,
        ends: Values | None = None,
    ) -> tuple[Index, Index]:
        """Where among `count` positions those that a mask shows start and end, in whole vectors.

        `is_seen` tests the vector at a position. With no `vectors` to test, the answer is `ends`.
        """

        def step(vector: Index, ends: Values) -> Values:
            seen = is_seen(vector * self.lanes)
            start, end = (self.index((vector + n) * self.lanes) for n in range(2))
            start = builder.binary("arith.minsi", start, ends[0])
            return [builder.select(seen, *pair) for pair in zip((start, end), ends, strict=True)]

        every = self.index(count)
        start, end = self.fold(START, vectors, ends or [every, self.index(START)], step)
        return self.bound(start, most), self.bound(builder.binary("arith.minsi", end, every), most)


class Loops(BufferLoops):
    """With the steps that every form of the forward pass has."""

    def __init__(self, work: Work, arguments: Mapping[Tensor, ir.Value], lanes: int) -> None:
        super().__init__(work.result.body, arguments, lanes)
        self.work = work

    def visible_keys(self, points: Sequence[AxisValues], first: Index, most: int) -> Index:
        """How many of the `most` keys from `first` matter, in whole vectors, to these rows."""
        return self.visible_range(points, {self.work.keys: Span(first, most)})[1]

    def visible_range(self, points: Sequence[AxisValues], tile: Tile) -> tuple[Index, Index]:
        """Where among the keys of `tile` those that matter start and end, in whole vectors.

        The rows are those of `tile` at each of `points`.
        """
        work, (first, most) = self.work, tile[self.work.keys]
        count = (first * -1 + work.keys.extent).clamp(0, most)
        if work.visible.axes.isdisjoint(tile):
            return START, count
        visible = in_tile(work.visible, tile)
        rows = {
            axis: (span.first + Axis(span.length).index).at_most(axis.extent - 1)
            for axis, span in tile.items()
        }

        def is_seen(at: Index) -> ir.Value:
            keys = {work.keys: self.partial(first + at, work.keys.extent)}
            tests = (scalar.rewrite(visible, {**point, **rows, **keys}) for point in points)
            return builder.any_lane(self.broadcast(self._any(tests), self.lane))

        # The keys are looked at only where the mask may show some scores and hide others.
        surely, possibly = outcomes(work.visible, tile)
        is_whole, is_touched = (
            self._any(scalar.rewrite(test, point) for point in points)
            for test in (surely, possibly)
        )
        none, every = self.index(START), self.index(count)
        vectors = builder.select(
            is_touched, self.index((count + self.lanes - 1) // self.lanes), none
        )
        vectors = self.bound(builder.select(is_whole, none, vectors), ceil_div(most, self.lanes))
        ends = [builder.select(is_whole, *pair) for pair in ((none, every), (every, none))]
        return self.seen_range(is_seen, vectors, count, most, ends)

    def _any(self, tests: Iterable[Expr]) -> ir.Value:
        """Whether any holds, for any value of the axes that no loop has bound."""
        found: Expr = scalar.FALSE
        for test in dict.fromkeys(tests):
            free = [a for a in test.axes if a not in self.known and not isinstance(a, Lane)]
            test = reduce("arith.ori", free, test, Origin()) if free else test
            found = scalar.apply("arith.ori", (found, test), "i1")
        return self.values([found])[0]

    def emit(self, expr: Expr) -> ir.Value:
        match expr:
            case Apply("arith.sitofp", (whole,), "f32") if whole.dtype == "i64" and lane_of(
                whole.axes
            ):
                return self.value(_float_by_halves(whole))
        return super().emit(expr)

    def weighted_sum(self, key: Axis, count: Index, weight: Expr, value: Expr) -> Expr:
        """The sum of `weight * value` over the first `count` values of `key`."""
        origin = self.work.form.weighted.origin
        term = scalar.binary("arith.mulf", weight, value, origin)
        term = scalar.select(scalar.guard(count - key.index - 1), term, ZERO)
        return reduce("arith.addf", [key], term, origin)

    def exp_of_gap(self, score: ir.Value, shift: ir.Value) -> ir.Value:
        gap = builder.binary("arith.subf", score, shift)
        if self.work.is_exact:
            return builder.create("math.exp", score.type, [gap])
        return exp_up_to_one(gap)

    def splat(self, number: float) -> ir.Value:
        return builder.constant(ir.VectorType.get([self.lanes], ir.F32Type.get()), number)


def _float_by_halves(whole: Expr) -> Expr:
    """A distance between positions as an f32. AVX2 converts an i64 only one lane at a time.

    Beyond 32 bits it is rounded twice.
    """
    upper = with_number("shrsi", with_number("addi", whole, 1 << 31), 32)
    high, low = (scalar.apply("arith.sitofp", (as_i32(half),), "f32") for half in (upper, whole))
    return scalar.apply("math.fma", (high, Constant(2.0**32, "f32"), low), "f32")


def larger(so_far: ir.Value, score: ir.Value) -> ir.Value:
    """The running maximum. It ignores a NaN, which still reaches the result through `exp`."""
    return builder.select(builder.compare("arith.cmpf", OGT, score, so_far), score, so_far)


def shift_for(row_max: ir.Value) -> ir.Value:
    """What to subtract from a row's scores: their maximum, or 0 while every key is hidden."""
    return where(row_max, OEQ, -math.inf, 0.0, row_max)
