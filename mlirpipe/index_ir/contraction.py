"""Recognises a sum of products: a matmul, a convolution, or either half of attention."""

from dataclasses import dataclass, replace

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import (
    Apply,
    Expr,
    Load,
    Reduce,
    find,
    guarded,
    is_constant,
    outer_reductions,
    without_casts,
)
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.quantized import scaled_byte, unsigned_byte
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.sizes import Size

_MULTIPLY_FOR = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}


@dataclass(frozen=True)
class Factor:
    """One side of the product: a load, or any expression of loads, such as a scaled integer."""

    element: Expr
    load: Load
    """The load with the most axes, whose layout decides how the factor is best read."""

    @property
    def narrow(self) -> Expr:
        """The element before it is widened for the product, as a packed copy should hold it."""
        return without_casts(self.element)

    @property
    def is_load(self) -> bool:
        return self.narrow is self.load

    @property
    def is_byte(self) -> bool:
        """Whether it is a byte in a form that dot instructions take."""
        return bool(unsigned_byte(self.element) or scaled_byte(self.element))

    @property
    def is_constant(self) -> bool:
        return is_constant(self.element)

    @property
    def can_be_packed_once(self) -> bool:
        """Whether it is a constant, or one of several that each call chooses from."""
        return self.is_constant or for_every_choice(self.element) is not None

    @property
    def axes(self) -> frozenset[Axis]:
        return self.element.axes

    @property
    def dtype(self) -> str:
        return self.narrow.dtype

    @property
    def tensor(self) -> Tensor:
        return self.load.tensor

    @property
    def address(self) -> Index:
        return self.load.address


@dataclass(frozen=True)
class Contraction:
    """`sum(lhs * rhs)` at each point of `axes`. The rhs is the weight, if there is one."""

    axes: tuple[Axis, ...]
    reduction: Reduce
    lhs: Factor
    rhs: Factor

    @classmethod
    def of(cls, axes: tuple[Axis, ...], reduction: Reduce) -> "Contraction | None":
        """`reduction` if it is any sum of products, with its factors in their written order."""
        pair = factors(reduction)
        return pair and cls(axes, reduction, *pair)

    @property
    def rows(self) -> tuple[Axis, ...]:
        """M: the axes of the lhs alone."""
        return tuple(axis for axis in self.axes if axis in self.lhs.axes - self.rhs.axes)

    @property
    def columns(self) -> tuple[Axis, ...]:
        """N: the axes of the rhs alone."""
        return tuple(axis for axis in self.axes if axis in self.rhs.axes - self.lhs.axes)

    @property
    def batch(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in self.rows + self.columns)

    @property
    def k(self) -> Size:
        return extent(self.reduction.over)

    @property
    def is_windowed(self) -> bool:
        """Whether it is a convolution with a window wider than one element."""
        return has_window(self.lhs.load, self.reduction)

    @property
    def reuses_operands(self) -> bool:
        """Whether an element serves several results, so that tiling pays.

        A sum such as `((x - mean) * weight).sum(-1)` reads its largest operand once, as a norm
        does. So a computed factor counts only if it is a weight, or both factors are reused.
        """
        if self.lhs.axes == self.rhs.axes:
            return False
        sides = (self.lhs, self.rhs)
        is_plain = all(s.is_load or s.can_be_packed_once or s.is_byte for s in sides)
        return is_plain or bool(self.rows and self.columns)

    def transposed(self) -> "Contraction":
        return replace(self, lhs=self.rhs, rhs=self.lhs)

    def along_last_axis(self) -> "Contraction | None":
        """The contraction turned so that its rhs varies along the result's contiguous axis.

        If both factors do, as in a depthwise convolution, the rhs is the one that is reused.
        """
        for turned in (self, self.transposed()) if self.axes else ():
            lhs, rhs = turned.lhs.axes, turned.rhs.axes
            if self.axes[-1] in rhs and (self.axes[-1] not in lhs or lhs - rhs):
                return turned
        return None


def factors(reduction: Reduce) -> tuple[Factor, Factor] | None:
    """The two sides of a sum of products, under a causal mask or not."""
    combiner, term = reduction.combining or ("", reduction)
    term = (guarded(term) or (None, term))[1]
    if not isinstance(term, Apply) or term.name != _MULTIPLY_FOR.get(combiner):
        return None
    left, right = map(_factor, term.operands)
    return (left, right) if left and right else None


def for_every_choice(weight: Expr) -> tuple[Expr, Axis, Index] | None:
    """If data picks `weight` from a constant stack, as of experts: any one, its axis, the pick."""
    loads = [load for load in find(weight, Load) if load.tensor.is_constant and load.children]
    parts = [_split_at_choice(load) for load in loads]
    picks = {part and part[:2] for part in parts}
    if len(picks) != 1 or not (pick := picks.pop()):
        return None
    choice, axis = pick[0], Axis(pick[1])
    changes: dict[Expr, Expr] = {
        load: load.tensor.load_flat(axis.index * (load.tensor.size // axis.extent) + part[2])
        for load, part in zip(loads, parts, strict=True)
        if part
    }
    each = scalar.replace(weight, changes)
    is_stack = is_constant(each) and each.axes.isdisjoint(choice.axes)
    return (each, axis, choice) if is_stack else None


def _split_at_choice(load: Load) -> tuple[Index, int, Index] | None:
    """If data picks one of a tensor's equal parts: that pick, their count, and the place inside."""
    picks = {a: step for a, step in load.address.terms.items() if Index({a: 1}, 0).data}
    if len(picks) != 1:
        return None
    ((atom, step),) = picks.items()
    inside = load.address - (choice := Index({atom: 1}, 0)) * step
    is_within = step > 1 and inside.bounds[0] >= 0 and inside.bounds[1] < step
    is_whole = is_within and load.tensor.size % step == 0
    return (choice, int(load.tensor.size // step), inside) if is_whole else None


def _factor(element: Expr) -> Factor | None:
    # Loads come after those that their indices read, and of equals the last is taken.
    load = max(reversed(find(element, Load)), key=lambda load: len(load.axes), default=None)
    return load and Factor(element, load)


def contraction_of(tensor: Computed, arguments_are_weights: bool = False) -> Contraction | None:
    """The contraction that `tensor` is computed from; the first, if it has several."""
    reduction = next(iter(outer_reductions([tensor.body])), None)
    found = Contraction.of(tensor.axes, reduction) if reduction else None
    if found is None or not found.reuses_operands:
        return None

    def rhs_is_a_weight(turned: Contraction) -> tuple[bool, ...]:
        is_image = has_window(turned.rhs.load, turned.reduction)
        is_given = arguments_are_weights and type(turned.rhs.tensor) is Tensor
        owns_last_axis = bool(tensor.axes) and tensor.axes[-1] in turned.columns
        return not is_image, turned.rhs.can_be_packed_once, is_given, owns_last_axis

    return max(found, found.transposed(), key=rhs_is_a_weight)


def contractions_along_last_axis(tensor: Computed) -> list[Contraction]:
    """Each contraction of `tensor` whose rhs can be read a vector at a time, and so be packed."""
    found = (Contraction.of(tensor.axes, each) for each in outer_reductions([tensor.body]))
    reusing = (each for each in found if each and each.reuses_operands)
    return [turned for each in reusing if (turned := each.along_last_axis())]


def has_window(load: Load, reduction: Reduce) -> bool:
    """Whether neighbouring results read overlapping parts of the tensor."""
    for index in load.indices:
        for part in (index, *(a.operand for a in index.atoms() if isinstance(a, ix.Clamp))):
            steps = {axis: c for axis, c in part.terms.items() if isinstance(axis, Axis)}
            span = sum(c * (axis.extent - 1) for axis, c in steps.items() if axis in reduction.over)
            if any(0 < c <= span for axis, c in steps.items() if axis not in reduction.over):
                return True
    return False
