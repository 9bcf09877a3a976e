"""A subgraph as a list of primitives, which is searched for repeats and then written as MLIR."""

import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlirpipe.import_.graph.layouts import Order
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg.primitives import Value, aten, dependencies
from mlirpipe.mlir.locations import Origin
from mlirpipe.sizes import Size, typical

_serials = itertools.count()
_NOWHERE = Origin()


@dataclass(eq=False, slots=True)
class Step:
    """One use of a primitive, or an argument if that has no op. Like ops share their primitives."""

    primitive: Value
    operands: tuple["Step", ...] = ()
    """What stands for each of the primitive's own operands."""
    origin: Origin = _NOWHERE
    weight: str | None = None
    """The name of an argument that is a weight."""
    serial: int = field(default_factory=_serials.__next__)

    @property
    def op(self) -> Callable[..., Any] | None:
        return self.primitive.op

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.primitive.shape

    @property
    def nbytes(self) -> int:
        """At typical sizes."""
        return math.prod(map(typical, self.shape)) * self.primitive.dtype.itemsize

    def then(self, op: Any, shape: Sequence[Size], origin: Origin, *args: Any) -> "Step":
        """A primitive that moves this step's elements."""
        value = Value(tuple(shape), self.primitive.dtype, op, (self.primitive, *args))
        return Step(value, (self,), origin)

    def stored_in(self, order: Order, origin: Origin) -> "Step":
        """Its elements with the dims in `order`, which may leave out those of size 1."""
        if order is None:
            return self
        if len(order) == len(self.shape):
            return self.then(aten.permute.default, [self.shape[d] for d in order], origin, [*order])
        kept = sorted(order)
        squeezed = self.then(linalg_ops.reshape, [self.shape[dim] for dim in kept], origin)
        return squeezed.stored_in(
            tuple(map(kept.index, order)) if kept != [*order] else None, origin
        )

    def read_from(self, order: Order, shape: Sequence[Size], origin: Origin) -> "Step":
        """Undoes `stored_in`, of a step that had this shape."""
        if order is None:
            return self
        inverse = tuple(map(order.index, sorted(order)))
        step = self.stored_in(inverse if sorted(order) != [*order] else None, origin)
        return step if len(order) == len(shape) else step.then(linalg_ops.reshape, shape, origin)


@dataclass(eq=False)
class Function:
    arguments: list[Step]
    results: list[Step]
    updates: dict[int, Step] = field(default_factory=dict)
    """By the position of a result, the argument whose memory it takes over."""
    scopes: Sequence[str] = ()
    """For a repeated one: those of its steps, each of which a call replaces with its own."""


@dataclass(eq=False)
class Call:
    """A call of a repeated function, in place of the steps that would compute `results`."""

    function: Function
    operands: list[tuple[Step, Order]]
    results: list[tuple[Step, Order]]
    """Like an operand, each is passed with its dims in that order."""
    scopes: Sequence[str]
    offsets: dict[int, int]
    """The values of the symbols that only the function has."""


def needed(results: Iterable[Step], given: Container[Step] = ()) -> list[Step]:
    """`results` and what they are computed from, back to those `given`, operands first."""
    return dependencies(results, lambda step: () if step in given else step.operands)


class Kinds:
    """Numbers steps, so that those which do the same at the same line get the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._primitives: dict[tuple[Value, int | None], int] = {}

    def of(self, step: Step, but_argument: int | None = None) -> int:
        value = step.primitive
        if (key := (value, but_argument)) not in self._primitives:
            args = [_spelt(arg) for n, arg in enumerate(value.args) if n != but_argument]
            # As text, 1, 1.0 and True differ, and NaN equals itself.
            self._primitives[key] = self._number((value.op, value.shape, value.dtype, repr(args)))
        return self._number((self._primitives[key], step.origin[1:]))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _spelt(arg: Any) -> Any:
    if isinstance(arg, list):
        return list(map(_spelt, arg))
    return ... if isinstance(arg, Value) else arg


def structure_of(
    steps: Sequence[Step], kind_of: Callable[[Step], Hashable], arguments: Container[Step]
) -> tuple[Hashable, dict[Step, int], list[str]]:
    """A key that is equal for steps that differ only in scopes, and each step's number in it.

    Also returns the scopes, in an order that equal keys share.
    """
    numbers = {step: number for number, step in enumerate(steps)}
    scopes: dict[str, int] = {}
    key = tuple(
        (step.shape, step.primitive.dtype, step.weight is None)
        if step in arguments
        else (
            kind_of(step),
            scopes.setdefault(step.origin.scope or "", len(scopes)),
            *map(numbers.__getitem__, step.operands),
        )
        for step in steps
    )
    return key, numbers, list(scopes)
