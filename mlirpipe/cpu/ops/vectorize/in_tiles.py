"""For instructions that multiply matrices in tile registers, as AMX's do.

A tile register is filled only from memory, and emptied only into it. So all the rows' sums go to a
buffer first, and the rest of each element is then computed from there, a row at a time.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import memref, scf

from mlirpipe.cpu.machines import tile_registers
from mlirpipe.cpu.machines.dots import Dot
from mlirpipe.cpu.machines.tile_registers import SIDE
from mlirpipe.cpu.ops.vectorize.dot_steps import DOT, WORD_AT, products_in
from mlirpipe.cpu.ops.vectorize.memory import at_lane
from mlirpipe.cpu.ops.vectorize.prefetch import PrefetchingEmitter
from mlirpipe.cpu.ops.vectorize.reductions import with_fma
from mlirpipe.cpu.ops.vectorize.registers import Values
from mlirpipe.cpu.ops.vectorize.tile import Stored, Tile
from mlirpipe.cpu.ops.vectorize.variants import Variant
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import Lane, lane_of
from mlirpipe.index_ir.expr import Accumulator, Apply, Expr, Load, Reduce, find, outer_reductions
from mlirpipe.index_ir.index import Axis, Index, constant
from mlirpipe.index_ir.symbols import enclosing_function
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.mlir import builder
from mlirpipe.rounding import ceil_div, even_piece
from mlirpipe.sizes import Size

_SHAPE = "mlirpipe.tile_shape"
"""On a kernel: the rows and the words of its tiles of inputs. LLVM gives each register one shape
for a whole function, so a second shape would leave too few."""
_ACCUMULATORS = 4
"""Of the eight registers. The others hold two tiles of inputs and two of weights."""


class _Products(NamedTuple):
    """The words that one step of a sum multiplies, in the order of K."""

    inputs: tuple[Expr, ...]
    weights: tuple[Expr, ...]
    are_unsigned: tuple[bool, bool]

    @classmethod
    def of(cls, reduction: Reduce) -> "_Products | None":
        if not (pairs := products_in(update := reduction.updates[0])):
            return None
        first, second = zip(*pairs, strict=True)
        has_unsigned = getattr(update, "name", "") == DOT
        if any(node.name == WORD_AT for node in find(first[0], Apply)):
            return cls(first, second, (has_unsigned, False))
        return cls(second, first, (False, has_unsigned))


class _Chunk(NamedTuple):
    """The steps of a sum's innermost loop whose words one tile holds."""

    axis: Axis
    start: Index
    steps: int

    def words(self, of_step: Sequence[Expr]) -> list[Expr]:
        points = ({self.axis: self.start + n} for n in range(self.steps))
        return [scalar.rewrite(word, point) for point in points for word in of_step]


class TileEmitter(PrefetchingEmitter):
    """The rows form one strip or two, and a register holds a strip's sums for one vector."""

    streams_weights = True

    def __init__(self, tile: Tile, element: Expr, dot: Dot, panels: bool, ahead: int) -> None:
        super().__init__(1, tile.trips, panels, ahead)
        self._dot, self._element = dot, element
        tall = [(a, n) for a, n in zip(tile.axes[:-1], tile.sizes, strict=False) if a.extent > 1]
        self.row, self._count = tall[0] if tall else (Axis(1), constant(1))
        kernel, rows = enclosing_function(tile.op), self.row.extent
        sums = [(each, found) for each in find(element, Reduce) if (found := _Products.of(each))]
        if _SHAPE not in kernel.attributes:
            steps = ((each.over[-1].extent, len(products.inputs)) for each, products in sums)
            words = max([2, *(n * even_piece(count, SIDE // n) for count, n in steps)])
            height = even_piece(min(rows, 2 * SIDE), SIDE)
            kernel.attributes[_SHAPE] = ir.DenseI64ArrayAttr.get([height, words])
        self._height, self._depth = kernel.attributes[_SHAPE]
        if tall[1:] or rows > 2 * self._height:
            raise UnreadableError(f"{dot.name} takes up to {2 * self._height} rows, along one dim")
        if any(self.row in word.axes for _, products in sums for word in products.weights):
            raise UnreadableError(f"{dot.name} needs the same weights for all rows")

    def by_row(self, variants: Iterator[Variant]) -> Iterator[Variant]:
        """Yields each variant inside a loop over the rows, where its sums are known."""
        for variant in variants:
            sums = self._sums([scalar.rewrite(self._element, point) for point in variant.points])
            with self._each_row():
                self.known.update({each: self.value(total) for each, total in sums.items()})
                yield variant

    def _sums(self, elements: Sequence[Expr]) -> dict[Expr, Expr]:
        """Computes the reductions that need tiles. Returns how a row then reads each."""
        groups = defaultdict[Any, list[Reduce]](list)
        for each in outer_reductions(elements):
            if products := _Products.of(each):
                groups[each.over, products.inputs].append(each)
            elif each.combining and any(map(_Products.of, find(each, Reduce))):
                groups[each.over, None].append(each)
        found: dict[Expr, Expr] = {}
        for (_, inputs), group in groups.items():
            places = [self._place_for(each) for each in group]
            if not inputs:
                self._add_blocks(group, places)
                found.update(zip(group, places, strict=True))
                continue
            self._multiply(group, places)
            for each, place in zip(group, places, strict=True):
                add = "arith.addf" if each.dtype == "f32" else "arith.addi"
                is_bare = each.inits[0] is scalar.zero(each.dtype)
                found[each] = (
                    place if is_bare else scalar.apply(add, (place, *each.inits), each.dtype)
                )
        return found

    def _place_for(self, total: Reduce) -> Load:
        lane, buffer = lane_of(total.axes), _buffer(2 * self._height, total.dtype)
        return buffer.load([self.row.index, lane.index if lane else constant(0)])

    def _add_blocks(self, group: list[Reduce], places: list[Load]) -> None:
        """For sums whose terms hold sums of products, as blocks with their own scales do."""

        def store(values: Sequence[Expr]) -> None:
            with self._each_row():
                for value, place in zip(values, places, strict=True):
                    self.write(self.value(value), place.tensor, place.address)

        def step(_: Values) -> Values:
            blocks = self._sums([each.updates[0] for each in group])
            so_far = ({Accumulator(0, place.dtype): place} for place in places)
            updates = (scalar.replace(each.updates[0], blocks) for each in group)
            store(list(map(with_fma, map(scalar.replace_accumulators, updates, so_far))))
            return []

        store([each.inits[0] for each in group])
        self._loops(group[0].over, [], step)

    def _multiply(self, group: list[Reduce], places: list[Load]) -> None:
        """A strip with missing rows is copied, since a tile always reads all of its own."""
        strips, height = ceil_div(self.row.extent, self._height), self._height
        fewest_rows = [strips * height, *range((strips - 1) * height + 1, 0, -height)]
        for choice in self.branches([scalar.guard(self._count - n) for n in fewest_rows]):
            count, is_whole = ceil_div(fewest_rows[choice], height), choice == 0
            width = _ACCUMULATORS // count
            for first in range(0, len(group), width):
                sums = self._sum_along_k(group[first : first + width], count, is_whole)
                targets = itertools.product(places[first : first + width], range(count))
                for total, (place, strip) in zip(sums, targets, strict=True):
                    memory = self._memory(place.tensor, constant(strip * height * SIDE), SIDE)
                    tile_registers.store(total, *memory)

    def _sum_along_k(self, columns: list[Reduce], strips: int, is_whole: bool) -> Values:
        """A register for each of `columns` and, within it, each strip."""
        products = [each for each in map(_Products.of, columns) if each]
        *outer, last = columns[0].over
        steps = self._depth // len(products[0].inputs)
        counter, rest = Axis(last.extent // steps), last.extent % steps

        def add(chunk: _Chunk, sums: Values) -> Values:
            inputs = self._inputs(chunk.words(products[0].inputs), strips, is_whole)
            added: Values = []
            for first in range(0, len(products), 2):
                weights = [self._weights(chunk.words(p.weights)) for p in products[first:][:2]]
                for right, left in itertools.product(weights, inputs):
                    total, are_unsigned = sums[len(added)], products[0].are_unsigned
                    with self.location(columns[0].origin):
                        added.append(tile_registers.add_products(total, left, right, *are_unsigned))
            return added

        def whole_chunk(sums: Values) -> Values:
            points = [{last: counter.index * steps + n} for n in range(steps)]
            self.before_steps(self._around, [each.updates[0] for each in columns], points)
            return add(_Chunk(last, counter.index * steps, steps), sums)

        def along_last(sums: Values) -> Values:
            sums = self._loops([counter], sums, whole_chunk) if counter.extent else sums
            return add(_Chunk(last, constant(last.extent - rest), rest), sums) if rest else sums

        count = len(columns) * strips
        zeros = [tile_registers.zeros(self._height, columns[0].dtype) for _ in range(count)]
        return self._loops(outer, zeros, along_last)

    def _inputs(self, words: list[Expr], strips: int, is_whole: bool) -> Values:
        loads = [word.children[0] for word in words if getattr(word, "name", "") == WORD_AT]
        dtype, height = self._dot.dtype, self._height
        if is_whole and self._distance(loads) == 4 // BYTES[dtype]:
            first = loads[0]
            assert isinstance(first, Load)
            if (stride := first.address.stride(self.row)) is not None:
                rows = ({self.row: constant(strip * height)} for strip in range(strips))
                places = (
                    self._memory(first.tensor, first.address.substitute(r), stride) for r in rows
                )
                return [tile_registers.load(height, self._depth, dtype, *at) for at in places]
        copy = _buffer(strips * height, "i32")
        with self._each_row():
            values = list(map(self.value, self._padded(words)))
            kind = ir.VectorType.get([len(values)], values[0].type)
            row = builder.create("vector.from_elements", kind, values)
            self.write(row, copy, self.row.index * SIDE + Lane(len(values)).index)
        places = (self._memory(copy, constant(n * height * SIDE), SIDE) for n in range(strips))
        return [tile_registers.load(height, self._depth, dtype, *at) for at in places]

    def _weights(self, words: list[Expr]) -> ir.Value:
        """Nibbles, and the last few columns or steps of K, pass through a buffer."""
        first, lane = words[0], lane_of(words[0].axes) or Lane(1)
        is_line = type(lane) is Lane and lane.extent == SIDE
        if (stride := self._distance(words)) and is_line and _is_along(first, lane):
            assert isinstance(first, Load)
            memory = self._memory(first.tensor, at_lane(first.address, lane, 0), stride)
        else:
            copy = _buffer(self._depth, "i32")
            for n, word in enumerate(self._padded(words)):
                self.write(self.value(word), copy, lane.index + n * SIDE)
            memory = self._memory(copy, constant(0), SIDE)
        return tile_registers.load(self._depth, SIDE, self._dot.dtype, *memory)

    def _distance(self, words: Sequence[Expr]) -> Size | None:
        """If `words` fill a tile and are evenly spaced loads, the elements from one to the next."""
        addresses = [word.address for word in words if isinstance(word, Load)]
        gaps = {after - before for before, after in itertools.pairwise(addresses)}
        is_even = len(addresses) == self._depth and len(gaps) == 1
        return gap.offset if is_even and not (gap := gaps.pop()).terms else None

    def _padded(self, words: list[Expr]) -> list[Expr]:
        return words + [scalar.zero("i32")] * (self._depth - len(words))

    def _memory(self, tensor: Tensor, start: Index, stride: Size) -> Values:
        return [self.buffer(tensor), self.index(start), self.size(stride)]

    def _each_row(self) -> AbstractContextManager[None]:
        return self.loop_over(self.row, constant(0), self._count)

    def _loops(
        self, over: Sequence[Axis], values: Values, step: Callable[[Values], Values]
    ) -> Values:
        if not over:
            return step(values)
        loop = scf.ForOp(*(self.index(constant(n)) for n in (0, over[0].extent, 1)), values)
        with self.scope(loop.body):
            self.known[over[0]] = loop.induction_variable
            self._around.append(over[0])
            scf.yield_(self._loops(over[1:], list(loop.inner_iter_args), step))
            self._around.pop()
        return list(loop.results)


def _is_along(word: Expr, lane: Lane) -> bool:
    return isinstance(word, Load) and word.address.stride(lane) == 1


def _buffer(rows: int, dtype: str) -> Stored:
    kind = ir.MemRefType.get([rows, SIDE], builder.element_type(dtype))
    return Stored(memref.alloc(kind, [], [], alignment=4 * SIDE), [rows, SIDE])
