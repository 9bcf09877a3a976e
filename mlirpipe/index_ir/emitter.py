"""Turns expressions into arith and math ops, on scalars or on vectors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from torch_mlir import ir

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import CHECK, Apply, Constant, Expr, Guard, Load, Position
from mlirpipe.index_ir.index import Atom, Axis, Index
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create
from mlirpipe.mlir.locations import Origin
from mlirpipe.sizes import Size, constant_term, is_multiple, largest


class Lane(Axis):
    """An axis that runs across the lanes of a vector. What depends on it becomes a vector."""


@dataclass(frozen=True, eq=False)
class PartialLane(Lane):
    """The lanes of a vector that is filled only up to `last`. Those beyond repeat that one."""

    last: Index = field(kw_only=True)


def lane_of(axes: frozenset[Axis]) -> Lane | None:
    return next((axis for axis in axes if isinstance(axis, Lane)), None)


class Emitter(SizeEmitter):
    """Emits each expression once per scope. A subclass says how a load is done."""

    def __init__(self) -> None:
        self.known: dict[object, ir.Value] = {}
        """The value of each axis, index and expression so far. Callers bind axes here."""
        self.steps: dict[Axis, int] = {}
        """For an axis whose value in `known` counts in steps greater than 1, that step."""
        self._locations: dict[Origin, ir.Location] = {}

    def load(self, load: Load) -> ir.Value:
        raise NotImplementedError

    @contextmanager
    def scope(self, block: ir.Block) -> Iterator[None]:
        """Emit into a nested block, whose values are forgotten at its end."""
        outer, self.known = self.known, dict(self.known)
        try:
            with ir.InsertionPoint(block):
                yield
        finally:
            self.known = outer

    def location(self, origin: Origin) -> ir.Location:
        if origin == Origin():
            return ir.Location.current
        if origin not in self._locations:
            self._locations[origin] = origin.location()
        return self._locations[origin]

    def value(self, expr: Expr) -> ir.Value:
        found = self.known.get(expr)
        if found is None:
            found = self.known[expr] = self.emit(expr)
        return found

    def vector(self, expr: Expr, lane: Lane | None) -> ir.Value:
        """The value of `expr`, in every lane if it is the same in all."""
        return self.broadcast(self.value(expr), lane)

    def broadcast(self, value: ir.Value, lane: Lane | None) -> ir.Value:
        if lane is None or isinstance(value.type, ir.VectorType):
            return value
        key = (value, lane.extent)
        if key not in self.known:
            wide = ir.VectorType.get([lane.extent], value.type)
            self.known[key] = create("vector.broadcast", wide, [value])
        return self.known[key]

    def emit(self, expr: Expr) -> ir.Value:
        match expr:
            case Constant(value, dtype):
                return builder.constant(builder.element_type(dtype), value)
            case Position(index, dtype):
                position = self.index(index)
                return create("arith.index_cast", builder.like(position.type, dtype), [position])
            case Guard(index):
                return builder.compare("arith.cmpi", scalar.SGE, self.index(index), 0)
            case Load():
                return self.load(expr)
            case Apply():
                with self.location(expr.origin):
                    return self.apply(expr)
        raise AssertionError(f"{type(expr).__name__} must be bound before it is used")

    def apply(self, expr: Apply) -> ir.Value:
        lane = lane_of(expr.axes) or self._lane_of_operands(expr)
        if expr.name == CHECK:
            self._check(self.value(expr.operands[0]), str(expr.detail))
            return self.vector(expr.operands[1], lane)
        operands = [self.vector(operand, lane) for operand in expr.operands]
        result = builder.like(operands[-1].type, expr.dtype)
        if isinstance(expr.detail, int):
            predicate = builder.integer_attribute(expr.detail)
            return create(expr.name, result, operands, predicate=predicate)
        return create(expr.name, result, operands)

    def _lane_of_operands(self, expr: Apply) -> Lane | None:
        """A lane for an op on vectors that depends on no lane axis, such as an accumulator's."""
        types = (self.value(operand).type for operand in expr.operands)
        wide = next((kind for kind in types if isinstance(kind, ir.VectorType)), None)
        return None if wide is None else Lane(wide.shape[0])

    def _check(self, condition: ir.Value, message: str) -> None:
        if isinstance(condition.type, ir.VectorType):
            kind = ir.Attribute.parse("#vector.kind<and>")
            condition = create(
                "vector.reduction", condition.type.element_type, [condition], kind=kind
            )
        ir.Operation.create(CHECK, [], [condition], {"msg": ir.StringAttr.get(message)})

    def index(self, index: Index) -> ir.Value:
        """An `index`, or a vector of them if it depends on a lane."""
        found = self.known.get(index)
        if found is None:
            found = self.known[index] = self._sum(index)
        return found

    def _sum(self, index: Index) -> ir.Value:
        if not index.terms:
            return self.size(index.offset)
        # A number is added last, where it costs nothing as part of an address.
        if offset := constant_term(index.offset) or index.offset:
            return self._with_size("arith.addi", self.index(index - offset), offset)
        # Adding the newest axis last lets outer loops share the rest of the sum.
        last = max(index.terms, key=self._age)
        if len(index.terms) == 1:
            return self._term(last, index.terms[last])
        term, lane = Index({last: index.terms[last]}, 0), lane_of(index.axes)
        rest = self.broadcast(self.index(index - term), lane)
        return builder.binary("arith.addi", rest, self.broadcast(self.index(term), lane))

    def _with_size(self, name: str, value: ir.Value, size: Size) -> ir.Value:
        if isinstance(size, int):
            return builder.binary(name, value, size)
        lane = Lane(value.type.shape[0]) if isinstance(value.type, ir.VectorType) else None
        return builder.binary(name, value, self.broadcast(self.size(size), lane))

    def _age(self, atom: Atom) -> tuple[int, str]:
        return max(map(self.depth, ix.atom_axes(atom)), default=-1), type(atom).__name__

    def depth(self, axis: Axis) -> int:
        """A rank for `axis`, which is greater for inner loops."""
        return ix.HIGHEST if isinstance(axis, Lane) else axis.serial

    def _term(self, atom: Atom, coefficient: Size) -> ir.Value:
        if isinstance(atom, Axis) and not isinstance(atom, Lane):
            value, step = self.known[atom], self.steps.get(atom, 1)
            if not is_multiple(coefficient, step):
                value, step = builder.binary("arith.divui", value, step), 1
            coefficient //= step
        else:
            value = self._atom(atom) if coefficient == 1 else self.index(Index({atom: 1}, 0))
        return value if coefficient == 1 else self._with_size("arith.muli", value, coefficient)

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Axis):
            wide = ir.VectorType.get([atom.extent], builder.element_type("i64"))
            steps = ir.DenseElementsAttr.get(np.arange(atom.extent, dtype=np.int64), type=wide)
            lanes = _to_index(create("arith.constant", wide, value=steps))
            if isinstance(atom, PartialLane):
                last = self.broadcast(self.index(atom.last.at_least(0)), atom)
                return builder.binary("arith.minsi", lanes, last)
            return lanes
        if isinstance(atom, ix.Datum):
            return _to_index(self.value(atom.value))
        operand, least = self.index(atom.operand), atom.operand.bounds[0]
        if isinstance(atom, ix.Clamp):
            return self._clamped(operand, atom)
        divisor = largest(1, atom.divisor)  # An empty tensor must not make a division trap.
        if isinstance(atom, ix.Quotient):
            name = "arith.divui" if least >= 0 else "arith.floordivsi"
            return self._with_size(name, operand, divisor)
        if least >= 0:
            return self._with_size("arith.remui", operand, divisor)
        quotient = self._with_size("arith.floordivsi", operand, divisor)
        below = self._with_size("arith.muli", quotient, divisor)
        return builder.binary("arith.subi", operand, below)

    def _clamped(self, value: ir.Value, clamp: ix.Clamp) -> ir.Value:
        least, most = clamp.operand.bounds
        if not (least >= clamp.low or clamp.low == ix.LOWEST):
            value = self._with_size("arith.maxsi", value, clamp.low)
        if not (most <= clamp.high or clamp.high == ix.HIGHEST):
            value = self._with_size("arith.minsi", value, clamp.high)
        return value


def _to_index(value: ir.Value) -> ir.Value:
    return create("arith.index_cast", builder.like(value.type, "index"), [value])
