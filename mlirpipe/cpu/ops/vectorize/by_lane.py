"""For dot instructions that take an operand from a lane, and those that multiply small matrices.

A matrix instruction does two rows, two columns and two words of K. So it needs weights that lie in
pairs of words, and its accumulator is a square: two columns of one row, then of the other.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import vector

from mlirpipe.cpu.machines import dots
from mlirpipe.cpu.ops.vectorize.dot_steps import DOT, OF_PAIR, SIGNED_DOT, WORD_AT
from mlirpipe.cpu.ops.vectorize.memory import at_lane
from mlirpipe.cpu.ops.vectorize.prefetch import PrefetchingEmitter
from mlirpipe.cpu.ops.vectorize.registers import Fold, Values
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import Lane, lane_of
from mlirpipe.index_ir.expr import (
    Accumulator,
    Apply,
    AxisValues,
    Constant,
    Expr,
    Load,
    Reduce,
    find,
    outer_nodes,
    outer_reductions,
)
from mlirpipe.mlir import builder
from mlirpipe.sizes import constant_term

_LANES = 4
_HIGH_NIBBLES = int.from_bytes(b"\xf0" * 4, signed=True)
_SQUARE = "mlirpipe.square_of_products"
"""`Apply(_SQUARE, (total, weights, *four words of inputs))`. Its detail is the intrinsic."""
_PAIRS = "mlirpipe.pairs_of_words"
"""`Apply(_PAIRS, (load,), detail=n)` is the pairs of words of the load's lanes 2n and 2n + 1."""
_ZIP = "mlirpipe.zip_halves"
"""`Apply(_ZIP, (a, b), detail=n)` is half n of each. It turns rows into squares, and back."""


class ByLaneEmitter(PrefetchingEmitter):
    """Reads neighbouring words of inputs as one vector, and multiplies rows in twos if it can."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._runs: dict[Expr, tuple[Load, ...]] = {}
        """For a word of inputs, the loads of all the words that are read with it."""

    def prepare(self, elements: Sequence[Expr]) -> None:
        pending = [each for each in outer_reductions(elements) if each not in self.known]
        if rows := dict(_from_squares(pending)):
            super().prepare([*rows.values(), *(each for each in pending if each not in rows)])
            self.known.update({each: self.value(row) for each, row in rows.items()})
        super().prepare(elements)

    def do_steps(self, fold: Fold, points: Sequence[AxisValues], values: Values) -> Values:
        # Inputs for squares are rearranged, and two steps' worth would take too many registers.
        has_squares = any(getattr(update, "name", "") == _SQUARE for update in fold.updates)
        for group in [[point] for point in points] if has_squares else [points]:
            self._runs = _runs_in([scalar.rewrite(u, p) for p in group for u in fold.updates])
            values = super().do_steps(fold, group, values)
        return values

    def emit(self, expr: Expr) -> ir.Value:
        match expr:
            case Apply("arith.xori", (word, Constant(int(mask)))) if word in self._runs:
                return self._from_run(word, mask)
            case Apply("arith.andi", (Apply("arith.shli", (word, Constant(4))), Constant(mask))):
                if mask == _HIGH_NIBBLES and word.dtype == "i32" and lane_of(word.axes):
                    moved = builder.binary("arith.shli", dots.cast_bits(self.value(word), "i8"), 4)
                    return dots.cast_bits(moved, "i32")
            case Apply(
                "arith.sitofp", (Apply("arith.shrsi", (Reduce() as sums, Constant(4))),), "f32"
            ):
                if lane_of(sums.axes) and _is_of_nibbles(sums):
                    return dots.sixteenths_as_floats(self.value(sums))
            case Apply() if expr in self._runs:
                return self._from_run(expr, 0)
            case Apply(name, (Load() as load,)) if name in (OF_PAIR, _PAIRS):
                return self._from_pairs(expr, load)
            case Apply(name, operands, detail=int(n)) if name == _ZIP:
                halves = [2 * n + lane for lane in (0, 1, _LANES, _LANES + 1)]
                return vector.shuffle(*(self.vector(x, Lane(_LANES)) for x in operands), halves)
            case Apply(name, (total, weights, *words)) if name == _SQUARE:
                right = self.value(weights)
                left = builder.create("vector.from_elements", right.type, [*map(self.value, words)])
                with self.location(expr.origin):
                    return dots.add_square(str(expr.detail), self.value(total), left, right)
        return super().emit(expr)

    def _from_run(self, word: Expr, mask: int) -> ir.Value:
        """LLVM merges the loads that this repeats, and folds the extraction into its user."""
        first, *_ = run = self._runs[word]
        count, element = len(run) * 4 // BYTES[first.dtype], builder.element_type(first.dtype)
        read = self.read_contiguous(
            first.tensor, first.address, ir.VectorType.get([count], element)
        )
        words = dots.cast_bits(read, "i32")
        words = builder.binary("arith.xori", words, mask) if mask else words
        return vector.extract(words, [], [run.index(word.children[0])])

    def _from_pairs(self, expr: Apply, load: Load) -> ir.Value:
        lane, n = lane_of(load.axes), expr.detail
        assert isinstance(n, int)
        if type(lane) is not Lane or load.address.stride(lane) != 2:
            return self.read(load.tensor, load.address + n)
        start, i32 = at_lane(load.address, lane, 0), builder.element_type("i32")
        if expr.name == _PAIRS:
            kind = ir.VectorType.get([_LANES], i32)
            return self.read_contiguous(load.tensor, start + n * _LANES, kind)
        both = self.read_contiguous(load.tensor, start, ir.VectorType.get([2 * lane.extent], i32))
        return vector.shuffle(both, both, list(range(n, 2 * lane.extent, 2)))


def _runs_in(updates: list[Expr]) -> dict[Expr, tuple[Load, ...]]:
    """A run has only words that are read anyway, so it never passes the end of a tensor."""
    rows, runs = defaultdict[Any, dict[int, Expr]](dict), dict[Expr, tuple[Load, ...]]()
    for node in outer_nodes(updates):
        match node:
            case Apply(name, (Load() as load,)) if name == WORD_AT:
                offset = constant_term(load.address.offset)
                rows[load.tensor, load.address - offset][offset * BYTES[load.dtype]] = node
    for words in rows.values():
        for length in (_LANES, 2):
            for first in sorted(words):
                places = range(first, first + 4 * length, 4)
                if all(place in words for place in places):
                    run = [words.pop(place) for place in places]
                    runs |= dict.fromkeys(run, tuple(find(word, Load)[-1] for word in run))
    return runs


def _from_squares(sums: list[Reduce]) -> Iterator[tuple[Expr, Expr]]:
    """Pairs up sums that share their weights, and gives each as the halves of two squares.

    They come column by column, so that a vector of weights soon frees its register.
    """
    columns = defaultdict[Any, list[Reduce]](list)
    for each in filter(_suits_squares, sums):
        columns[each.over, *(weights for _, weights in _products(each))].append(each)
    for rows in columns.values():
        for first, second in zip(rows[::2], rows[1::2], strict=False):
            squares = tuple(_square(first, second, half) for half in (0, 1))
            for n, row in enumerate((first, second)):
                yield row, Apply(_ZIP, squares, row.dtype, n, row.origin)


def _products(reduction: Reduce) -> list[tuple[Expr, Expr]]:
    """The inputs and the weights of each dot instruction in a step, in order."""
    found, node = list[tuple[Expr, Expr]](), reduction.updates[0]
    while isinstance(node, Apply) and node.name in (DOT, SIGNED_DOT):
        total, left, right = node.operands
        found.insert(0, (left, right) if node.name == DOT else (right, left))
        node = total
    return found


def _is_of_nibbles(reduction: Reduce) -> bool:
    """Whether each weight is 16 times a nibble, so that the sum is a multiple of 16."""
    masks = [weights.children[-1:] for _, weights in _products(reduction)]
    return set(masks) == {(Constant(_HIGH_NIBBLES, "i32"),)}


def _pair_in(weights: Expr) -> Apply | None:
    return next((node for node in find(weights, Apply) if node.name == OF_PAIR), None)


def _suits_squares(reduction: Reduce) -> bool:
    lane, products = lane_of(reduction.axes), _products(reduction)
    pair = _pair_in(products[0][1]) if products else None
    if not pair or type(lane) is not Lane or lane.extent != _LANES:
        return False
    return find(pair, Load)[-1].address.stride(lane) == 2


def _square(first: Reduce, second: Reduce, half: int) -> Reduce:
    """Two columns of both rows."""
    last, dtype, origin = first.updates[0], first.dtype, first.origin
    assert isinstance(last, Apply)
    dot = dots.named(str(last.detail))
    intrinsic = dot.matrix if last.name == DOT else dot.signed_matrix
    rows = _products(first), _products(second)
    update: Expr = Accumulator(0, dtype)
    for n in range(0, len(rows[0]), 2):
        weights = rows[0][n][1]
        pair = _pair_in(weights)
        assert pair is not None
        weights = scalar.replace(weights, {pair: Apply(_PAIRS, pair.operands, "i32", half, origin)})
        inputs = [word for row in rows for word, _ in row[n : n + 2]]
        update = Apply(_SQUARE, (update, weights, *inputs), dtype, intrinsic, origin)
    start = Apply(_ZIP, (first.inits[0], second.inits[0]), dtype, half, origin)
    return Reduce(first.over, (start,), (update,), origin)
