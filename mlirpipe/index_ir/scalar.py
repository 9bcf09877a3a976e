"""Builds and rewrites expressions, folding whatever is exact: constants and index arithmetic."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import (
    CHECK,
    Accumulator,
    Apply,
    AxisValues,
    Constant,
    Expr,
    Guard,
    Load,
    Position,
    Reduce,
    outer_reductions,
)
from mlirpipe.index_ir.index import Index
from mlirpipe.mlir.locations import Origin
from mlirpipe.sizes import Size, is_static

TRUE, FALSE = Constant(1, "i1"), Constant(0, "i1")
_NOWHERE = Origin()

# The predicates of arith.cmpi.
EQ, NE, SLT, SLE, SGT, SGE, ULT, ULE, UGT, UGE = range(10)


def zero(dtype: str) -> Constant:
    return Constant(0.0 if dtype in dtypes.FLOATS else 0, dtype)


def position(index: Index, dtype: str = "i64") -> Expr:
    if not index.terms and is_static(index.offset):
        return Constant(index.offset, dtype)
    atom = index.as_atom
    if isinstance(atom, ix.Datum) and dtype == "i64":
        return atom.value
    return Position(index, dtype)


def as_index(value: Expr) -> Index:
    """An i64 as an index."""
    known = _known_index(value)
    return ix.datum(value) if known is None else known


def guard(index: Index) -> Expr:
    low, high = index.bounds
    return TRUE if low >= 0 else FALSE if high < 0 else Guard(index)


def inside(index: Index, extent: Size) -> Expr:
    return both(guard(index), guard(index * -1 + (extent - 1)))


def both(left: Expr, right: Expr) -> Expr:
    return apply("arith.andi", (left, right), "i1")


def select(condition: Expr, then: Expr, otherwise: Expr, origin: Origin = _NOWHERE) -> Expr:
    return apply("arith.select", (condition, then, otherwise), then.dtype, origin=origin)


def binary(name: str, left: Expr, right: Expr, origin: Origin) -> Expr:
    return apply(name, (left, right), left.dtype, origin=origin)


def apply(
    name: str,
    operands: tuple[Expr, ...],
    dtype: str,
    detail: int | str | None = None,
    origin: Origin = _NOWHERE,
) -> Expr:
    folded = _fold_logic(name, operands, dtype) or _fold_float(name, operands, dtype)
    if folded is None and not any(_known_index(part) is None for part in operands):
        folded = _fold_integer(name, [as_index(part) for part in operands], dtype, detail)
    return folded or Apply(name, operands, dtype, detail, origin)


def _known_index(value: Expr) -> Index | None:
    if isinstance(value, Position):
        return value.index
    if isinstance(value, Constant) and isinstance(value.value, int) and value.dtype != "i1":
        return ix.constant(value.value)
    return None


def _fold_logic(name: str, operands: tuple[Expr, ...], dtype: str) -> Expr | None:
    first = operands[0]
    if name == "arith.select" and (isinstance(first, Constant) or operands[1] is operands[2]):
        return operands[2] if first is FALSE else operands[1]
    if name == CHECK and first is TRUE:
        return operands[1]
    if dtype != "i1" or name not in ("arith.andi", "arith.ori", "arith.xori"):
        return None
    for one, other in (operands, operands[::-1]):
        if one is (TRUE if name == "arith.andi" else FALSE):
            return other
        if isinstance(one, Constant) and name != "arith.xori":
            return one
        if one is TRUE and isinstance(other, Guard):
            return guard(other.index * -1 - 1)
    return None


def _fold_float(name: str, operands: tuple[Expr, ...], dtype: str) -> Expr | None:
    first = operands[0]
    if isinstance(first, Constant) and dtype in ("f32", "f64") and first.dtype != "i1":
        small_integer = name == "arith.sitofp" and abs(first.value) < 2**53
        if small_integer or name in ("arith.truncf", "arith.extf"):
            return Constant(dtypes.round_float(float(first.value), dtype), dtype)
    if name == "arith.extf" and isinstance(first, Apply) and first.name == "arith.select":
        test, *choices = first.operands
        if dtype in ("f32", "f64") and all(isinstance(each, Constant) for each in choices):
            then, otherwise = (apply(name, (each,), dtype) for each in choices)
            return select(test, then, otherwise, first.origin)
    if name == "arith.mulf":
        one = Constant(1.0, dtype)
        return operands[1] if first is one else first if operands[1] is one else None
    return None


def _fold_integer(
    name: str, operands: list[Index], dtype: str, predicate: int | str | None
) -> Expr | None:
    if name == "arith.cmpi":
        assert isinstance(predicate, int)
        return _compare(predicate, *operands)
    result = index_arithmetic(name, operands) if dtype not in dtypes.FLOATS else None
    if result is None or dtype == "i1":
        return None
    least, most = dtypes.signed_range(dtype)
    low, high = result.bounds
    fits = least <= low and high <= most if is_static(low, high) else result.magnitude <= most
    return position(result, dtype) if fits else None


def index_arithmetic(name: str, operands: list[Index]) -> Index | None:
    """An integer op as index arithmetic, if it is that."""
    left, right = operands[0], operands[-1]
    if name in ("arith.muli", "arith.maxsi", "arith.minsi") and not left.terms:
        left, right = right, left
    number = None if right.terms else right.offset
    natural, divides = left.bounds[0] >= 0, number is not None and number > 0
    match name.removeprefix("arith."):
        case "extsi" | "trunci":
            return left
        case "addi":
            return left + right
        case "subi":
            return left - right
        case "muli" if number is not None:
            return left * number
        case "maxsi" if number is not None:
            return left.at_least(number)
        case "minsi" if number is not None:
            return left.at_most(number)
        case "floordivsi" if divides:
            return left // number
        case "ceildivsi" if divides:
            return (left + number - 1) // number
        case "ceildivui" if natural and divides:
            return (left + number - 1) // number
        case "divsi" | "divui" if natural and divides:
            return left // number
        case "remsi" | "remui" if natural and divides:
            return left % number
    return None


def _compare(predicate: int, left: Index, right: Index) -> Expr | None:
    if predicate >= ULT:
        if not (left.bounds[0] >= 0 and right.bounds[0] >= 0):
            return None
        predicate += SLT - ULT
    gap = left - right
    if gap.magnitude >= ix.HIGHEST:
        return None
    if predicate == EQ:
        return inside(gap, 1)
    if predicate == NE:
        return apply("arith.ori", (guard(gap - 1), guard(gap * -1 - 1)), "i1")
    return guard({SLT: gap * -1 - 1, SLE: gap * -1, SGT: gap - 1, SGE: gap}[predicate])


def rewrite(
    root: Expr, values: AxisValues, change: Callable[[Expr], Expr | None] | None = None
) -> Expr:
    """`root` with axes replaced by `values`. `change` sees each node after its operands."""
    return _Rewriter(values, change, {}).visit(root)


@dataclass
class _Rewriter:
    values: AxisValues
    change: Callable[[Expr], Expr | None] | None
    done: dict[Expr, Expr]

    def visit(self, node: Expr) -> Expr:
        if self.change is None and node.axes.isdisjoint(self.values):
            return node
        if node not in self.done:
            new = self._rebuild(node)
            self.done[node] = (self.change and self.change(new)) or new
        return self.done[node]

    def _index(self, old: Index) -> Index:
        return old.substitute(self.values, lambda value: as_index(self.visit(value)))

    def _rebuild(self, node: Expr) -> Expr:
        match node:
            case Apply("arith.select", (Guard() as test, then, otherwise)) if (
                self.change is None and isinstance(known := self.visit(test), Constant)
            ):
                return self.visit(then if known is TRUE else otherwise)
            case Apply(name, operands, dtype, detail, origin):
                changed = tuple(map(self.visit, operands))
                return node if changed == operands else apply(name, changed, dtype, detail, origin)
            case Load(tensor, indices):
                return Load(tensor, tuple(map(self._index, indices)))
            case Position(old, dtype):
                return position(self._index(old), dtype)
            case Guard(old):
                return guard(self._index(old))
            case Reduce(over, inits, updates, origin):
                inits, updates = (tuple(map(self.visit, parts)) for parts in (inits, updates))
                return Reduce(over, inits, updates, origin)
        return node


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """`root` with some nodes replaced."""
    return _Rewriter({}, lambda _: None, dict(replacements)).visit(root)


def replace_accumulators(update: Expr, replacements: Mapping[Accumulator, Expr]) -> Expr:
    """Leaves the accumulators of the reductions inside `update` alone."""
    changes: dict[Expr, Expr] = {inner: inner for inner in outer_reductions([update])}
    changes.update(replacements.items())
    return replace(update, changes)


def reindex_reduction(reduction: Reduce, over: tuple[ix.Axis, ...], values: AxisValues) -> Reduce:
    """The same reduction over other axes, of which `values` gives the old ones."""
    updates = tuple(rewrite(update, values) for update in reduction.updates)
    return Reduce(over, reduction.inits, updates, reduction.origin)
