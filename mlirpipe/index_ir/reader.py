"""Reads SSA values as tensors and scalar expressions."""

import functools
from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.dialects import linalg

from mlirpipe import sizes
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, shapes, symbols, tensor_ops
from mlirpipe.index_ir.attributes import UnreadableError, affine_index, dtype_of
from mlirpipe.index_ir.expr import CHECK, Accumulator, Constant, Expr, Reduce, accumulators
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.mlir.context import body
from mlirpipe.mlir.locations import Origin, origins
from mlirpipe.sizes import Size, is_static

# Dropping these keeps the strict meaning of the op, which is always allowed.
_HINTS = frozenset({"fastmath", "overflowFlags", "isExact", "nonNeg", "predicate"})
_WITH_WRITTEN_BODY = ("linalg.generic", "linalg.map", "linalg.reduce")


class Reader:
    """Reads each value once, on demand."""

    def __init__(self) -> None:
        self.shapes: dict[ir.Value, list[Index]] = {}
        self.equal: list[tuple[Size, Size]] = []
        """Pairs of sizes that valid IR needs to be equal, and that are not provably so."""
        self.natural: list[Size] = []
        """Sizes that valid IR needs to be at least 0, and that are not provably so."""
        self.tensors: dict[ir.Value, Tensor] = {}
        self.scalars: dict[ir.Value, Expr] = {}
        self._origins: dict[ir.Attribute, list[Origin]] = {}
        self._loop_indices: Sequence[Index] = ()

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self.tensors:
            self.read(self._definition(value))
        return self.tensors[value]

    def scalar(self, value: ir.Value) -> Expr:
        if value not in self.scalars:
            self.read(self._definition(value))
        return self.scalars[value]

    def index(self, value: ir.Value) -> Index:
        return scalar.as_index(self.scalar(value))

    def bind_sizes(self, function: ir.Operation, values: Sequence[Size] | None = None) -> None:
        """Learn the symbols of `function`, or their `values`, and the shapes of its arguments."""
        arguments = symbols.size_arguments(function)
        values = list(map(sizes.symbol, range(len(arguments)))) if values is None else values
        for argument, value in zip(arguments, values, strict=True):
            self.scalars[argument] = scalar.position(ix.constant(value))
        for argument, marks in symbols.data_arguments(function):
            if attrs.SHAPE in marks:
                shape = symbols.marked_shape(argument.type, marks)
                if max(sizes.symbols_in(*shape), default=-1) >= len(values):
                    raise UnreadableError(f"{shape} has a symbol that no argument is marked with")
                self.shapes[argument] = [ix.constant(sizes.value_of(n, values)) for n in shape]

    def size(self, value: ir.Value, dim: int) -> Index:
        if value not in self.shapes:
            self.shapes[value] = [
                ix.constant(size) if size >= 0 else shapes.inferred_size(self, value, d)
                for d, size in enumerate(value.type.shape)
            ]
        return self.shapes[value][dim]

    def shape(self, value: ir.Value) -> list[Size]:
        declared = attrs.declared_shape(value.type)
        if min(declared, default=0) >= 0:
            return declared
        shape = shapes.as_sizes([self.size(value, dim) for dim in range(len(declared))])
        self.natural += [size for size in shape if not size >= 0]
        return shape

    def agree(self, one: Size, other: Size) -> None:
        if one != other:
            self.equal.append((one, other))

    def within(self, tensor: Tensor, indices: Sequence[Index]) -> list[Index]:
        """The indices of an access that valid IR keeps in range, made safe for invalid IR too.

        Where that depends on run-time sizes, it is up to the caller to pass valid ones.
        """
        safe = []
        for index, extent in zip(indices, tensor.shape, strict=True):
            margins = [index.bounds[0], extent - 1 - index.bounds[1]]
            if index.data or is_static(*index.bounds, extent):
                safe.append(index.clamp(0, sizes.largest(0, extent - 1)))
            else:
                self.natural += [margin for margin in margins if not margin >= 0]
                safe.append(index)
        return safe

    def origins(self, op: ir.Operation) -> list[Origin]:
        key = op.location.attr  # Equal locations do not hash alike, but their attributes do.
        if key not in self._origins:
            self._origins[key] = origins(op.location)
        return self._origins[key]

    def read(self, op: ir.Operation) -> None:
        """Record what the results of `op` are."""
        name = op.name
        on_tensors = len(op.results) == 1 and isinstance(op.result.type, ir.RankedTensorType)
        if on_tensors and shapes.is_only_a_shape(op.result):
            return
        if name in tensor_ops.READERS and on_tensors:
            self.tensors[op.result] = tensor_ops.READERS[name](self, op)
        elif name.startswith("linalg.") and len(op.regions) == 1 and len(op.results) > 0:
            self.tensors.update(zip(op.results, self.structured(op), strict=True))
        elif len(op.results) == 1 and len(op.regions) == 0 and not on_tensors:
            self.scalars[op.result] = self._read_scalar(op, Origin())
        else:
            raise UnreadableError("this op is not supported")

    def yielded(self, block: ir.Block, arguments: Sequence[Expr], origin: Origin) -> list[Expr]:
        """What a region yields for these arguments, under its checks."""
        self.scalars.update(zip(block.arguments, arguments, strict=False))
        *ops, terminator = (op.operation for op in block.operations)
        checks = []
        # The body of a named op is not printed, so the parser makes up its locations.
        is_implied = block.owner.operation.name.startswith("linalg.") and (
            block.owner.operation.name not in _WITH_WRITTEN_BODY
        )
        for op in ops:
            if op.name == CHECK:
                checks.append((self.scalar(op.operands[0]), op.attributes["msg"].value))
            elif len(op.results) == 1 and len(op.regions) == 0:
                self.scalars[op.result] = self._read_scalar(op, origin, is_implied)
            else:
                raise UnreadableError(f"{op.name} is not supported inside a linalg op")
        values = [self.scalar(value) for value in terminator.operands]
        for condition, message in checks:
            values = [scalar.apply(CHECK, (condition, v), v.dtype, message, origin) for v in values]
        return values

    def _definition(self, value: ir.Value) -> ir.Operation:
        if isinstance(value.owner, ir.Block):
            raise UnreadableError("a value that a loop carries is not supported")
        return value.owner.operation

    def _read_scalar(self, op: ir.Operation, outer: Origin, is_implied: bool = False) -> Expr:
        name, dtype = op.name, dtype_of(op.result.type)
        if name == "arith.constant":
            return attrs.constant_of(op.attributes["value"], dtype)
        if name == "linalg.index":
            return scalar.position(self._loop_indices[op.attributes["dim"].value])
        # Outside a linalg op, a buffer could change between its load and the use of the value.
        if name == "tensor.extract" or (
            name == "memref.load" and op.parent.name == "linalg.generic"
        ):
            source, indices = self.tensor(op.operands[0]), map(self.index, op.operands[1:])
            trusted = attrs.IN_BOUNDS in op.attributes
            return source.load(indices if trusted else tensor_ops.clamped(source, list(indices)))
        if name in ("tensor.dim", "memref.dim"):
            dim = self.index(op.operands[1])
            if dim.terms or dim.offset not in range(op.operands[0].type.rank):
                raise UnreadableError(f"{name} needs a constant dim that its operand has")
            return scalar.position(self.size(op.operands[0], dim.offset))
        if name in ("affine.apply", "affine.min", "affine.max"):
            return scalar.position(self._read_affine(op))
        if not name.startswith(("arith.", "math.")) or not _HINTS.issuperset(op.attributes):
            raise UnreadableError(f"{name} is not supported")
        operands = tuple(map(self.scalar, op.operands))
        if name.startswith("arith.index_cast"):
            return _cast_index(operands[0], dtype, signed=not name.endswith("ui"))
        if isinstance(op.result.type, ir.IndexType):
            index = scalar.index_arithmetic(name, list(map(scalar.as_index, operands)))
            if index is not None and index.magnitude <= -ix.LOWEST:
                return scalar.position(index)
        predicate = op.attributes["predicate"].value if name.startswith("arith.cmp") else None
        own = outer if is_implied else next(iter(self.origins(op)), outer)
        return scalar.apply(name, operands, dtype, predicate, own)

    def _read_affine(self, op: ir.Operation) -> Index:
        mapping = op.attributes["map"].value
        inputs = [self.index(operand) for operand in op.operands]
        dims, symbols = inputs[: mapping.n_dims], inputs[mapping.n_dims :]
        results = [affine_index(expr, dims, symbols) for expr in mapping.results]
        if op.name == "affine.max":
            return functools.reduce(ix.minimum, (result * -1 for result in results)) * -1
        least = functools.reduce(ix.minimum, results)
        numbers = [each.offset for each in results if not each.terms and not each.sizes]
        is_tile = numbers and op.parent.name != "func.func"
        return ix.tile_size(least, min(numbers)) if is_tile else least

    def structured(self, op: ir.Operation) -> list[Computed]:
        """What a linalg op computes for each of its outputs, be they tensors or buffers."""
        maps = [attribute.value for attribute in linalg.get_indexing_maps(op)]
        operands, block, sources = list(op.operands), body(op), self.origins(op)
        origin = sources[0] if sources else Origin()
        loops = self._loops(maps, operands)
        dims = [axis.index for axis in loops]
        first_output = len(operands) - len(block.operations[len(block.operations) - 1].operands)
        outputs = [_output_axes(mapping, loops) for mapping in maps[first_output:]]
        if len({frozenset(axes).intersection(loops) for axes in outputs}) > 1:
            raise UnreadableError("results that reduce different loops are not supported")
        for output, axes in zip(operands[first_output:], outputs, strict=True):
            for size, axis in zip(self.shape(output), axes, strict=True):
                if size != axis.extent and (is_static(size, axis.extent) or axis not in loops):
                    raise UnreadableError("a result that is written only in part is not supported")
        over = tuple(axis for axis in loops if axis not in outputs[0] and axis.extent != 1)

        def element(position: int) -> Expr:
            operand = operands[position]
            if not isinstance(operand.type, ir.ShapedType):
                return self.scalar(operand)
            source = self.tensor(operand)
            indices = [affine_index(expr, dims, []) for expr in maps[position].results]
            indices = self.within(source, indices)
            if isinstance(source, Computed) and _is_part(source):
                return source.at(indices)
            return source.load(indices)

        arguments: list[Expr] = []
        for position, argument in enumerate(block.arguments):
            carried = Accumulator(position - first_output, dtype_of(argument.type))
            is_read = next(iter(argument.uses), None) is not None
            arguments.append(element(position) if is_read and carried.slot < 0 else carried)
        outer_indices, self._loop_indices = self._loop_indices, dims
        updates = self.yielded(block, arguments, origin)
        self._loop_indices = outer_indices
        results = []
        for slot, axes in enumerate(outputs):
            slots = _slots_needed(slot, updates)
            inits = {s: element(first_output + s) for s in slots}
            value = _fold(slot, over, inits, updates, origin)
            results.append(computed := Computed(axes, value, sources))
            if attrs.STAGE in op.attributes:
                computed.name = op.attributes[attrs.STAGE].value
            computed.is_part = attrs.PART_OF in op.attributes
        return results

    def _loops(self, maps: list[ir.AffineMap], operands: list[ir.Value]) -> list[Axis]:
        extents: dict[int, Size] = {}
        for mapping, operand in zip(maps[::-1], operands[::-1], strict=True):
            if not isinstance(operand.type, ir.ShapedType):
                continue
            for expr, extent in zip(mapping.results, self.shape(operand), strict=True):
                if isinstance(expr, ir.AffineDimExpr):
                    self.agree(extents.setdefault(expr.position, extent), extent)
        return [Axis(extents[dim]) for dim in range(maps[0].n_dims)]


def _is_part(tensor: Computed) -> bool:
    """Whether it exists only because linalg cannot write it inside the op that reads it."""
    return tensor.is_part or (isinstance(tensor.body, Constant) and not tensor.name)


def _cast_index(value: Expr, dtype: str, signed: bool) -> Expr:
    if value.dtype == dtype:
        return value
    widen = "arith.extsi" if signed else "arith.extui"
    return scalar.apply(widen if dtype == "i64" else "arith.trunci", (value,), dtype)


def _output_axes(mapping: ir.AffineMap, loops: list[Axis]) -> list[Axis]:
    axes = []
    for expr in mapping.results:
        if isinstance(expr, ir.AffineDimExpr) and loops[expr.position] not in axes:
            axes.append(loops[expr.position])
        elif isinstance(expr, ir.AffineConstantExpr) and expr.value == 0:
            axes.append(Axis(1))
        else:
            raise UnreadableError(f"the result map {mapping} is not a projected permutation")
    return axes


def _slots_needed(slot: int, updates: list[Expr]) -> list[int]:
    """The accumulators that the result in `slot` reads, directly or through each other."""
    needed = [carried.slot for carried in accumulators(updates[slot])]
    for current in needed:
        needed += [c.slot for c in accumulators(updates[current]) if c.slot not in needed]
    return needed


def _fold(
    slot: int, over: tuple[Axis, ...], inits: dict[int, Expr], updates: list[Expr], origin: Origin
) -> Expr:
    """The last value of `slot`; `inits` has the first value of each accumulator that it reads."""
    if not inits:
        return scalar.rewrite(updates[slot], {axis: ix.constant(axis.extent - 1) for axis in over})
    if not over:
        first = {Accumulator(s, init.dtype): init for s, init in inits.items()}
        return scalar.replace_accumulators(updates[slot], first)
    order = [slot, *(other for other in inits if other != slot)]
    unread = scalar.zero(updates[slot].dtype)
    renumbered = {
        Accumulator(old, updates[old].dtype): Accumulator(new, updates[old].dtype)
        for new, old in enumerate(order)
    }
    changed = [scalar.replace_accumulators(updates[old], renumbered) for old in order]
    return Reduce(over, tuple(inits.get(old, unread) for old in order), tuple(changed), origin)
