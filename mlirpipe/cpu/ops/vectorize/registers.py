"""Emits many elements at once, with the reductions that they need sharing their loops."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import scf

from mlirpipe.cpu.ops.vectorize.dot_steps import EMITTERS, WORD_AT, emit_dot, emit_word_at
from mlirpipe.cpu.ops.vectorize.memory import MemoryEmitter, at_lane
from mlirpipe.cpu.ops.vectorize.reductions import with_fma
from mlirpipe.cpu.ops.vectorize.unpacking import unpacked
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, summation
from mlirpipe.index_ir.emitter import Lane, PartialLane, lane_of
from mlirpipe.index_ir.expr import (
    Accumulator,
    Apply,
    AxisValues,
    Expr,
    Guard,
    Load,
    Reduce,
    guarded,
    identity,
    outer_nodes,
    outer_reductions,
)
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.mlir import builder
from mlirpipe.sizes import Size, constant_term, is_static, typical

Values = list[ir.Value]
_VECTOR_KINDS = {"addf": "add", "addi": "add", "mulf": "mul", "muli": "mul"} | {
    f"{name}i": name for name in ("and", "or", "xor")
}
_FAR = 1 << 30
_FEW_ACCUMULATORS = 8
"""Long sums are added in blocks. Up to this many sums, the totals also fit in registers."""
_SPILLED_BLOCK, _LONGEST_SPILLED_SUM = 256, 768
"""With more accumulators the totals spill, so sums of over 768 terms use blocks of 256."""


@dataclass(frozen=True)
class Fold:
    """Reductions that run in one loop nest. Each slot has an accumulator of its own."""

    over: tuple[Axis, ...]
    accumulators: list[Accumulator]
    updates: list[Expr]
    lanes: list[Lane | None]
    is_sum: list[bool]

    def block_sizes(self, trips: Size, terms: Size, are_long: bool) -> list[int]:
        """The nested blocks in which to sum a loop of `trips` steps, each of `terms` terms."""
        block, longest = summation.FAN_IN, 2 * summation.FAN_IN
        if are_long:
            block, longest = _SPILLED_BLOCK, _LONGEST_SPILLED_SUM
        if not any(self.is_sum) or trips * terms <= longest:
            return []
        return summation.block_sizes(trips, max(1, block // max(1, typical(terms))))


class RegisterEmitter(MemoryEmitter):
    """An emitter that also does reductions, keeping their accumulators in registers."""

    unpacks = ""
    """How narrow integers become floats: by a `shuffle` or a `table`, or else by shifts."""
    share_of_tile = 1.0
    """The part of a whole tile that is being emitted. An edge sums in the same blocks as a whole
    tile does, so that a row's result does not depend on how many rows come with it."""
    sums_long_blocks = False
    """Whether even a few accumulators take the long blocks that many would."""

    def __init__(self, unroll: int = 1) -> None:
        super().__init__()
        self.unroll = unroll
        self._slots = itertools.count(1)
        self._around: list[Axis] = []
        """The loops of the reductions that are being emitted, outermost first."""

    def emit(self, expr: Expr) -> ir.Value:
        if isinstance(expr, Reduce):
            self.prepare([expr])
            return self.known[expr]
        if isinstance(expr, Apply) and expr.name in (*EMITTERS, WORD_AT):
            return (emit_word_at if expr.name == WORD_AT else emit_dot)(self, expr)
        if self.unpacks and (value := unpacked(self, expr, self.unpacks == "table")):
            return value
        if isinstance(expr, Guard) and (mask := self._narrow_mask(expr.index)):
            return mask
        return super().emit(expr)

    def _narrow_mask(self, index: Index) -> ir.Value | None:
        """`index >= 0` in each lane, in 32 bits: a vector of indices takes two registers."""
        lane, i32 = lane_of(index.axes), builder.element_type("i32")
        stride = index.stride(lane) if lane else None
        if lane is None or stride is None or not is_static(stride):
            return None
        first = at_lane(index, lane, 0)
        offset, is_exact = constant_term(first.offset), self.repeats_last_lane
        if abs(offset) + abs(stride) * lane.extent >= _FAR or (is_exact and type(lane) is not Lane):
            return None
        near = (first - offset).clamp(-_FAR, _FAR)
        varying = builder.create("arith.index_cast", i32, [self.index(near)])
        wide = ir.VectorType.get([lane.extent], i32)
        least = (-offset - stride * np.arange(lane.extent)).astype(np.int32)
        limits = builder.create(
            "arith.constant", wide, value=ir.DenseElementsAttr.get(least, type=wide)
        )
        return builder.compare("arith.cmpi", scalar.SGE, self.broadcast(varying, lane), limits)

    def prepare(self, elements: Sequence[Expr]) -> None:
        """Do the work that `elements` can share: transposing loads, and reductions."""
        outer = outer_nodes(elements)
        self.read_transposed(n for n in outer if isinstance(n, Load) and n not in self.known)
        pending = [r for r in outer if isinstance(r, Reduce) and r not in self.known]
        horizontal = [r for r in pending if isinstance(r.over[0], Lane)]
        by_extents: dict[tuple[int, ...], list[Reduce]] = defaultdict(list)
        for reduction in pending:
            if reduction not in horizontal:
                by_extents[tuple(axis.extent for axis in reduction.over)].append(reduction)
        for group in by_extents.values():
            with self.location(group[0].origin):
                self._reduce_together(group)
        if horizontal:
            self.prepare(outer_reductions(part for r in horizontal for part in r.children))
        for reduction in horizontal:
            self.known[reduction] = self._reduce_lanes(reduction)

    def before_steps(
        self, over: Sequence[Axis], updates: Sequence[Expr], points: Sequence[AxisValues]
    ) -> None:
        """A hook at the top of each innermost loop, which does the `updates` at each of `points`.

        The axes `over` are bound by then. They include those of any reduction around it.
        """

    def _reduce_lanes(self, reduction: Reduce) -> ir.Value:
        assert reduction.combining and isinstance(reduction.over[0], Lane)
        combiner, term = reduction.combining
        name = combiner.removeprefix("arith.")
        attributes = {"kind": ir.Attribute.parse(f"#vector.kind<{_VECTOR_KINDS.get(name, name)}>")}
        if name in ("addf", "mulf"):
            attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<reassoc>")
        if name in ("maximumf", "minimumf"):
            # Ordering the two zeros is slow, and eager does not do it.
            attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<nsz>")
        operands = [self.vector(term, reduction.over[0]), self.value(reduction.inits[0])]
        if isinstance(lane := reduction.over[0], PartialLane):
            nothing = self.vector(identity(combiner, term.dtype), lane)
            operands[0] = builder.select(self.mask(lane), operands[0], nothing)
        with self.location(reduction.origin):
            return builder.create("vector.reduction", operands[1].type, operands, **attributes)

    def _reduce_together(self, group: list[Reduce]) -> None:
        over = tuple(Axis(axis.extent) for axis in group[0].over)
        inits: Values = []
        fold, firsts = Fold(over, [], [], [], []), []
        for reduction in group:
            renamed = {old: new.index for old, new in zip(reduction.over, over, strict=True)}
            slots = {
                Accumulator(slot, init.dtype): Accumulator(-next(self._slots), init.dtype)
                for slot, init in enumerate(reduction.inits)
            }
            lane = lane_of(reduction.axes)
            firsts.append(len(inits))
            inits += [self.vector(init, lane) for init in reduction.inits]
            fold.accumulators.extend(slots.values())
            fold.lanes.extend([lane] * len(slots))
            fold.is_sum.extend([summation.is_float_sum(reduction)] * len(slots))
            for update in reduction.updates:
                fold.updates.append(
                    scalar.replace_accumulators(scalar.rewrite(update, renamed), slots)
                )
        results = self._nest(fold, over, inits)
        self.known.update(zip(group, (results[first] for first in firsts), strict=True))

    def _nest(self, fold: Fold, over: tuple[Axis, ...], values: Values) -> Values:
        axis, inner = over[0], over[1:]
        zero, whole = ix.constant(0), ix.constant(axis.extent)
        if inner:
            terms = ix.extent(inner)
            return self._loop(
                fold, axis, zero, whole, values, lambda v: self._nest(fold, inner, v), terms
            )
        mask = _masked_range(fold, axis)
        unmasked_end, end, unmasked = mask or (whole, whole, fold)
        factor = min(self.unroll, axis.extent) if is_static(axis.extent) else self.unroll
        if outer_reductions(fold.updates):  # Only the innermost loop is unrolled.
            factor = 1
        counter = Axis(axis.extent // factor)
        points = [{axis: counter.index * factor + copy} for copy in range(factor)]

        def unrolled(carried: Values) -> Values:
            outer, self._around = self._around, [*self._around, *fold.over[:-1], counter]
            self.before_steps(self._around, unmasked.updates, points)
            carried, self._around = self.do_steps(unmasked, points, carried), outer
            return carried

        values = self._loop(fold, counter, zero, unmasked_end // factor, values, unrolled, factor)
        done = unmasked_end // factor * factor
        if mask or (factor > 1 and not is_static(axis.extent % factor)):
            return self._loop(fold, axis, done, end, values, lambda v: self.do_steps(fold, [{}], v))
        rest = [{axis: done + k} for k in range(axis.extent % factor)]
        return self.do_steps(fold, rest, values)

    def _loop(
        self,
        fold: Fold,
        axis: Axis,
        start: Index,
        end: Index,
        values: Values,
        step: Callable[[Values], Values],
        terms: Size = 0,
    ) -> Values:
        """Each `step` adds `terms` terms. With 0, the loop is known to be short."""
        one = self.index(ix.constant(1))

        def loop(first: ir.Value, last: ir.Value, carried: Values) -> Values:
            op = scf.ForOp(first, last, one, carried)
            with self.scope(op.body):
                self.known[axis] = op.induction_variable
                scf.yield_(step(list(op.inner_iter_args)))
            return list(op.results)

        would_spill = len(fold.accumulators) > _FEW_ACCUMULATORS * self.share_of_tile
        sizes = fold.block_sizes(axis.extent, terms, would_spill or self.sums_long_blocks)
        bounds = self.index(start), self.index(end)
        return summation.in_blocks(sizes, *bounds, values, fold.is_sum, loop)

    def do_steps(self, fold: Fold, points: Sequence[AxisValues], values: Values) -> Values:
        for point in points:
            updates = [with_fma(scalar.rewrite(update, point)) for update in fold.updates]
            # What was computed from the old accumulators must not be reused for the new.
            outer, self.known = self.known, dict(self.known)
            self.known.update(zip(fold.accumulators, values, strict=True))
            self.prepare(updates)
            values = [self.vector(*pair) for pair in zip(updates, fold.lanes, strict=True)]
            self.known = outer
        return values


def _masked_range(fold: Fold, axis: Axis) -> tuple[Index, Index, Fold] | None:
    """The part of a sum along `axis` that a causal mask leaves, if it has such a mask.

    Returns where the mask starts to hide terms from some accumulators, where it hides them from
    all, and the fold with no mask, which serves up to the first.
    """
    counts, bare = [], []
    for update, accumulator in zip(fold.updates, fold.accumulators, strict=True):
        if not isinstance(update, Apply) or update.operands[0] is not accumulator:
            return None
        parts = guarded(update.operands[-1])
        if (
            not parts
            or update.name != "arith.addf"
            or parts[2] is not identity(update.name, update.dtype)
        ):
            return None
        if parts[0].index.stride(axis) != -1 or lane_of(parts[0].axes):
            return None
        counts.append(parts[0].index + axis.index + 1)
        bare.append(scalar.binary(update.name, accumulator, parts[1], update.origin))
    if not ix.differ_by_numbers(counts):
        return None
    counts.sort(key=lambda count: count.offset)
    start, end = (count.clamp(0, axis.extent) for count in (counts[0], counts[-1]))
    return start, end, replace(fold, updates=bare)
