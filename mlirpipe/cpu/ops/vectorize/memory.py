"""Vector loads and stores at any index."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects import bufferization, llvm, memref, scf, vector

from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.dtypes import FLOATS
from mlirpipe.index_ir.emitter import Emitter, Lane, PartialLane, lane_of
from mlirpipe.index_ir.expr import CHECK, Apply, AxisValues, Expr, Load, find
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Literal, Tensor
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create, like
from mlirpipe.sizes import constant_term

_NEAR_STRIDES = (-1, 2, 3, 4)
_DIVISIONS = tuple(f"arith.{name}" for name in ("divs", "divu", "rems", "remu", "floor", "ceil"))


class MemoryEmitter(Emitter):
    """An emitter whose tensors are flat buffers."""

    repeats_last_lane = True
    """Whether floats beyond the end of a `PartialLane` must repeat its last one, or may be zero."""

    def buffer(self, tensor: Tensor) -> ir.Value:
        if tensor not in self.known:
            self.known[tensor] = flat_buffer(tensor, self)
        return self.known[tensor]

    def load(self, load: Load) -> ir.Value:
        return self.read(load.tensor, load.address)

    def read(self, tensor: Tensor, address: Index) -> ir.Value:
        lane, element = lane_of(address.axes), builder.element_type(tensor.dtype)
        if lane is None:
            return create("memref.load", element, [self.buffer(tensor), self.index(address)])
        wide = ir.VectorType.get([lane.extent], element)
        if address.stride(lane) == 1:
            if isinstance(lane, PartialLane):
                return self._read_masked(tensor, address, lane, wide)
            return self.read_contiguous(tensor, at_lane(address, lane, 0), wide)
        if clamp := _only_clamp(address, lane):
            return self._read_clamped(tensor, address, lane, clamp)
        stride = address.stride(lane)
        if type(lane) is Lane and stride in _NEAR_STRIDES and tensor.dtype != "i1":
            return self._read_spaced(tensor, address, lane, stride)
        if type(lane) is Lane and stride is None and (picks := _near_offsets(address, lane)):
            return self._read_near(tensor, at_lane(address, lane, 0), picks)
        return self._gather(tensor, address, lane)

    def _read_near(self, tensor: Tensor, start: Index, offsets: list[int]) -> ir.Value:
        """Shuffles two vectors, which overlap so as to read nothing beyond the last offset."""
        span = max(offsets) + 1
        size = 1 << span.bit_length() - 1
        near = ir.VectorType.get([size], builder.element_type(tensor.dtype))
        low, high = (self.read_contiguous(tensor, start + at, near) for at in (0, span - size))
        return vector.shuffle(low, high, [n if n < size else n + 2 * size - span for n in offsets])

    def _read_spaced(self, tensor: Tensor, address: Index, lane: Lane, stride: int) -> ir.Value:
        """A read with a small stride, as shuffled whole vectors that stay within its span."""
        span, size = (lane.extent - 1) * abs(stride) + 1, lane.extent
        low = at_lane(address, lane, 0 if stride > 0 else size - 1)
        wide = ir.VectorType.get([size], builder.element_type(tensor.dtype))
        wanted, result = list(range(0, span, abs(stride)))[:: 1 if stride > 0 else -1], None
        for start in (min(start, span - size) for start in range(0, span, size)):
            part = self.read_contiguous(tensor, low + start, wide)
            picks = [
                size + at - start if 0 <= at - start < size else n for n, at in enumerate(wanted)
            ]
            result = vector.shuffle(part if result is None else result, part, picks)
        return result

    def read_contiguous(self, tensor: Tensor, start: Index, wide: ir.VectorType) -> ir.Value:
        if tensor.dtype == "i1":
            return _as_bools(llvm.load(like(wide, "i8"), self.pointer(tensor, start), alignment=1))
        return create("vector.load", wide, [self.buffer(tensor), self.index(start)])

    def pointer(self, tensor: Tensor, start: Index) -> ir.Value:
        """The address of byte `start`. A tensor has one for each bool, and `vector.load` a bit."""
        base = memref.extract_aligned_pointer_as_index(self.buffer(tensor))
        address = builder.binary("arith.addi", base, self.index(start))
        address = create("arith.index_cast", builder.element_type("i64"), [address])
        return llvm.inttoptr(llvm.PointerType.get(), address)

    def mask(self, lane: PartialLane) -> ir.Value:
        if (key := ("mask", lane)) not in self.known:
            kind = ir.VectorType.get([lane.extent], builder.element_type("i1"))
            self.known[key] = create("vector.create_mask", kind, [self.index(lane.last + 1)])
        return self.known[key]

    def _read_masked(
        self, tensor: Tensor, address: Index, lane: PartialLane, wide: ir.VectorType
    ) -> ir.Value:
        if tensor.dtype == "i1":
            return self._either(
                scalar.guard(lane.last - (lane.extent - 1)),
                wide,
                lambda: self.read_contiguous(tensor, at_lane(address, lane, 0), wide),
                lambda: self._gather(tensor, address, lane),
            )
        if self.repeats_last_lane or tensor.dtype not in FLOATS:
            beyond = self.broadcast(
                self.read(tensor, at_lane(address, lane, lane.extent - 1)), lane
            )
        else:
            beyond = builder.constant(wide, 0.0)
        start = [self.buffer(tensor), self.index(at_lane(address, lane, 0))]
        return create("vector.maskedload", wide, [*start, self.mask(lane), beyond])

    def _gather(self, tensor: Tensor, address: Index, lane: Lane) -> ir.Value:
        if any(lane in op.axes for value in address.data for op in find(value, Apply)):
            # Arithmetic on data is done once for all the lanes.
            addresses, kind = self.index(address), builder.element_type(tensor.dtype)
            places = (vector.extract(addresses, [], [i]) for i in range(lane.extent))
            parts = [create("memref.load", kind, [self.buffer(tensor), at]) for at in places]
        else:
            parts = [self.read(tensor, at_lane(address, lane, i)) for i in range(lane.extent)]
        return create(
            "vector.from_elements", ir.VectorType.get([lane.extent], parts[0].type), parts
        )

    def _read_clamped(
        self, tensor: Tensor, address: Index, lane: Lane, clamp: ix.Clamp
    ) -> ir.Value:
        """A read across a pad or a concatenation, which is simple unless it straddles the edge."""
        first, last = (at_lane(clamp.operand, lane, i) for i in (0, lane.extent - 1))
        inside: Expr = scalar.TRUE
        outside: Expr = scalar.FALSE
        for limit, near, far, sign in ((clamp.low, first, last, 1), (clamp.high, last, first, -1)):
            if limit not in (ix.LOWEST, ix.HIGHEST):
                inside = scalar.both(inside, scalar.guard((near - limit) * sign))
                beyond = scalar.guard((far - limit) * -sign)
                outside = scalar.apply("arith.ori", (outside, beyond), "i1")
        unclamped = address - Index({clamp: 1}, 0) + clamp.operand
        wide = ir.VectorType.get([lane.extent], builder.element_type(tensor.dtype))

        def at_edge() -> ir.Value:
            return self._either(
                outside,
                wide,
                lambda: self.broadcast(self.read(tensor, at_lane(address, lane, 0)), lane),
                lambda: self._gather(tensor, address, lane),
            )

        return self._either(inside, wide, lambda: self.read(tensor, unclamped), at_edge)

    def _either(self, condition: Expr, kind: ir.Type, *arms: Callable[[], ir.Value]) -> ir.Value:
        if condition in (scalar.TRUE, scalar.FALSE):
            return arms[0]() if condition is scalar.TRUE else arms[1]()
        branch = scf.IfOp(self.value(condition), [kind], has_else=True)
        for block, arm in zip((branch.then_block, branch.else_block), arms, strict=True):
            with self.scope(block):
                scf.yield_([arm()])
        return branch.result

    @contextmanager
    def loop_over(self, axis: Axis, start: Index, end: Index, step: int = 1) -> Iterator[None]:
        """Ops created inside run for each value of `axis`."""
        loop = scf.ForOp(*map(self.index, (start, end, ix.constant(step))))
        with self.scope(loop.body):
            self.known[axis] = loop.induction_variable
            yield
            scf.yield_([])

    def branches(self, conditions: Sequence[Expr], first: int = 0) -> Iterator[int]:
        """Yields each position inside the branch for that condition. The last is not tested."""
        if first >= len(conditions) - 1 or conditions[first] is scalar.TRUE:
            yield from range(first, len(conditions))[:1]
        elif conditions[first] is scalar.FALSE:
            yield from self.branches(conditions, first + 1)
        else:
            branch = scf.IfOp(self.value(conditions[first]), has_else=True)
            with self.scope(branch.then_block):
                yield first
                scf.yield_([])
            with self.scope(branch.else_block):
                yield from self.branches(conditions, first + 1)
                scf.yield_([])

    def write(self, value: ir.Value, tensor: Tensor, address: Index) -> None:
        lane, buffer = lane_of(address.axes), self.buffer(tensor)
        if lane is None:
            memref.store(value, buffer, [self.index(address)])
        elif tensor.dtype == "i1" and address.stride(lane) == 1 and type(lane) is Lane:
            value = self.broadcast(value, lane)
            pointer = self.pointer(tensor, at_lane(address, lane, 0))
            llvm.store(create("arith.extui", like(value.type, "i8"), [value]), pointer, alignment=1)
        elif tensor.dtype != "i1" and address.stride(lane) == 1:
            value, start = self.broadcast(value, lane), [self.index(at_lane(address, lane, 0))]
            if isinstance(lane, PartialLane):
                vector.maskedstore(buffer, start, self.mask(lane), value)
            else:
                vector.store(value, buffer, start)
        else:
            # Lanes beyond a partial vector's end have the address of its last, which must win.
            for i in reversed(range(lane.extent)):
                part = vector.extract(self.broadcast(value, lane), [], [i])
                self.write(part, tensor, at_lane(address, lane, i))

    def read_transposed(self, loads: Iterable[Load]) -> None:
        """Where strided loads form a square, read its rows whole and transpose it in registers."""
        squares: dict[tuple[Tensor, Index], dict[int, Load]] = defaultdict(dict)
        for load in loads:
            lane, address = lane_of(load.axes), load.address
            if lane and address.stride(lane) not in (None, 0, 1):
                offset = constant_term(address.offset)
                squares[load.tensor, address - offset][offset] = load
        for (tensor, base), by_offset in squares.items():
            lane = lane_of(base.axes)
            assert lane is not None
            size = lane.extent
            wide = ir.VectorType.get([lane.extent], builder.element_type(tensor.dtype))
            for first in sorted(by_offset) if size.bit_count() == 1 else ():
                if all(first + i in by_offset for i in range(size)):
                    starts = [at_lane(base + first, lane, i) for i in range(size)]
                    rows = [self.read_contiguous(tensor, start, wide) for start in starts]
                    if is_bool := tensor.dtype == "i1":
                        rows = [create("arith.extui", like(wide, "i8"), [row]) for row in rows]
                    for i, column in enumerate(_transposed(rows)):
                        self.known[by_offset.pop(first + i)] = (
                            _as_bools(column) if is_bool else column
                        )


def can_fail(element: Expr) -> bool:
    """Whether `element` could fail a check or trap, given the filler in a vector's unused lanes."""
    return any(op.name.startswith((CHECK, *_DIVISIONS)) for op in find(element, Apply))


def at_lane(index: Index, lane: Lane, position: int) -> Index:
    values: AxisValues = {lane: ix.constant(position)}
    if isinstance(lane, PartialLane) and position:
        values = {lane: lane.last.clamp(0, position)}
    return index.substitute(values, lambda datum: scalar.as_index(scalar.rewrite(datum, values)))


def _as_bools(flags: ir.Value) -> ir.Value:
    return builder.compare("arith.cmpi", scalar.NE, flags, 0)


def _near_offsets(address: Index, lane: Lane) -> list[int] | None:
    """How far beyond the first lane each reads, if that is known and within one vector."""
    if address.data:
        return None
    places = [at_lane(address, lane, position) for position in range(lane.extent)]
    if not ix.differ_by_numbers(places):
        return None
    offsets = [(place - places[0]).offset for place in places]
    return offsets if min(offsets) == 0 and 0 < max(offsets) < lane.extent else None


def _only_clamp(address: Index, lane: Lane) -> ix.Clamp | None:
    """The clamp that is all that keeps `address` from being contiguous along `lane`."""
    varying = [atom for atom in address.terms if lane in ix.atom_axes(atom)]
    clamp = varying[0]
    if len(varying) > 1 or not isinstance(clamp, ix.Clamp) or address.terms[clamp] != 1:
        return None
    return clamp if clamp.operand.stride(lane) == 1 else None


def _transposed(rows: list[ir.Value]) -> list[ir.Value]:
    """Swaps one bit of the row number with the same bit of the lane number in each round."""
    size = len(rows)
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        low = [size + (lane ^ bit) if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane ^ bit for lane in range(size)]
        rows = [
            vector.shuffle(rows[row & ~bit], rows[row | bit], high if row & bit else low)
            for row in range(size)
        ]
    return rows


def flat_buffer(tensor: Tensor, emitter: Emitter) -> ir.Value:
    element = builder.element_type(tensor.dtype)
    if isinstance(tensor, Literal):
        value = create("arith.constant", tensor.elements.type, value=tensor.elements)
    else:
        assert isinstance(tensor, Stored)
        value = tensor.value
    if isinstance(value.type, ir.RankedTensorType):
        value = bufferization.to_buffer(
            ir.MemRefType.get(value.type.shape, element), value, read_only=True
        )
    size, dynamic_size = builder.static_part([tensor.size]), emitter.dynamic_part([tensor.size])
    flat = ir.MemRefType.get(size, element, memory_space=value.type.memory_space)
    return memref.reinterpret_cast(flat, value, [], dynamic_size, [], [0], size, [1])
