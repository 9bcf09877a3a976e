"""For dot instructions that take an operand from a lane, and those that multiply small matrices."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import llvm, memref, scf, vector

from mlirpipe.cpu.machines import dots
from mlirpipe.cpu.ops.vectorize import squares
from mlirpipe.cpu.ops.vectorize.biased import LOADED
from mlirpipe.cpu.ops.vectorize.dot_steps import HIGH_NIBBLES, OF_PAIR, WORD_AT, products_in
from mlirpipe.cpu.ops.vectorize.memory import at_lane
from mlirpipe.cpu.ops.vectorize.prefetch import PrefetchingEmitter
from mlirpipe.cpu.ops.vectorize.registers import Fold, Values
from mlirpipe.cpu.ops.vectorize.squares import LANES, PAIRS, ROWS, SQUARE, ZIP
from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import Lane, lane_of
from mlirpipe.index_ir.expr import (
    Apply,
    AxisValues,
    Constant,
    Expr,
    Load,
    find,
    outer_nodes,
    outer_reductions,
)
from mlirpipe.index_ir.index import Axis, constant, extent
from mlirpipe.index_ir.tensor import Literal
from mlirpipe.mlir import builder
from mlirpipe.sizes import constant_term, is_static


class ByLaneEmitter(PrefetchingEmitter):
    """Reads neighbouring words of inputs as one vector, and multiplies rows in twos if it can."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._runs: dict[Expr, tuple[Load, ...]] = {}
        """For a word of inputs, the loads of all the words that are read with it."""
        self._constants: dict[float, Literal] = {}

    def prepare(self, elements: Sequence[Expr]) -> None:
        pending = [each for each in outer_reductions(elements) if each not in self.known]
        if rows := dict(squares.from_squares(pending)):
            copies = self._copy_in_first_turn(list(rows.values()))
            rows = {each: scalar.replace(row, copies) for each, row in rows.items()}
            super().prepare([*rows.values(), *(each for each in pending if each not in rows)])
            self.known.update({each: self.value(row) for each, row in rows.items()})
        super().prepare(elements)

    def _copy_in_first_turn(self, rows: list[Expr]) -> dict[Expr, Expr]:
        """Rearranges the inputs of squares once for a whole panel, and returns their loads."""
        copies, lane = dict[Expr, Expr](), lane_of(rows[0].axes)
        if not (turn := self.turn) or not lane:
            return copies
        for over, inputs in squares.rearranged_inputs(outer_reductions(rows)).items():
            if not is_static(extent(over)) or any(turn in each.axes for each in inputs):
                continue
            shape = [*(axis.extent for axis in over), len(inputs), LANES]
            kind = ir.MemRefType.get(shape, builder.element_type(inputs[0].dtype))
            with ir.InsertionPoint(self.known[turn].owner.owner):
                copy = Stored(memref.alloc(kind, [], []), shape)
            step = [axis.index for axis in over]
            loads = {x: copy.load([*step, constant(n), lane.index]) for n, x in enumerate(inputs)}
            with self.scope(scf.IfOp(self.value(scalar.guard(turn.index * -1))).then_block):
                self._fill(over, loads)
                scf.yield_([])
            copies |= loads
        return copies

    def _fill(self, over: Sequence[Axis], places: dict[Expr, Load]) -> None:
        if not over:
            self._runs = _runs_in(list(places))
            for each, place in places.items():
                self.write(self.value(each), place.tensor, place.address)
            return
        with self.loop_over(over[0], constant(0), constant(over[0].extent)):
            self._fill(over[1:], places)

    def do_steps(self, fold: Fold, points: Sequence[AxisValues], values: Values) -> Values:
        """A register of inputs for each row at a time, or for each two. More would not fit."""
        has_squares = any(getattr(update, "name", "") == SQUARE for update in fold.updates)
        words = LANES if has_squares else len(products_in(fold.updates[0]))
        if not words:
            return super().do_steps(fold, points, values)
        for first in range(0, len(points), size := max(1, LANES // words)):
            if first:  # It is no instruction, but keeps LLVM from moving the next loads up.
                llvm.inline_asm(None, [], "", "~{memory}", has_side_effects=True)
            group = points[first : first + size]
            self._runs = _runs_in([scalar.rewrite(u, p) for p in group for u in fold.updates])
            values = super().do_steps(fold, group, values)
        return values

    def vector(self, expr: Expr, lane: Lane | None) -> ir.Value:
        match expr:
            case Apply(name, (Constant(number),), dtype) if name == LOADED:
                # Each sum overwrites its start, and so needs its own.
                if dtype == "i32" or (expr, lane) not in self.known:
                    self.known[expr, lane] = self._loaded(number, dtype, lane)
                return self.known[expr, lane]
        return super().vector(expr, lane)

    def _loaded(self, number: float, dtype: str, lane: Lane | None) -> ir.Value:
        """It is volatile, or LLVM would load it once and copy the register."""
        if number not in self._constants:
            kind = builder.tensor_type([LANES], "f32")
            elements = ir.DenseElementsAttr.get(np.full(LANES, number, np.float32), type=kind)
            self._constants[number] = Literal([LANES], "f32", elements)
        element, table = builder.element_type(dtype), self._constants[number]
        wide = ir.VectorType.get([lane.extent], element) if lane else element
        return llvm.load(wide, self.pointer(table, constant(0)), alignment=4, volatile_=True)

    def emit(self, expr: Expr) -> ir.Value:
        match expr:
            case Apply("arith.xori", (word, Constant(int(mask)))) if word in self._runs:
                return self._from_run(word, mask)
            case Apply("arith.andi", (Apply("arith.shli", (word, Constant(4))), Constant(mask))):
                if mask == HIGH_NIBBLES and word.dtype == "i32" and lane_of(word.axes):
                    moved = builder.binary("arith.shli", dots.cast_bits(self.value(word), "i8"), 4)
                    return dots.cast_bits(moved, "i32")
            case Apply() if expr in self._runs:
                return self._from_run(expr, 0)
            case Apply(name, (Load() as load,)) if name in (OF_PAIR, PAIRS):
                return self._from_pairs(expr, load)
            case Apply(name, operands, detail=int(n)) if name == ZIP:
                first, second = (self.vector(each, Lane(LANES)) for each in operands)
                return dots.zip_halves(first, second, n)
            case Apply(name, words) if name == ROWS:
                kind = ir.VectorType.get([LANES], builder.element_type("i32"))
                return builder.create("vector.from_elements", kind, [*map(self.value, words)])
            case Apply(name, (total, weights, inputs)) if name == SQUARE:
                right, left = self.value(weights), self.value(inputs)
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
        if expr.name == PAIRS:
            kind = ir.VectorType.get([LANES], i32)
            return self.read_contiguous(load.tensor, start + n * LANES, kind)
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
        for length in (LANES, 2):
            for first in sorted(words):
                places = range(first, first + 4 * length, 4)
                if all(place in words for place in places):
                    run = [words.pop(place) for place in places]
                    runs |= dict.fromkeys(run, tuple(find(word, Load)[-1] for word in run))
    return runs
