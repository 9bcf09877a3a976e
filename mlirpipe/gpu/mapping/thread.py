"""What one GPU thread does, emitted from expressions."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch_mlir import ir
from torch_mlir.dialects import gpu, memref, nvvm, scf, vector

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.integers import IntegerEmitter, resized
from mlirpipe.index_ir import dtypes, scalar
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import CHECK, Accumulator, Apply, Expr, Load, Reduce, nodes
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.summation import is_float_sum
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create
from mlirpipe.rounding import ceil_div
from mlirpipe.runtime.gpu.specs import WARP_SIZE
from mlirpipe.sizes import Size, common_factor, is_static, typical

Values = list[ir.Value]
_UNROLLED_STEPS = 9
"""A serial reduction this short, such as a 3x3 window, gets no loop."""
_LONGEST_WINDOW = 64
"""A serial sum this short, such as a 7x7 window, keeps one running total."""
SHARED_ALIGNMENT = 128
"""One row of banks, so that a tile's swizzle starts at bank 0."""
_serials = itertools.count()


class Blocking(NamedTuple):
    """How a long sum is cut into blocks that each start from zero, so that it stays accurate."""

    longest: int
    """The most steps that go into one running total. A sum of more gets blocks."""
    block: int
    """The steps in a block."""
    fan_in: int
    """The blocks in a block of blocks, at each further level."""
    levels: int = 1
    """The levels of blocks to use when the number of steps is known only at run time."""

    def cuts(self, steps: Size) -> bool:
        return steps > self.longest if is_static(steps) else self.levels > 0

    def for_steps_of(self, terms: int) -> "Blocking":
        """This blocking for a loop in which each step adds `terms` terms."""
        return self._replace(
            longest=max(self.longest // terms, 1), block=max(self.block // terms, 1)
        )


SCALAR_SUMS = Blocking(longest=32, block=16, fan_in=16, levels=4)
"""For sums in one register. A level costs one more, so blocks are as small as in torch's `sum`."""


def add_each(left: Values, right: Values) -> Values:
    return [builder.binary("arith.addf", *pair) for pair in zip(left, right, strict=True)]


class Mapping(Protocol):
    """How work is spread over one launch: its blocks and threads, and each thread's code."""

    @property
    def blocks(self) -> Size: ...

    @property
    def threads(self) -> int: ...

    def emit(self, thread: "Thread") -> None: ...


@dataclass(frozen=True, eq=False)
class Held(Expr):
    """A value that is already in a register."""

    serial: int
    dtype: str


def stored_type(dtype: str) -> ir.Type:
    return builder.element_type("i8" if dtype == "i1" else dtype)


def synchronize_warp() -> None:
    nvvm.bar_warp_sync(builder.constant(builder.element_type("i32"), -1))


def shared_space() -> ir.Attribute:
    return ir.Attribute.parse("#gpu.address_space<workgroup>")


def shared_buffer(size: int, dtype: str, alignment: int = SHARED_ALIGNMENT) -> ir.Value:
    """Allocate in workgroup memory. The lowering places it in dynamic shared memory."""
    kind = ir.MemRefType.get([size], stored_type(dtype), None, shared_space())
    return memref.alloc(kind, [], [], alignment=alignment)


def shared_view(shape: Sequence[int], element: ir.Type, first_byte: ir.Value) -> ir.Value:
    """A buffer in the block's dynamic shared memory."""
    space, dynamic = shared_space(), ir.ShapedType.get_dynamic_size()
    raw = gpu.dynamic_shared_memory(ir.MemRefType.get([dynamic], stored_type("i8"), None, space))
    kind = ir.MemRefType.get(list(shape), element, None, space)
    return memref.view(kind, raw, first_byte, [])


class Thread(IntegerEmitter):
    """Emits code for a block of `threads`. `buffers` has a flat memref for each stored tensor."""

    def __init__(self, threads: int, buffers: dict[Tensor, ir.Value]) -> None:
        super().__init__()
        self.buffers, self.threads = buffers, threads
        self.id = self.bind(gpu.thread_id("x", upper_bound=threads), threads)
        self.block = ix.constant(0)
        """Which of a mapping's blocks it is in. Whoever emits the mapping sets this."""
        self.divide: Callable[[ir.Value, ir.Value], ir.Value] | None = None
        """If set, it emits f32 divisions in place of `arith.divf`."""
        self.factors = runs.NO_FACTORS
        self._shared: Values = []
        self._runs: dict[Load, tuple[Index, int]] = {}

    # Memory

    def allocate_shared(self, shape: Sequence[int], dtype: str) -> Tensor:
        tensor = Tensor(shape, dtype)
        self.buffers[tensor] = shared_buffer(tensor.size, dtype)
        self._shared.append(self.buffers[tensor])
        return tensor

    def release_shared(self) -> None:
        """Free the shared tensors so far, after a barrier, so that later ones reuse the memory."""
        gpu.barrier()
        while self._shared:
            memref.dealloc(self._shared.pop())

    def read(self, tensor: Tensor, position: ir.Value, width: int) -> Values:
        buffer, dtype = self.buffers[tensor], tensor.dtype
        if width == 1:
            values = [memref.load(buffer, [position])]
        else:
            wide = ir.VectorType.get([width], stored_type(dtype))
            loaded = vector.load(wide, buffer, [position], alignment=width * dtypes.BYTES[dtype])
            values = [vector.extract(loaded, [], [lane]) for lane in range(width)]
        if dtype == "i1":
            return [builder.compare("arith.cmpi", scalar.NE, value, 0) for value in values]
        return values

    def write(self, tensor: Tensor, position: ir.Value, values: Values) -> None:
        buffer, dtype = self.buffers[tensor], tensor.dtype
        if dtype == "i1":
            values = [create("arith.extui", stored_type(dtype), [value]) for value in values]
        if len(values) == 1:
            memref.store(values[0], buffer, [position])
            return
        wide = vector.from_elements(ir.VectorType.get([len(values)], values[0].type), values)
        vector.store(wide, buffer, [position], alignment=len(values) * dtypes.BYTES[dtype])

    def store(self, tensor: Tensor, addresses: Sequence[Index], values: Values) -> None:
        """Store each value at its address, with neighbours in one wide instruction."""
        value_at = dict(zip(addresses, values, strict=True))
        found = runs.group_into_runs(addresses, runs.full_width(tensor.dtype), self.factors)
        for start, width in dict.fromkeys(found.values()):
            self.write(tensor, self.address(start), [value_at[start + i] for i in range(width)])

    def load(self, load: Load) -> ir.Value:
        start, width = self._runs.get(load, (load.address, 1))
        key = (load.tensor, start, width)
        if (key, 0) not in self.known:
            for lane, value in enumerate(self.read(load.tensor, self.address(start), width)):
                self.known[key, lane] = value
        return self.known[key, load.address.offset - start.offset]

    # Expressions

    def hold(self, value: ir.Value) -> Expr:
        held = Held(next(_serials), str(value.type))
        self.known[held] = value
        return held

    def apply(self, expr: Apply) -> ir.Value:
        if self.divide and (expr.name, expr.dtype) == ("arith.divf", "f32"):
            return self.divide(*map(self.value, expr.operands))
        return super().apply(expr)

    def _check(self, condition: ir.Value, message: str) -> None:
        """Emit a run-time check only once, though many elements share it."""
        if (CHECK, condition, message) not in self.known:
            self.known[CHECK, condition, message] = condition
            super()._check(condition, message)

    def values(self, exprs: Sequence[Expr]) -> Values:
        """Emit `exprs` together, so that they share wide loads and their reductions' loops."""
        loops: dict[tuple[tuple[Axis, ...], bool], list[Reduce]] = defaultdict(list)
        for node in self._plan_loads(exprs):
            if isinstance(node, Reduce):
                is_long_sum = is_float_sum(node) and not extent(node.over) <= _LONGEST_WINDOW
                loops[node.over, is_long_sum].append(node)
        for (over, is_long_sum), reductions in loops.items():
            self._reduce_serially(over, reductions, is_long_sum)
        return [self.value(expr) for expr in exprs]

    def _plan_loads(self, exprs: Sequence[Expr]) -> list[Expr]:
        """Group neighbouring loads. Returns the nodes still to emit, outside any reduction."""
        found = nodes(exprs, lambda node: node not in self.known and not isinstance(node, Reduce))
        pending = [node for node in found if node not in self.known]
        by_tensor: dict[Tensor, list[Load]] = defaultdict(list)
        for node in pending:
            if isinstance(node, Load):
                by_tensor[node.tensor].append(node)
        for tensor, loads in by_tensor.items():
            addresses = [load.address for load in loads]
            groups = runs.group_into_runs(addresses, runs.full_width(tensor.dtype), self.factors)
            for load in loads:
                if groups[load.address][1] > 1:
                    self._runs[load] = groups[load.address]
        return pending

    def _reduce_serially(
        self, over: tuple[Axis, ...], reductions: list[Reduce], in_blocks: bool
    ) -> None:
        inside = nodes(update for reduction in reductions for update in reduction.updates)
        ready = [
            n for n in inside if isinstance(n, Reduce) and all(a in self.known for a in n.axes)
        ]
        self.values(ready)
        inits = self.values([init for reduction in reductions for init in reduction.inits])
        totals = iter(self._accumulate(over, [r.updates for r in reductions], inits, in_blocks))
        for reduction in reductions:
            self.known[reduction], *_ = (next(totals) for _ in reduction.inits)

    def _accumulate(
        self, over: Sequence[Axis], updates: list[tuple[Expr, ...]], totals: Values, in_blocks: bool
    ) -> Values:
        def at(point: dict[Axis, Index]) -> list[tuple[Expr, ...]]:
            return [tuple(scalar.rewrite(update, point) for update in group) for group in updates]

        if not is_static(*(axis.extent for axis in over)) or extent(over) > _UNROLLED_STEPS:
            outer, *inner = over
            piece = Axis(1 if inner else common_factor(outer.extent, 4))

            def step(index: Index, totals: Values) -> Values:
                point = {outer: index * piece.extent + piece.index}
                return self._accumulate(inner or [piece], at(point), totals, in_blocks)

            steps = outer.extent // piece.extent
            if not in_blocks:
                return self.loop(steps, totals, step)
            zeros = [self.value(scalar.zero(str(total.type))) for total in totals]
            blocking = SCALAR_SUMS.for_steps_of(max(typical(extent([*inner, piece])), 1))
            return add_each(totals, self.loop_in_blocks(steps, zeros, step, blocking))
        positions = itertools.product(*(map(ix.constant, range(axis.extent)) for axis in over))
        points = [at(dict(zip(over, position, strict=True))) for position in positions]
        self._plan_loads([update for point in points for group in point for update in group])
        for point in points:
            held = iter(map(self.hold, totals))
            slots = [[next(held) for _ in group] for group in point]
            pairs = zip(point, slots, strict=True)
            totals = self.values([_with_totals(u, own) for group, own in pairs for u in group])
        return totals

    # Control flow

    def loop(
        self,
        steps: Size,
        state: Values,
        step: Callable[[Index, Values], Values],
        end: Index | None = None,
    ) -> Values:
        """A loop that carries `state` through `steps` steps, or through the first `end`."""
        if steps == 1:
            return step(ix.constant(0), state)
        last = self.index(ix.constant(steps) if end is None else end)
        loop = scf.ForOp(
            builder.constant(last.type, 0), last, builder.constant(last.type, 1), state
        )
        with self.scope(loop.body):
            scf.yield_(step(self.bind(loop.induction_variable, steps), list(loop.inner_iter_args)))
        return list(loop.results)

    def loop_in_blocks(
        self,
        steps: Size,
        empty: Values,
        step: Callable[[Index, Values], Values],
        blocking: Blocking | None,
        end: Index | None = None,
        merge: Callable[[Values, Values], Values] = add_each,
    ) -> Values:
        """As `loop`, for a sum. Each block starts from `empty`, and `merge` adds it to the rest."""
        if blocking is None or not blocking.cuts(steps):
            return self.loop(steps, empty, step, end)
        size, last = blocking.block, ix.constant(steps) if end is None else end

        def add_block(number: Index, state: Values) -> Values:
            def step_in_block(within: Index, partial: Values) -> Values:
                return step(self.bind(self.index(number * size + within), steps), partial)

            length = (last - number * size).clamp(1, size)
            return merge(state, self.loop(size, empty, step_in_block, length))

        fan_in, blocks = blocking.fan_in, (last + (size - 1)) // size
        above = Blocking(2 * fan_in, fan_in, fan_in, blocking.levels - 1)
        return self.loop_in_blocks(ceil_div(steps, size), empty, add_block, above, blocks, merge)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition is scalar.TRUE:
            yield
            return
        with self.scope(scf.IfOp(self.value(condition)).then_block):
            yield
            scf.yield_([])

    def update_when(self, condition: Expr, state: Values, update: Callable[[], Values]) -> Values:
        """The new state from `update` where `condition` holds, and elsewhere the old."""
        if condition is scalar.TRUE:
            return update()
        branch = scf.IfOp(self.value(condition), [value.type for value in state], has_else=True)
        with self.scope(branch.then_block):
            scf.yield_(update())
        with self.scope(branch.else_block):
            scf.yield_(state)
        return list(branch.results)

    def with_and_without(
        self, factors: runs.Factors, condition: Expr, emit: Callable[[], None]
    ) -> None:
        """Emit code twice: where `condition` holds, which implies `factors`, and elsewhere."""
        branch, outer = scf.IfOp(self.value(condition), has_else=True), (self.factors, self._runs)
        for block, known in ((branch.then_block, factors), (branch.else_block, self.factors)):
            self.factors, self._runs = known, dict(outer[1])
            with self.scope(block):
                emit()
                scf.yield_([])
        self.factors, self._runs = outer

    @contextmanager
    def within(self, indices: Sequence[Index], extents: Sequence[Size]) -> Iterator[list[Index]]:
        """Runs only where each index is below its extent, and gives indices known to be so."""
        pairs = list(zip(indices, extents, strict=True))
        condition: Expr = scalar.TRUE
        for index, size in pairs:
            condition = scalar.both(condition, scalar.inside(index, size))
        with self.when(condition):
            yield [
                index
                if scalar.inside(index, size) is scalar.TRUE
                else self.bind(self.index(index), size)
                for index, size in pairs
            ]

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Forget afterwards the values emitted inside, since their memory may be rewritten."""
        outer, self.known = self.known, dict(self.known)
        yield
        self.known = outer

    # Other threads

    @contextmanager
    def as_one_of(self, threads: int, number: Index) -> Iterator[None]:
        """Inside, emit code as for a block of `threads` in which this thread is `number`."""
        outer = self.threads, self.id
        is_known = number.bounds[1] < threads
        self.threads, self.id = (
            threads,
            number if is_known else self.bind(self.index(number), threads),
        )
        yield
        self.threads, self.id = outer

    def combine_lanes(self, combiner: str, value: ir.Value, lanes: int) -> ir.Value:
        """The reduction over each `lanes` neighbouring threads of a warp, in all of them."""
        for bit in range(lanes.bit_length() - 1):
            value = builder.binary(combiner, value, _shuffled(value, 1 << bit))
        return value


def _shuffled(value: ir.Value, distance: int) -> ir.Value:
    """`value` in the lane whose number differs by the bit `distance`. A shuffle moves 32 bits."""
    word, kind = builder.element_type("i32"), value.type
    if str(kind) in ("f32", "i32"):
        offset, width = builder.constant(word, distance), builder.constant(word, WARP_SIZE)
        return gpu.shuffle(value, offset, width, gpu.ShuffleMode.XOR)[0]
    if isinstance(kind, ir.FloatType):
        bits = create("arith.bitcast", builder.element_type(f"i{kind.width}"), [value])
        return create("arith.bitcast", kind, [_shuffled(bits, distance)])
    if kind.width < 32:
        return resized(_shuffled(resized(value, "i32"), distance), str(kind))
    halves = (value, builder.binary("arith.shrui", value, 32))
    low, high = (
        create("arith.extui", kind, [_shuffled(resized(h, "i32"), distance)]) for h in halves
    )
    return builder.binary("arith.ori", low, builder.binary("arith.shli", high, 32))


def _with_totals(update: Expr, totals: Sequence[Expr]) -> Expr:
    """`update` with its own accumulators replaced. Those of a reduction inside it stay."""
    done: dict[Expr, Expr] = {}
    for node in nodes([update], lambda node: isinstance(node, Apply)):
        done[node] = totals[node.slot] if isinstance(node, Accumulator) else node
        if isinstance(node, Apply):
            operands = tuple(done[operand] for operand in node.operands)
            done[node] = Apply(node.name, operands, node.dtype, node.detail, node.origin)
    return done[update]


def at_position(expr: Expr, axes: Sequence[Axis], position: Index) -> Expr:
    """`expr` at a row-major position among `axes`."""
    return scalar.rewrite(expr, axis_values(axes, position))


def axis_values(axes: Sequence[Axis], position: Index) -> dict[Axis, Index]:
    indices = ix.delinearize(position, [axis.extent for axis in axes])
    return dict(zip(axes, indices, strict=True))
