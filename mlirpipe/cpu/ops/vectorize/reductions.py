"""Rewrites reductions into the forms that run well in registers."""

import itertools

import numpy as np

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.emitter import Lane, PartialLane, lane_of
from mlirpipe.index_ir.expr import (
    Accumulator,
    Apply,
    Constant,
    Expr,
    Load,
    Reduce,
    identity,
    reduce,
)
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Literal
from mlirpipe.sizes import is_static, largest


def with_fma(update: Expr) -> Expr:
    """`sum + a * b` with one rounding, which the order-free meaning of a sum allows."""
    if isinstance(update, Apply) and update.name == "arith.addf" and update.dtype in ("f32", "f64"):
        for total, term in (update.operands, update.operands[::-1]):
            if isinstance(term, Apply) and term.name == "arith.mulf":
                return Apply("math.fma", (*term.operands, total), term.dtype, None, term.origin)
    return update


def unrolled(element: Expr, longest: int) -> Expr:
    """`element` with its short reductions unrolled, so that neighbours can share their loads."""

    def unroll(node: Expr) -> Expr | None:
        if isinstance(node, Reduce) and node.combining and _is_short(node, longest):
            return _unrolled_sum(node, *node.combining)
        return None

    return scalar.rewrite(element, {}, unroll)


def _is_short(reduction: Reduce, longest: int) -> bool:
    return is_static(extent(reduction.over)) and extent(reduction.over) <= longest


def _unrolled_sum(reduction: Reduce, combiner: str, term: Expr) -> Expr:
    is_bare = reduction.inits[0] is identity(combiner, reduction.dtype)
    total = None if is_bare and combiner != "arith.addf" else reduction.inits[0]
    table, other = _table_factor(term) if combiner == "arith.addf" else (None, term)
    if table and is_bare:
        total = None
    for point in itertools.product(*(range(axis.extent) for axis in reduction.over)):
        values = dict(zip(reduction.over, map(ix.constant, point), strict=True))
        weight = table and _looked_up(scalar.rewrite(table, values))
        if isinstance(weight, Constant) and weight.value == 0:
            continue
        value = scalar.rewrite(other, values)
        if weight:
            value = scalar.binary("arith.mulf", weight, value, reduction.origin)
        total = (
            with_fma(scalar.binary(combiner, total, value, reduction.origin)) if total else value
        )
    return total or reduction.inits[0]


def _table_factor(term: Expr) -> tuple[Load | None, Expr]:
    """Splits off a factor from a table that a schedule made, whose zeros mean "no term"."""
    if isinstance(term, Apply) and term.name == "arith.mulf":
        first, second = term.operands
        if isinstance(first, Load) and isinstance(first.tensor, Literal):
            return first, second
    return None, term


def _looked_up(load: Expr) -> Expr:
    assert isinstance(load, Load) and isinstance(load.tensor, Literal)
    if load.axes:
        return load
    return Constant(float(np.asarray(load.tensor.elements).flat[load.address.offset]), load.dtype)


def _largest_magnitude(reduction: Reduce) -> Reduce | None:
    """`max(abs(x))` on the bits, which keep their order, with NaN last, and compare faster."""
    is_bare = reduction.inits[0] is identity("arith.maximumf", "f32")
    match reduction.combining:
        case ("arith.maximumf", Apply("math.absf") as term) if (
            is_bare and extent(reduction.over) > 0
        ):
            bits = scalar.apply("arith.bitcast", (term,), "i32")
            return reduce("arith.maxui", reduction.over, bits, reduction.origin)
    return None


def across_lanes(reduction: Reduce, lanes: dict[int, Lane], width: int, copies: int) -> Expr:
    """The reduction with its last axis dealt to `copies` vectors of `width`, then combined.

    The loop takes `copies` whole vectors a step. Whole vectors that are left follow it, and then
    one narrower vector. Vectors of one width are combined pairwise, and then across their lanes.
    """
    if reduction.combining is None or lane_of(reduction.axes) or reduction.over[-1].extent == 1:
        return reduction
    if as_integers := _largest_magnitude(reduction):
        return scalar.apply(
            "arith.bitcast", (across_lanes(as_integers, lanes, width, copies),), "f32"
        )
    (combiner, term), origin = reduction.combining, reduction.origin
    *outer, last = reduction.over

    def partial(start: ix.Index, lane: Lane, over: list[Axis]) -> Expr:
        piece = scalar.rewrite(term, {last: start + lane.index})
        over = [axis for axis in over if axis.extent != 1]
        return reduce(combiner, over, piece, origin) if over else piece

    # Of a run-time length, the last vector is masked, even if that leaves all its lanes.
    length = last.extent if is_static(last.extent % width) else largest(0, last.extent - 1)
    step, tail = Axis(length // (width * copies)), length // width * width
    starts = range(0, width * copies if step.extent != 0 else 0, width)
    whole = [
        partial(step.index * (width * copies) + s, lanes[width], [*outer, step]) for s in starts
    ]
    done = step.extent * width * copies
    if is_static(tail - done):
        left = range(0, tail - done, width)
        whole += [partial(ix.constant(done + s), lanes[width], outer) for s in left]
    else:
        single = Axis((tail - done) // width)
        whole.append(partial(single.index * width + done, lanes[width], [*outer, single]))
    groups = [(lanes[width], whole)] if whole else []
    if (rest := last.extent - tail) != 0:
        lane = lanes[rest] if is_static(rest) else PartialLane(width, last=ix.constant(rest - 1))
        groups.append((lane, [partial(ix.constant(tail), lane, outer)]))
    total = reduction.inits[0]
    for lane, parts in groups:
        while len(parts) > 1:
            parts = [*parts[2:], scalar.binary(combiner, parts[0], parts[1], origin)]
        update = scalar.binary(combiner, Accumulator(0, total.dtype), parts[0], origin)
        alone = scalar.binary(combiner, total, parts[0], origin)
        total = Reduce((lane,), (total,), (update,), origin) if lane.extent > 1 else alone
    return total
