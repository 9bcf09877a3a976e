"""Scalar expressions. Equal ones are the same object, so sharing a value needs no search."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.caching import cached_property
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.mlir.locations import Origin
from mlirpipe.sizes import Symbolic

if TYPE_CHECKING:
    from mlirpipe.index_ir.tensor import Tensor

CHECK = "cf.assert"
"""`Apply(CHECK, (condition, value))` is `value`, and reports its detail if `condition` fails."""

CASTS = frozenset({"arith.extf", "arith.truncf", "arith.extsi", "arith.extui", "arith.trunci"})

COMBINERS = frozenset(
    f"arith.{name}"
    for names in (
        ("addf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf"),
        ("addi", "muli", "maxsi", "minsi", "maxui", "minui", "andi", "ori", "xori"),
    )
    for name in names
)
"""Ops whose reductions may run in any order."""


_known: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        # hex() tells 0.0 from -0.0, and makes NaN equal to itself.
        first = fields[0].hex() if isinstance(fields[0], float) else fields[0]
        key = (cls, first, fields[1:])
        found = _known.get(key)
        if found is None:
            found = _known[key] = super().__call__(*fields)
        return found


class Expr(metaclass=_Interned):
    if TYPE_CHECKING:

        @property
        def dtype(self) -> str: ...

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The loop variables that its value depends on."""
        return frozenset().union(*(child.axes for child in self.children))


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    value: int | float
    """Integers are signed, except that true is 1."""
    dtype: str


class _Indexed(Expr):
    if TYPE_CHECKING:

        @property
        def indices(self) -> tuple[Index, ...]: ...

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        return tuple(value for index in self.indices for value in index.data)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(index.axes for index in self.indices))


@dataclass(frozen=True, eq=False)
class Position(_Indexed):
    """An index used as a number."""

    index: Index
    dtype: str

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Guard(_Indexed):
    """Whether `index >= 0`: the edge of a pad, a concatenation or a causal mask."""

    index: Index
    dtype = "i1"

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Load(_Indexed):
    """One element of a tensor. The indices are always in range, even behind a false guard."""

    tensor: Tensor
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @cached_property
    def address(self) -> Index:
        """The element's row-major position."""
        return ix.linearize(self.indices, self.tensor.shape)


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """An op of the arith or math dialect. Build it with `scalar.apply`, which simplifies."""

    name: str
    operands: tuple[Expr, ...]
    dtype: str
    detail: int | str | None
    """The predicate of a comparison, or the message of a check."""
    origin: Origin

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Accumulator(Expr):
    """In the updates of a `Reduce`, the value so far of one of its slots."""

    slot: int
    dtype: str


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """The last value of slot 0, after all slots were updated at each point of `over`, in order."""

    over: tuple[Axis, ...]
    inits: tuple[Expr, ...]
    updates: tuple[Expr, ...]
    origin: Origin

    @property
    def dtype(self) -> str:
        return self.inits[0].dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.inits + self.updates

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(child.axes for child in self.children)).difference(self.over)

    @cached_property
    def combining(self) -> tuple[str, Expr] | None:
        """(combiner, term) when the update is `combiner(accumulator, term)`, in any order."""
        update = self.updates[0]
        if len(self.updates) > 1 or not isinstance(update, Apply) or update.name not in COMBINERS:
            return None
        terms = [part for part in update.operands if not isinstance(part, Accumulator)]
        if len(terms) != 1 or accumulators(terms[0]):
            return None
        return update.name, terms[0]


def reduce(combiner: str, over: Iterable[Axis], term: Expr, origin: Origin) -> Reduce:
    dtype = term.dtype
    update = Apply(combiner, (Accumulator(0, dtype), term), dtype, None, origin)
    return Reduce(tuple(over), (identity(combiner, dtype),), (update,), origin)


def identity(combiner: str, dtype: str) -> Constant:
    """The value that `combiner` leaves others unchanged with."""
    name = combiner.removeprefix("arith.")
    if dtype in dtypes.FLOATS:
        infinity = float("inf")
        floats = {"addf": 0.0, "mulf": 1.0, "maximumf": -infinity, "minimumf": infinity}
        return Constant(floats.get(name, float("nan")), dtype)
    least, most = dtypes.signed_range(dtype)
    value = {"muli": 1, "andi": -1, "minui": -1, "maxsi": least, "minsi": most}.get(name, 0)
    return Constant(value & 1 if dtype == "i1" else value, dtype)


def without_casts(expr: Expr) -> Expr:
    while isinstance(expr, Apply) and expr.name in CASTS:
        expr = expr.operands[0]
    return expr


def guarded(expr: Expr) -> tuple[Guard, Expr, Constant] | None:
    """The parts of `select(guard, value, constant)`, which is how a causal mask is written."""
    match expr:
        case Apply("arith.select", (Guard() as guard, value, Constant() as otherwise)):
            return guard, value, otherwise
    return None


def nodes(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Each distinct node under `roots`, operands first. Stays outside those `enter` refuses."""
    seen: dict[Expr, None] = {}

    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, has_operands_done = stack.pop()
        if node in seen:
            continue
        if has_operands_done or not node.children or not enter(node):
            seen[node] = None
        else:
            stack.append((node, True))
            stack.extend([(child, False) for child in node.children[::-1]])
    return list(seen)


def find(root: Expr, kind: type[Any]) -> list[Any]:
    return [node for node in nodes([root]) if isinstance(node, kind)]


def outer_nodes(roots: Iterable[Expr]) -> list[Expr]:
    """The nodes that are not inside a reduction."""
    return nodes(roots, enter=lambda node: not isinstance(node, Reduce))


def outer_reductions(roots: Iterable[Expr]) -> list[Reduce]:
    """The reductions that are not inside another."""
    return [node for node in outer_nodes(roots) if isinstance(node, Reduce)]


def accumulators(update: Expr) -> list[Accumulator]:
    """The accumulators that `update` reads, apart from those of the reductions inside it."""
    return [node for node in outer_nodes([update]) if isinstance(node, Accumulator)]


AxisValues = Mapping[Axis, Index]


def sizes_in(root: Expr) -> set[Symbolic]:
    """The run-time sizes in its indices and loops."""
    found: set[Symbolic] = set()
    for node in nodes([root]):
        if isinstance(node, _Indexed):
            found.update(*(index.sizes for index in node.indices))
        elif isinstance(node, Reduce):
            found.update(*(axis.index.sizes for axis in node.over))
    return found


def is_constant(root: Expr) -> bool:
    """Whether it is the same in every call: it depends on weights alone, and on no size."""
    return all(load.tensor.is_constant for load in find(root, Load)) and not sizes_in(root)
