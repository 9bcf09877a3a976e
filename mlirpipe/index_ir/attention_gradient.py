"""The matcher for a gradient of attention, with respect to its queries, its keys or its values.

Each is `sum(weight * value)` over the keys or over the queries. A weight is computed from one or
two short products and each query's log-sum-exp, so a block of weights needs no other block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attention import visibility
from mlirpipe.index_ir.contraction import factors
from mlirpipe.index_ir.expr import Apply, Expr, Reduce, find, outer_reductions, without_casts
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.index_ir.views import with_inlined
from mlirpipe.sizes import is_static, typical

WIDEST_HEAD = 256


@dataclass(frozen=True)
class Dot:
    """A product along a head: of queries and keys, or of the result's gradient and values."""

    reduction: Reduce
    held: Expr
    """The factor that belongs to a row of the gradient."""
    streamed: Expr
    """The factor that belongs to a term of the gradient's sum."""


@dataclass(frozen=True)
class AttentionGradient:
    result: Computed
    """The kernel's result, with all stages inlined."""
    total: Reduce
    weight: Expr
    value: Expr
    score: Expr
    """Where it is minus infinity, the weight is zero."""
    dots: tuple[Dot, ...]

    @cached_property
    def columns(self) -> list[Axis]:
        """The axes along a head."""
        return [axis for axis in self.result.axes if axis in self.value.axes - self.weight.axes]

    @cached_property
    def rows(self) -> list[Axis]:
        """The axes that share all that is streamed. The longest is last."""
        shared = self.value.axes.union(*(dot.streamed.axes for dot in self.dots))
        found = (axis for axis in self.result.axes if axis not in shared)
        return sorted(found, key=lambda axis: typical(axis.extent))

    @cached_property
    def batch(self) -> list[Axis]:
        return [axis for axis in self.result.axes if axis not in self.rows + self.columns]

    @cached_property
    def visible(self) -> Expr:
        """A condition with no product in it, which is false only where the weight is zero."""
        return visibility(self.score)


def attention_gradient_of(stages: Sequence[Computed]) -> AttentionGradient | None:
    """`stages` are the tensors with an element for each query and key, and then their reader."""
    if len({stage.size for stage in stages[:-1]}) != 1:
        return None
    if len(outer_reductions([stages[-1].body])) != 1:
        return None
    result = with_inlined(stages[-1], stages)
    total, *others = outer_reductions([result.body])
    if others or not (pair := _plain_factors(total)):
        return None
    value, weight = sorted(pair, key=lambda factor: bool(find(factor, Reduce)))
    dots = [_dot(each, total.over) for each in outer_reductions([weight])]
    if not (score := _score_behind(weight)) or find(value, Reduce) or None in dots:
        return None
    found = AttentionGradient(result, total, weight, value, score, tuple(filter(None, dots)))
    heads = [extent(found.columns), *(extent(dot.reduction.over) for dot in found.dots)]
    is_short = is_static(*heads) and max(heads) <= WIDEST_HEAD
    return found if is_short and found.rows and found.columns else None


def _plain_factors(reduction: Reduce) -> tuple[Expr, ...] | None:
    """The two sides of a sum of products that starts at zero, and has no mask."""
    if not factors(reduction) or reduction.inits[0] is not scalar.zero("f32"):
        return None
    match reduction.combining:
        case _, Apply("arith.mulf", operands):
            return operands
    return None


def _dot(reduction: Reduce, summed: tuple[Axis, ...]) -> Dot | None:
    pair = _plain_factors(reduction)
    if not pair or outer_reductions(pair):
        return None
    held, streamed = sorted(pair, key=lambda factor: not factor.axes.isdisjoint(summed))
    return Dot(reduction, held, streamed) if held.axes.isdisjoint(summed) else None


def _score_behind(weight: Expr) -> Expr | None:
    """The `score` of a weight that is a multiple of `exp(score - log_total)`."""
    match without_casts(weight):
        case Apply("math.exp", (Apply("arith.subf", (score, log_total)),)):
            return score if find(score, Reduce) and not find(log_total, Reduce) else None
        case Apply("arith.mulf", operands):
            return next(filter(None, map(_score_behind, operands)), None)
    return None
