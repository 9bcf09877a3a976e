"""Writes a graph as linalg on tensors."""

from collections.abc import Mapping, Sequence

from torch_mlir import ir
from torch_mlir.dialects import func, linalg, tensor

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import named_ops
from mlirpipe.index_ir.axes import linear_shape
from mlirpipe.index_ir.emitter import Emitter
from mlirpipe.index_ir.expr import Accumulator, Constant, Expr, Load, Reduce, outer_nodes
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.index_ir.tensor import Call, CallResult, Computed, Literal, Tensor, in_order
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create, tensor_type
from mlirpipe.mlir.locations import fused_location
from mlirpipe.sizes import Size, is_static, value_of

Operand = tuple[ir.Value, Sequence[Index]]
"""A tensor that a generic op reads, and at which indices."""


class _Body(Emitter):
    def __init__(self, writer: "Writer", op: ir.Operation, loops: list[Axis]) -> None:
        super().__init__()
        self.writer, self.op, self.loops = writer, op, loops

    def size(self, size: Size) -> ir.Value:
        if isinstance(size, int):
            return super().size(size)
        with ir.InsertionPoint(self.op):
            return self.writer.sizes.size(self.writer.renamed(size))

    def depth(self, axis: Axis) -> int:
        return self.loops.index(axis)

    def load(self, load: Load) -> ir.Value:
        operands = [self.writer.values[load.tensor], *map(self.index, load.indices)]
        trusted = {attrs.IN_BOUNDS: ir.UnitAttr.get()}
        return create("tensor.extract", builder.element_type(load.dtype), operands, **trusted)


class Writer:
    """Writes tensors at the current insertion point, given the values of the arguments."""

    def __init__(
        self,
        arguments: dict[Tensor, ir.Value],
        names_ops: bool = True,
        symbols: Mapping[int, Size] | None = None,
    ) -> None:
        """`symbols` maps the graph's symbols to the function's, where those differ."""
        self.values = {t: as_type(v, tensor_type(t.shape, t.dtype)) for t, v in arguments.items()}
        self.names_ops = names_ops
        self.sizes, self._symbols = SizeEmitter(), symbols

    def renamed(self, size: Size) -> Size:
        return value_of(size, self._symbols) if self._symbols else size

    def _dynamic(self, shape: Sequence[Size]) -> list[ir.Value]:
        return self.sizes.dynamic_part(list(map(self.renamed, shape)))

    def write(self, results: Sequence[Tensor]) -> list[ir.Value]:
        for node in in_order(results):
            if node in self.values:
                continue
            if isinstance(node, Literal):
                kind = tensor_type(node.shape, node.dtype)
                self.values[node] = create("arith.constant", kind, value=node.elements)
            elif isinstance(node, CallResult):
                self._call(node.call)
            else:
                assert isinstance(node, Computed), f"{node} is not an argument of this function"
                with fused_location(node.origins):
                    self.values[node] = self._computed(node)
        return [self.values[result] for result in results]

    def _call(self, call: Call) -> None:
        types = [tensor_type(result.shape, result.dtype) for result in call.results]
        operands = [self.values[operand] for operand in call.operands]
        operands += map(self.sizes.size, call.sizes)
        with fused_location(call.origins):
            if (kind := call.callee_type) is None:
                results = list(func.CallOp(types, call.callee, operands).results)
            else:
                op = func.CallOp(kind.results, call.callee, [*map(as_type, operands, kind.inputs)])
                results = list(map(as_type, op.results, types))
        self.values.update(zip(call.results, results, strict=True))

    def _computed(self, node: Computed) -> ir.Value:
        if source := node.reshaped_from:
            return self._reshape(source, node.shape)
        value = self._elementwise(node.axes, node.body, node.name)
        if node.name:
            value.owner.attributes[attrs.STAGE] = ir.StringAttr.get(node.name)
        return value

    def _elementwise(self, axes: Sequence[Axis], element: Expr, name: str) -> ir.Value:
        empty = self._empty([axis.extent for axis in axes], element.dtype)
        return self._generic(axes, (), [empty], [element], name)

    def _reduction(self, reduction: Reduce, loops: Sequence[Axis], name: str) -> Operand:
        axes = [axis for axis in loops if axis in reduction.axes]
        inits = []
        for init in reduction.inits:
            if isinstance(init, Constant):
                filler = builder.constant(builder.element_type(init.dtype), init.value)
                empty = self._empty([axis.extent for axis in axes], init.dtype)
                inits.append(_fill(filler, empty))
            else:
                inits.append(_part_of(name, self._elementwise(axes, init, name)))
        with fused_location([reduction.origin]):
            value = self._generic(axes, reduction.over, inits, reduction.updates, name)
        return _part_of(name, value), [axis.index for axis in axes]

    def _generic(
        self,
        axes: Sequence[Axis],
        over: Sequence[Axis],
        outputs: list[ir.Value],
        yields: Sequence[Expr],
        name: str,
    ) -> ir.Value:
        loops = [*axes, *over]
        inputs: dict[Expr, Operand] = {}
        for node in outer_nodes(yields):
            if isinstance(node, Reduce):
                inputs[node] = self._reduction(node, loops, name)
            elif isinstance(node, Load) and (operand := self._operand(node)):
                inputs[node] = operand
        operands = list(inputs.values())
        sized = {index.as_axis for _, indices in operands for index in indices}
        if unsized := [axis for axis in over if axis not in sized]:
            # linalg takes the length of each loop from an operand, as a pooling window does.
            window = self._empty([axis.extent for axis in unsized], "f32")
            operands.append((window, [axis.index for axis in unsized]))
        op = _generic_op(loops, len(axes), operands, outputs)
        elements = [value.type.element_type for value in op.operands]
        block = op.regions[0].blocks.append(*elements)
        emitter = _Body(self, op, loops)
        emitter.known.update(zip(inputs, block.arguments, strict=False))
        for slot, expr in enumerate(yields):
            emitter.known[Accumulator(slot, expr.dtype)] = block.arguments[len(operands) + slot]
        with ir.InsertionPoint(block):
            positions = [linalg.IndexOp(dim).result for dim in range(len(loops))]
            emitter.known.update(zip(loops, positions, strict=True))
            linalg.YieldOp([emitter.value(expr) for expr in yields])
        for position in positions:
            if next(iter(position.uses), None) is None:
                position.owner.erase()
        return (named_ops.specialized(op) if over and self.names_ops else op).results[0]

    def _operand(self, load: Load) -> Operand | None:
        """The load as an indexing map, if upstream can tile that map correctly."""
        value, shape, indices = self.values[load.tensor], load.tensor.shape, load.indices
        if not all(map(_fits_a_map, indices)):
            if not _is_increasing(load.address):
                return None
            shape = linear_shape([load.address], load.tensor.size)
            indices = ix.delinearize(load.address, shape)
            if not all(map(_fits_a_map, indices)):
                return None
            value = self._reshape(load.tensor, shape)
        offsets = [index.offset for index in indices]
        indices = tuple(index - index.offset for index in indices)
        sizes = [index.bounds[1] + 1 for index in indices]
        whole = zip(indices, sizes, shape, strict=True)
        if any(offsets) or any(index.as_axis and size != extent for index, size, extent in whole):
            piece, ones = tensor_type(sizes, load.dtype), [1] * len(shape)
            dynamic = map(self._dynamic, (offsets, sizes, ones))
            static = builder.static_part(offsets), builder.static_part(sizes), ones
            value = tensor.extract_slice(piece, value, *dynamic, *static)
        return value, indices

    def _empty(self, shape: Sequence[Size], dtype: str) -> ir.Value:
        return create("tensor.empty", tensor_type(shape, dtype), self._dynamic(shape))

    def _reshape(self, source: Tensor, shape: Sequence[Size]) -> ir.Value:
        """`source` with another shape: collapsed to one dim or none, then expanded."""
        value, rank = self.values[source], len(source.shape)
        if source.shape == tuple(shape):
            return value
        flat = [source.size] if rank and shape else []
        if rank > len(flat):
            groups = [list(range(rank))] * len(flat)
            value = tensor.collapse_shape(tensor_type(flat, source.dtype), value, groups)
        if len(shape) > len(flat):
            groups, result = [list(range(len(shape)))] * len(flat), tensor_type(shape, source.dtype)
            sizes = self._dynamic(shape), builder.static_part(shape)
            value = tensor.expand_shape(result, value, groups, *sizes)
        return value


def as_type(value: ir.Value, wanted: ir.Type) -> ir.Value:
    """`value`, cast if need be: `wanted` may differ in which of its dims are `?`."""
    return value if value.type == wanted else create("tensor.cast", wanted, [value])


def _fits_a_map(index: Index) -> bool:
    return _is_increasing(index) and is_static(*index.terms.values())


def _is_increasing(index: Index) -> bool:
    return index.is_linear and all(coefficient >= 0 for coefficient in index.terms.values())


def _part_of(name: str, value: ir.Value) -> ir.Value:
    value.owner.attributes[attrs.PART_OF] = ir.StringAttr.get(name)
    return value


def _fill(filler: ir.Value, empty: ir.Value) -> ir.Value:
    """`linalg.fill`, which the bindings take a millisecond to make."""
    op = linalg.FillOp([empty.type], [filler], [empty])
    linalg.fill_builtin_region(op.operation)
    return op.result


def _generic_op(
    loops: list[Axis], parallel: int, inputs: list[Operand], outputs: list[ir.Value]
) -> ir.Operation:
    dims = [ir.AffineDimExpr.get(dim) for dim in range(len(loops))]

    def affine(index: Index) -> ir.AffineExpr:
        pairs = zip(loops, dims, strict=True)
        terms = [dim * index.terms[axis] for axis, dim in pairs if axis in index.terms]
        return sum(terms[1:], terms[0]) if terms else ir.AffineConstantExpr.get(0)

    results = [list(map(affine, indices)) for _, indices in inputs] + [dims[:parallel]] * len(
        outputs
    )
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(len(loops), 0, exprs)) for exprs in results]
    attributes = {
        "indexing_maps": ir.ArrayAttr.get(maps),
        "iterator_types": named_ops.iterator_types(parallel, len(loops) - parallel),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), len(outputs)]),
    }
    operands = [value for value, _ in inputs] + outputs
    types = [output.type for output in outputs]
    return ir.Operation.create("linalg.generic", types, operands, attributes, regions=1)
