"""The one matcher for attention: two contractions with a softmax between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.contraction import Contraction, contraction_of
from mlirpipe.index_ir.expr import (
    CASTS,
    Apply,
    Constant,
    Expr,
    Guard,
    Load,
    Reduce,
    find,
    guarded,
    identity,
    outer_reductions,
    without_casts,
)
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.rows import shared_rows
from mlirpipe.index_ir.tensor import Computed, Tensor, storage_of
from mlirpipe.index_ir.views import with_inlined

Dim = dict[Computed, Axis]
"""One dim of attention, as the axis that stands for it in each tensor."""
Masked = tuple[Guard, float]
"""A causal mask's guard, and the value where that is false: minus infinity or zero."""

HIDDEN = Constant(-math.inf, "f32")
"""The score of a key that a mask hides."""
ORDERED_EQUAL = 1
"""The predicate of `arith.cmpf`."""
_UNORDERED_OR_NOT_EQUAL = 13


@dataclass(frozen=True)
class Attention:
    """`output = softmax(scores) @ values`, where `scores` come from `queries @ keys`."""

    scores: Computed
    softmax: tuple[Computed, ...]
    """The tensors between the two contractions, operands first. The last holds the weights."""
    output: Computed
    scoring: Contraction
    weighting: Contraction

    @property
    def tensors(self) -> list[Computed]:
        return [self.scores, *self.softmax, self.output]

    @cached_property
    def rows(self) -> list[Dim]:
        """The dims along which it can be computed piece by piece: batch, heads and queries."""
        return shared_rows(self.tensors)

    @cached_property
    def keys(self) -> list[Dim]:
        """The dims that the softmax runs along; none if the tensors do not agree on them."""
        found = []
        for tensor in self.tensors:
            own = [a for a in tensor.axes if all(a is not row[tensor] for row in self.rows)]
            reductions = outer_reductions([tensor.body])
            found.append(reductions[0].over if reductions and tensor is not self.scores else own)
        if len(found[0]) == 1:
            return [{self.scores: found[0][0]}]
        if len(set(map(len, found))) > 1:
            return []
        return [dict(zip(self.tensors, dim, strict=True)) for dim in zip(*found, strict=True)]

    @cached_property
    def mask(self) -> Guard | None:
        """A causal mask, in the axes of `weighting`: where it is false, the weight is zero.

        Only a mask that shows the first key to every row counts. A wholly hidden row is NaN.
        """
        product = self.weighting.reduction
        assert product.combining is not None
        found = masked(product.combining[1], self.tensors)
        if not found or found[1] != 0:
            return None
        first_key = {key: key.index * 0 for key in product.over}
        return found[0] if scalar.rewrite(found[0], first_key) is scalar.TRUE else None


def attention_of(tensors: Sequence[Computed]) -> Attention | None:
    """The attention that ends in the last contraction among `tensors`, which are operands first."""
    contractions = [(tensor, found) for tensor in tensors if (found := contraction_of(tensor))]
    if len(contractions) < 2:
        return None
    *earlier, (output, weighting) = contractions
    for scores, scoring in reversed(earlier):
        between = tensors[tensors.index(scores) + 1 : tensors.index(output)]
        for weights in between:
            needed = _feeding(weights, between) if weights in output.operands else set()
            softmax = tuple(tensor for tensor in between if tensor in needed)
            # A softmax takes at least a reduction, and a tensor that is normalised by it.
            if scores in needed and len(softmax) >= 2:
                return Attention(scores, softmax, output, scoring, weighting)
    return None


def _feeding(last: Computed, among: Sequence[Computed]) -> set[Tensor]:
    """`last`, and what it reads directly or through the tensors `among`."""
    found: set[Tensor] = {last}
    for tensor in reversed(among):
        if tensor in found:
            found.update(tensor.operands)
    return found


def masked(expr: Expr, tensors: Sequence[Computed] = ()) -> Masked | None:
    """What a causal mask makes of `expr`, looking through the loads of `tensors`."""
    if parts := guarded(expr):
        return (parts[0], parts[2].value) if parts[2].value in (0, -math.inf) else None
    if isinstance(expr, Load) and isinstance(expr.tensor, Computed) and expr.tensor in tensors:
        return masked(expr.tensor.at(expr.indices), tensors)
    if not isinstance(expr, Apply):
        return None
    operands = expr.operands
    if expr.name == "arith.mulf" and not masked(operands[0], tensors):
        operands = operands[::-1]
    found = masked(operands[0], tensors)
    if found is None or expr.name in CASTS:
        return found
    guard, value = found
    if value == 0:
        return found if expr.name in ("arith.mulf", "arith.divf") else None
    if expr.name == "math.exp":
        return guard, 0.0
    is_scaled = isinstance(operands[-1], Constant) and 0 < operands[-1].value < math.inf
    keeps = expr.name == "arith.subf" or (expr.name in ("arith.mulf", "arith.divf") and is_scaled)
    return found if keeps else None


def without_mask(score: Expr) -> Expr:
    """`score` where it is visible. A table of blocks in its mask is no reason to split an axis."""
    match score:
        case Apply("arith.select", (_, shown, Constant(value))) if value == -math.inf:
            return shown if find(shown, Reduce) else score
    return score


def visibility(score: Expr) -> Expr:
    """A condition, cheap as it needs no product, that is false only where `score` is -inf."""
    match score:
        case Apply("arith.select", (test, then, otherwise)) if not find(test, Reduce):
            if isinstance(otherwise, Constant) and otherwise.value == -math.inf:
                return scalar.both(test, visibility(then))
            if isinstance(then, Constant) and then.value == -math.inf:
                failed = scalar.apply("arith.xori", (test, scalar.TRUE), "i1")
                return scalar.both(failed, visibility(otherwise))
        case Apply("arith.addf", (left, right)):
            return scalar.both(visibility(left), visibility(right))
        case Apply("arith.extf" | "arith.truncf", (operand,)):
            return visibility(operand)
        case Apply("arith.mulf" | "arith.divf", (operand, Constant(scale))) if scale > 0:
            return visibility(operand)
        case Load():
            hidden = Constant(-math.inf, score.dtype)
            return scalar.apply("arith.cmpf", (score, hidden), "i1", _UNORDERED_OR_NOT_EQUAL)
    return scalar.TRUE


@dataclass(frozen=True)
class OnlineForm:
    """Attention as one expression that an online softmax can compute in a single pass:

    `weighted = sum(exp(score - row_max) / divisor * factor * value)` over the keys.
    """

    weighted: Reduce
    weight: Expr
    value: Expr
    divisor: Expr | None
    """What each weight is divided by. None if the division comes after the sum."""
    score: Expr
    """The product `dots` after scaling, masking and whatever else the model does to it."""
    dots: Reduce
    row_max: Reduce
    row_sum: Reduce
    factor: Expr | None
    """What each weight is multiplied by after the softmax, as under dropout."""

    def given(self, element: Expr, row_max: Expr, row_sum: Expr) -> Expr:
        """`element`, with a row's maximum and sum in place of their reductions."""
        element = scalar.replace(element, {self.row_sum: row_sum})
        return scalar.replace(element, {self.row_max: row_max})


def online_form(attention: Attention, body: Expr) -> OnlineForm | None:
    """The parts of `body`, in which `attention` is inlined. None for an unusual softmax."""
    keys = attention.weighting.reduction.over
    weighted = [found for found in outer_reductions([body]) if found.over == keys]
    term = _term(weighted[0], keys) if len(weighted) == 1 else None
    if not isinstance(term, Apply) or term.name != "arith.mulf":
        return None
    value, weight = sorted(term.operands, key=lambda factor: bool(find(factor, Reduce)))
    exponential, divisor, factor = _unguarded(without_casts(weight)), None, None
    match exponential:
        case Apply("arith.mulf", (scaled, other)) if not find(other, Reduce):
            exponential, factor = _unguarded(scaled), other
    match exponential:
        case Apply("arith.divf", (top, bottom)) if bottom.axes.isdisjoint(keys):
            exponential, divisor = _unguarded(top), bottom
    match exponential:
        case Apply("math.exp", (Apply("arith.subf", (score, shift)),), "f32"):
            pass
        case _:
            return None
    row_max = _reduction_of(shift, "arith.maximumf", score, keys)
    row_sum = _reduction_of(divisor or body, "arith.addf", exponential, keys)
    dots = find(score, Reduce)
    if not row_max or not row_sum or not _is_maximum_or_zero(shift, row_max):
        return None
    if [found.over for found in dots] != [attention.scoring.reduction.over] or find(value, Reduce):
        return None
    return OnlineForm(weighted[0], weight, value, divisor, score, dots[0], row_max, row_sum, factor)


def statistics_of(
    attention: Attention, form: OnlineForm, tensors: Sequence[Tensor]
) -> list[Computed] | None:
    """A kernel's other results, over the output's axes and with all stages inlined.

    None if one of them is more than a function of each row's maximum and sum.
    """
    found, nothing = [], scalar.zero("f32")
    for tensor in map(storage_of, tensors):
        if tensor not in attention.softmax:
            return None
        assert isinstance(tensor, Computed)
        axes = {row[tensor]: row[attention.output] for row in attention.rows}
        if set(tensor.axes) != axes.keys():
            return None
        own = [axes[axis] for axis in tensor.axes]
        moved = Computed(own, tensor.at([axis.index for axis in own]), tensor.origins)
        found.append(with_inlined(moved, attention.tensors))
    is_known = not any(find(form.given(each.body, nothing, nothing), Reduce) for each in found)
    return found if is_known else None


def _unguarded(expr: Expr) -> Expr:
    """`expr` inside any guards that only spell out the zero which a hidden score gives anyway."""
    match guarded(expr):
        case guard, value, Constant(0) if masked(value) == (guard, 0):
            return _unguarded(without_casts(value))
    return expr


def _term(reduction: Reduce, keys: tuple[Axis, ...]) -> Expr | None:
    """What `reduction` combines at `keys`, if it runs over that many."""
    if not reduction.combining or [a.extent for a in reduction.over] != [a.extent for a in keys]:
        return None
    at_keys = {old: new.index for old, new in zip(reduction.over, keys, strict=True)}
    return _unguarded(scalar.rewrite(reduction.combining[1], at_keys))


def _reduction_of(root: Expr, combiner: str, term: Expr, keys: tuple[Axis, ...]) -> Reduce | None:
    """The reduction in `root` of `term` over all the keys."""
    for reduction in outer_reductions([root]):
        is_plain = reduction.inits[0] is identity(combiner, "f32")
        is_alike = reduction.combining and reduction.combining[0] == combiner
        if is_plain and is_alike and _term(reduction, keys) is term:
            return reduction
    return None


def _is_maximum_or_zero(shift: Expr, row_max: Reduce) -> bool:
    """Whether `shift` is the row maximum, except perhaps where every key is hidden."""
    match shift:
        case Apply("arith.select", (Apply("arith.cmpf", compared, _, predicate), then, otherwise)):
            is_test = predicate == ORDERED_EQUAL and compared == (row_max, HIDDEN)
            return is_test and otherwise is row_max and then is scalar.zero("f32")
    return shift is row_max
