"""Turns expressions into arith and math ops, on scalars or on vectors."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np
from torch_mlir import ir

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import CHECK, Apply, Constant, Expr, Guard, Load, Position
from mlirpipe.index_ir.index import Atom, Axis, Index
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create
from mlirpipe.mlir.locations import Origin


class Lane(Axis):
    """An axis that runs across the lanes of a vector. What depends on it becomes a vector."""


def lane_of(axes: frozenset[Axis]) -> Lane | None:
    return next((axis for axis in axes if isinstance(axis, Lane)), None)


class Emitter:
    """Emits each expression once per scope. A subclass says how a load is done."""

    def __init__(self) -> None:
        self.known: dict[Hashable, ir.Value] = {}
        """The value of each axis, index and expression so far. Callers bind axes here."""
        self.steps: dict[Axis, int] = {}
        """For an axis that is bound to a multiple of itself, the factor."""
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
        """An accumulator can be a vector although it names no axis."""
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
            return builder.index_constant(index.offset)
        if index.offset:
            return builder.binary("arith.addi", self.index(index - index.offset), index.offset)
        # Adding the newest axis last lets outer loops share the rest of the sum.
        last = max(index.terms, key=self._age)
        if len(index.terms) == 1:
            return self._term(last, index.terms[last])
        term, lane = Index({last: index.terms[last]}, 0), lane_of(index.axes)
        rest = self.broadcast(self.index(index - term), lane)
        return builder.binary("arith.addi", rest, self.broadcast(self.index(term), lane))

    def _age(self, atom: Atom) -> tuple[int, str]:
        return max(map(self.depth, ix.atom_axes(atom)), default=-1), type(atom).__name__

    def depth(self, axis: Axis) -> int:
        """Greater for the axes of inner loops."""
        return ix.HIGHEST if isinstance(axis, Lane) else axis.serial

    def _term(self, atom: Atom, coefficient: int) -> ir.Value:
        if isinstance(atom, Axis) and not isinstance(atom, Lane):
            value, step = self.known[atom], self.steps.get(atom, 1)
            if coefficient % step:
                value, step = builder.binary("arith.divui", value, step), 1
            coefficient //= step
        else:
            value = self._atom(atom) if coefficient == 1 else self.index(Index({atom: 1}, 0))
        return value if coefficient == 1 else builder.binary("arith.muli", value, coefficient)

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Axis):
            wide = ir.VectorType.get([atom.extent], builder.element_type("i64"))
            steps = ir.DenseElementsAttr.get(np.arange(atom.extent, dtype=np.int64), type=wide)
            return _to_index(create("arith.constant", wide, value=steps))
        if isinstance(atom, ix.Datum):
            return _to_index(self.value(atom.value))
        operand, (least, most) = self.index(atom.operand), atom.operand.bounds
        if isinstance(atom, ix.Clamp):
            if least < atom.low:
                operand = builder.binary("arith.maxsi", operand, atom.low)
            return (
                builder.binary("arith.minsi", operand, atom.high) if most > atom.high else operand
            )
        if isinstance(atom, ix.Quotient):
            name = "arith.divui" if least >= 0 else "arith.floordivsi"
            return builder.binary(name, operand, atom.divisor)
        if least >= 0:
            return builder.binary("arith.remui", operand, atom.divisor)
        quotient = builder.binary("arith.floordivsi", operand, atom.divisor)
        below = builder.binary("arith.muli", quotient, atom.divisor)
        return builder.binary("arith.subi", operand, below)


def _to_index(value: ir.Value) -> ir.Value:
    return create("arith.index_cast", builder.like(value.type, "index"), [value])
