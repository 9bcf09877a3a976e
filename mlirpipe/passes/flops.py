"""Counts of arithmetic and of memory traffic."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLinalg import get_indexing_maps

from mlirpipe.errors import InputError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import repeats
from mlirpipe.index_ir.shapes import as_sizes, loop_bounds
from mlirpipe.mlir.builder import name_of
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.diagnostics import remark
from mlirpipe.mlir.locations import Origin, origin_of, origins
from mlirpipe.passes.forming.unknown_sizes import LenientReader
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import (
    Size,
    Symbolic,
    largest,
    parse,
    smallest,
    symbol,
    symbols_in,
    value_of,
)

FLOPS = "mlirpipe.flops"
DECLARED = "mlirpipe.declared"

Count = Size | None
"""None when unknown. Only a loop's sum that is no polynomial needs sympy, which is slow to load."""
Root: TypeAlias = ir.Module | ir.Operation | ir.OpView

_ARITHMETIC_DIALECTS = {"arith", "math", "complex"}
_FREE_DIALECTS = {
    *("affine", "bufferization", "builtin", "cf", "func", "index", "linalg", "memref"),
    *("ml_program", "scf", "shape", "tensor", "transform", "ub", "vector"),
}
_FREE_ARITHMETIC = {
    *("constant", "select", "bitcast", "index_cast", "index_castui", "convertf", "create", "re"),
    *("im", "extf", "extsi", "extui", "truncf", "trunci", "sitofp", "uitofp", "fptosi", "fptoui"),
}
# Flops for each element of the first operand.
_PER_ELEMENT = {
    "math.fma": 2,
    "vector.fma": 2,
    "vector.reduction": 1,
    "vector.multi_reduction": 1,
    "vector.scan": 1,
    "linalg.softmax": 5,  # maximum, subtract, exp, sum, divide
}
_RUN_ONCE = {"scf.execute_region", "scf.reduce", "memref.alloca_scope", "vector.mask"}
_LONGEST_SUM = 1024


def count_flops(root: Root) -> Count:
    """The flops of a module or of one op: an int, a sympy expression, or None when unknown.

    A multiply-add is 2 and any other arithmetic or math op is 1. Casts, selects, index arithmetic
    and data movement are free. A module counts the functions that nothing in it calls.
    """
    counter = _Counter()
    count = counter.count(_operation(root))
    if count is None or isinstance(count, int):
        return count
    import sympy

    names = {
        symbol(number)._sympy_(): sympy.Symbol(name, integer=True, nonnegative=True)
        for number, name in counter.sizes.names.items()
    }
    return sympy.sympify(count).xreplace(names)


def flops_of(op: ir.Operation) -> Count:
    """The count that `mlirpipe-count-flops` wrote on `op`, if it is an int or a polynomial."""
    attribute = op.attributes.get(FLOPS)
    if isinstance(attribute, ir.StringAttr):
        with contextlib.suppress(InputError):
            return parse(attribute.value)
    return attribute.value if isinstance(attribute, ir.IntegerAttr) else None


def flops_by_origin(function: ir.Operation) -> dict[Origin, tuple[str, Count]]:
    """For each origin of ops that compute, the name of the last of them and the flops of all."""
    totals: dict[Origin, tuple[str, Count]] = {}
    counter, later_calls = _Counter(), dict[ir.Operation, list[_Part]]()
    for op in _ops(function):
        callee = counter.callee_of(op) if op.name == "func.call" else None
        if callee is None or attrs.REPEATED not in callee.attributes:
            parts = counter.parts([op])
        else:
            if (inside := later_calls.get(callee)) is None:
                inside, once = _Counter().parts(_ops(callee)), repeats.alike_in_all_calls(callee)
                later_calls[callee] = [part for part in inside if part.op not in once]
            rename, sizes = repeats.renaming_in(callee, op), counter.sizes.passed(op, callee)
            parts = [_Part(p.op, rename(p.origin), value_of(p.flops, sizes)) for p in inside]
        for each, place, flops in parts:
            totals[place] = each.name, _total([totals.get(place, ("", 0))[1], flops])
    return totals


def reduced_flops(kernel: ir.Operation) -> tuple[Size, ...]:
    """For each origin of a kernel that has been counted, the flops of its reductions."""
    flops = dict.fromkeys(origins(kernel.location), 0)
    for op in _ops(kernel):
        if attrs.PART_OF in op.attributes and (place := origin_of(op)) in flops:
            flops[place] += flops_of(op) or 0
    return tuple(flops.values())


def count_bytes(root: Root) -> Size:
    """The least traffic of an op, a function or a module: each tensor read or written once."""
    op, sizes = _operation(root), LenientReader()
    if op.name == "builtin.module":
        return sum(count_bytes(function) for function in _entry_points(op))
    values = [*op.operands, *op.results]
    if op.name == "func.func":
        returned = [value for exit in walk(op, "func.return") for value in exit.operands]
        values = [*body(op).arguments, *returned] if returned or _has_body(op) else []
    elif op.name.startswith("linalg.") and len(op.results):
        values = list(op.operands)  # The inits stand for the results.
    tensors = [value for value in dict.fromkeys(values) if isinstance(value.type, ir.ShapedType)]
    return sum(math.prod(sizes.extents(v)) * _element_bytes(v.type.element_type) for v in tensors)


@register_pass("mlirpipe-count-flops")
@dataclass(frozen=True)
class CountFlops:
    """Set `mlirpipe.flops` on functions and on the ops that compute.

    A multiply-add is 2 and any other arithmetic or math op is 1. Casts, selects, index arithmetic
    and data movement are free, and so is dequantising a factor of a sum of products.

    A count that depends on run-time sizes is a string such as `"2*s0"`, or `"2*arg0_dim0"` before
    they have symbols. An external function counts the `mlirpipe.flops` that it or its call
    declares, as does any op that also has the unit attribute `mlirpipe.declared`. An unknown count
    is left unset, and a remark names the op that is the cause.
    """

    def run(self, root: ir.OpView) -> None:
        counter = _Counter(annotate=True)
        for function in walk(root, "func.func"):
            counter.count(function)
        counter.count(root.operation)


class _Part(NamedTuple):
    op: ir.Operation
    origin: Origin
    flops: Count


class _Counter:
    def __init__(self, annotate: bool = False) -> None:
        self._annotate = annotate
        self._functions: dict[ir.Operation, Count] = {}
        self.sizes = LenientReader()
        self._unfinished: set[ir.Operation] = set()
        self._symbols: dict[ir.Operation, dict[str, ir.Operation]] = {}
        self._size_values: set[ir.Value] = set()
        self._payload_depth = 0

    def count(self, op: ir.Operation) -> Count:
        name = op.name
        if name == "func.func":
            return self._function(op)
        if name == "builtin.module":
            others = [each for each in _ops(op) if each.name != "func.func"]
            return _total(self.count(each) for each in (*_entry_points(op), *others))
        if DECLARED in op.attributes:
            return self._declared(op)
        for result in () if self._payload_depth else op.results:
            self.sizes.extents(result)  # In order, since a model's chain is deeper than the stack.
        flops = self._computed(op, name)
        is_linalg = name.startswith("linalg.") and (len(op.regions) or flops != 0)
        if not self._payload_depth and (flops != 0 or is_linalg or name == "func.call"):
            self._record(op, flops)
        return flops

    def parts(self, ops: Iterable[ir.Operation]) -> list[_Part]:
        """Those of `ops` that compute. A count that needs sizes with no symbols is unknown."""
        found = []
        for op in ops:
            if (count := self.count(op)) != 0:
                is_known = self.sizes.names.keys().isdisjoint(symbols_in(count))
                is_plain = is_known and isinstance(count, int | Symbolic)
                found.append(_Part(op, origin_of(op), count if is_plain else None))
        return found

    def _computed(self, op: ir.Operation, name: str) -> Count:
        dialect, _, mnemonic = name.partition(".")
        if name in _PER_ELEMENT:
            return _PER_ELEMENT[name] * self._elements(op.operands[0])
        if dialect in _ARITHMETIC_DIALECTS:
            if self._computes_a_size(op) or mnemonic in _FREE_ARITHMETIC:
                return 0
            return self._elements(op.results[0])
        if dialect == "linalg" and len(op.regions):
            return self._for_each_point(op)
        if name == "func.call":
            return self._call(op)
        if name in ("scf.for", "scf.parallel", "scf.forall", "affine.for"):
            return self._loop(op)
        if name in ("vector.contract", "vector.outerproduct"):
            return _vector_product(op, self.sizes)
        if name in ("tensor.generate", "tensor.pad"):
            return self._generated(op)
        if dialect == "transform":
            return 0
        if dialect not in _FREE_DIALECTS or name == "func.call_indirect" or "winograd" in name:
            return self._unknown(op, "mlirpipe has no rule for it")
        return self._branches(op) if len(op.regions) else 0

    def _elements(self, value: ir.Value) -> Size:
        return math.prod(self.sizes.extents(value))

    def _computes_a_size(self, op: ir.Operation) -> bool:
        """Index arithmetic, including what Torch-MLIR does on sizes that it has cast to i64."""
        operands = list(op.operands)
        if not operands or isinstance(operands[0].type, ir.FloatType):
            return False
        if self._payload_depth:
            return _is_index(operands[0].type)
        variables = [value for value in operands if not _is_constant(value)] or operands
        if not all(value in self._size_values or _is_index(value.type) for value in variables):
            return False
        if isinstance(op.results[0].type, ir.IntegerType):
            self._size_values.update(op.results)
        return True

    def _function(self, function: ir.Operation) -> Count:
        if function in self._functions:
            return self._functions[function]
        if DECLARED in function.attributes or not _has_body(function):
            return self._declared(function) if FLOPS in function.attributes else None
        self._unfinished.add(function)
        outer_depth, self._payload_depth = self._payload_depth, 0
        flops = self._region(function, 0)
        self._payload_depth = outer_depth
        self._unfinished.remove(function)
        self._record(function, flops)
        self._functions[function] = flops
        return flops

    def _region(self, op: ir.Operation, index: int) -> Count:
        blocks = op.regions[index].blocks
        flops = _total(self.count(each.operation) for block in blocks for each in block)
        if len(blocks) > 1 and flops not in (0, None):
            return self._unknown(op, "it has branches between blocks")
        return flops

    def _payload(self, op: ir.Operation) -> Count:
        """The flops for one element. The scalar ops that do them are not annotated."""
        self._payload_depth += 1
        flops = self._region(op, 0)
        self._payload_depth -= 1
        return flops

    def _for_each_point(self, op: ir.Operation) -> Count:
        flops = self._payload(op)
        if flops in (0, None):
            return flops
        maps = [attribute.value for attribute in get_indexing_maps(op)]
        if _sums_products_of_bytes(op):
            flops = 2
        return flops * _points(maps, op.operands, self.sizes)

    def _generated(self, op: ir.Operation) -> Count:
        flops = self._payload(op)
        if flops in (0, None):
            return flops
        copied = self._elements(op.operands[0]) if op.name == "tensor.pad" else 0
        return flops * (self._elements(op.results[0]) - copied)

    def _call(self, call: ir.Operation) -> Count:
        name, callee = call.attributes["callee"].value, self.callee_of(call)
        if callee in self._unfinished:
            return self._unknown(call, f"'@{name}' is recursive")
        if callee is None or not (_has_body(callee) or FLOPS in callee.attributes):
            if FLOPS in call.attributes:
                return self._declared(call)
            return self._unknown(call, f"'@{name}' is external and declares no '{FLOPS}'")
        flops = self._function(callee)
        if flops is None or isinstance(flops, int):
            return flops
        actual = dict(enumerate(self.sizes.passed(call, callee)))
        for number in self.sizes.arguments.keys() & symbols_in(flops):
            argument, dim = self.sizes.arguments[number]
            given = call.operands[argument.arg_number]
            actual[number] = (
                self.sizes.number(given) if dim is None else self.sizes.size(given, dim).offset
            )
        return _substituted(flops, actual)

    def callee_of(self, call: ir.Operation) -> ir.Operation | None:
        op = call
        while op.name != "builtin.module" and op.parent is not None:
            op = op.parent.operation
        if op not in self._symbols:
            functions = [each for each in _ops(op) if each.name == "func.func"]
            self._symbols[op] = {name_of(function): function for function in functions}
        return self._symbols[op].get(call.attributes["callee"].value)

    def _loop(self, loop: ir.Operation) -> Count:
        ranges = []
        for variable, *bounds in zip(
            body(loop).arguments, *_bounds(loop, self.sizes), strict=False
        ):
            lower, upper, step = bounds
            trip = self.sizes.unknown(variable)  # Like every symbol, it counts from 1.
            self.sizes.bind(variable, lower + (trip - 1) * step)
            ranges.append((trip, upper - lower, step))
        flops = self._region(loop, 0)
        if flops in (0, None):
            return flops
        for trip, span, step in reversed(ranges):
            if step == 0:
                return self._unknown(loop, "its step is zero")
            flops = _sum_over(flops, trip, ceil_div(span, step))
        return flops

    def _branches(self, op: ir.Operation) -> Count:
        counts = [self._region(op, index) for index in range(len(op.regions))]
        if None in counts or op.name in _RUN_ONCE or not any(count != 0 for count in counts):
            return _total(counts)
        if op.name in ("scf.if", "affine.if", "scf.index_switch") and len(set(counts)) == 1:
            return counts[0]
        return self._unknown(op, "how often its body runs is only known at run time")

    def _declared(self, op: ir.Operation) -> Count:
        declared = op.attributes[FLOPS] if FLOPS in op.attributes else None  # noqa: SIM401
        if isinstance(declared, ir.IntegerAttr) and declared.value >= 0:
            return int(declared.value)
        if isinstance(declared, ir.StringAttr) and isinstance(count := flops_of(op), Symbolic):
            return count
        return self._unknown(op, f"its '{FLOPS}' is not a non-negative integer")

    def _unknown(self, op: ir.Operation, reason: str) -> Count:
        if self._annotate:
            remark(op, f"the flop count of '{op.name}' is unknown: {reason}")
        return None

    def _record(self, op: ir.Operation, flops: Count) -> None:
        if not self._annotate:
            return
        if isinstance(flops, int) and flops < 2**63:
            op.attributes[FLOPS] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), flops)
        elif flops is not None:
            op.attributes[FLOPS] = ir.StringAttr.get(self.sizes.spelled(flops))
        elif FLOPS in op.attributes:
            del op.attributes[FLOPS]


def _operation(root: Root) -> ir.Operation:
    if not isinstance(root, Root):
        raise InputError(f"expected an ir.Module or one of its ops, but got {type(root).__name__}")
    return root.operation


def _ops(op: ir.Operation) -> list[ir.Operation]:
    return [each.operation for each in body(op)]


def _has_body(function: ir.Operation) -> bool:
    return len(function.regions[0].blocks) > 0


def _entry_points(module: ir.Operation) -> list[ir.Operation]:
    """The functions that nothing else calls, or all public ones if they call each other."""
    functions = [op for op in _ops(module) if op.name == "func.func" and _has_body(op)]
    called = {
        call.attributes["callee"].value
        for function in (functions if len(functions) > 1 else [])
        for call in walk(function, "func.call")
        if call.attributes["callee"].value != name_of(function)
    }
    uncalled = [function for function in functions if name_of(function) not in called]
    return uncalled or functions


def _total(counts: Iterable[Count]) -> Count:
    every: list[Size] = list(counts)  # All are counted, so that each unknown op gets its remark.
    return None if any(count is None for count in every) else sum(every)


def _is_constant(value: ir.Value) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant"


def _is_index(kind: ir.Type) -> bool:
    return isinstance(getattr(kind, "element_type", kind), ir.IndexType)


def _element_bytes(kind: ir.Type) -> int:
    if isinstance(kind, ir.ComplexType):
        return 2 * _element_bytes(kind.element_type)
    if isinstance(kind, ir.VectorType):
        return math.prod(kind.shape) * _element_bytes(kind.element_type)
    return ceil_div(getattr(kind, "width", 64), 8)


def _points(maps: list[ir.AffineMap], operands: Iterable[ir.Value], sizes: LenientReader) -> Size:
    """The size of the iteration space. A static size wins over a dynamic one for the same loop."""
    extents: dict[int, Size] = {}
    dynamic: dict[int, tuple[ir.Value, int]] = {}
    for affine_map, operand in zip(maps, operands, strict=False):
        shape = getattr(operand.type, "shape", ())
        for dim, result in enumerate(affine_map.results):
            if not isinstance(result, ir.AffineDimExpr):
                continue
            if shape[dim] >= 0:
                extents[result.position] = shape[dim]
            else:
                dynamic.setdefault(result.position, (operand, dim))
    unsized = [
        sizes.extents(value)[dim] for loop, (value, dim) in dynamic.items() if loop not in extents
    ]
    return math.prod([*extents.values(), *unsized])


def _vector_product(op: ir.Operation, sizes: LenientReader) -> Size:
    if op.name == "vector.outerproduct":
        return (len(op.operands) - 1) * math.prod(op.results[0].type.shape)
    maps = [attribute.value for attribute in op.attributes["indexing_maps"]]
    return 2 * _points(maps, op.operands, sizes)


def _bounds(loop: ir.Operation, sizes: LenientReader) -> tuple[list[Size], ...]:
    """The lower bounds, upper bounds and steps of a loop's variables."""
    view = loop.opview
    if loop.name == "affine.for":
        lower = sizes.applied(view.lowerBoundMap.value, view.lowerBoundOperands)
        upper = sizes.applied(view.upperBoundMap.value, view.upperBoundOperands)
        return [largest(*lower)], [smallest(*upper)], [view.step.value]
    if loop.name in ("scf.for", "scf.forall"):
        return tuple(map(as_sizes, loop_bounds(sizes, loop)))
    return tuple([*map(sizes.number, b)] for b in (view.lowerBound, view.upperBound, view.step))


def _sum_over(flops: Size, trip: Symbolic, trips: Size) -> Size:
    """The sum for `trip` from 1 to `trips`."""
    trips, (number,) = max(trips, 0) if isinstance(trips, int) else trips, symbols_in(trip)
    if number not in symbols_in(flops):
        return flops * trips
    # The body depends on the loop's variable: a ragged last tile, or a triangular loop.
    if isinstance(trips, int) and trips <= _LONGEST_SUM:
        return sum(_substituted(flops, {number: each + 1}) for each in range(trips))
    import sympy

    total = sympy.Sum(flops, (trip._sympy_(), 1, trips))
    return _substituted(total.doit(), {}) if total.function.is_polynomial(trip._sympy_()) else total


def _substituted(count: Size, values: dict[int, Size]) -> Size:
    if isinstance(count, int | Symbolic):
        return value_of(count, {n: values.get(n, symbol(n)) for n in symbols_in(count)})
    count = count.subs({symbol(n)._sympy_(): size for n, size in values.items()}, simultaneous=True)
    return int(count.doit()) if count.is_number else count


def _sums_products_of_bytes(op: ir.Operation) -> bool:
    """Whether `op` is a quantised contraction. Dequantising its factors counts as a free cast."""
    *ops, terminator = body(op).operations
    *inputs, total = body(op).arguments
    if len(ops) < 2 or list(terminator.operands) != list(ops[-1].results):
        return False
    is_sum = ops[-1].name in ("arith.addf", "arith.addi") and total in list(ops[-1].operands)
    makers = {getattr(operand.owner, "name", "") for operand in ops[-1].operands}
    has_bytes = any(str(value.type) == "i8" for value in inputs)
    return is_sum and has_bytes and not makers.isdisjoint(("arith.mulf", "arith.muli"))
