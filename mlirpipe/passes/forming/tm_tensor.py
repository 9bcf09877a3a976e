"""Rewrites Torch-MLIR's own tensor ops for scans and attention as upstream's ops."""

from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import linalg, scf, tensor

from mlirpipe.index_ir.attention import ORDERED_EQUAL
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import binary, create, index_constant
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of

_LOWEST = {"f16": -65504.0, "bf16": -(2 - 2**-7) * 2**127, "f32": -(2 - 2**-23) * 2**127}
_LOWEST["f64"] = -(2 - 2**-52) * 2**1023

Operand = tuple[ir.Value, Sequence[int]]
"""A tensor, and the loop that indexes each of its dims."""


def expand_tm_tensor_ops(module: ir.OpView) -> None:
    for op in walk(module, *_EXPANSIONS):
        types = [value.type for value in op.operands]
        if not all(isinstance(t, ir.RankedTensorType) and t.has_static_shape for t in types):
            raise LocatedError(f"cannot compile {op.name}: it needs static tensors", origin_of(op))
        with ir.InsertionPoint(op), op.location:
            for old, new in zip(op.results, _EXPANSIONS[op.name](op), strict=True):
                old.replace_all_uses_with(new)
        op.erase()


def _scan(op: ir.Operation) -> Sequence[ir.Value]:
    """A loop along the scanned dim, which combines one slice at a time with the running total."""
    source, destination, total = op.operands
    dim, shape = op.attributes["dimension"].value, source.type.shape
    is_inclusive, loops = op.attributes["inclusive"].value, range(len(shape) - 1)
    sizes, dynamic = [*shape[:dim], 1, *shape[dim + 1 :]], ir.ShapedType.get_dynamic_size()
    offsets = [dynamic if each == dim else 0 for each in range(len(shape))]

    def place(position: ir.Value) -> tuple[list, ...]:
        return [position], [], [], offsets, sizes, [1] * len(shape)

    def combine(*pair: ir.Value) -> ir.Value:
        inside = dict(zip(body(op).arguments, pair, strict=True))
        *ops, terminator = body(op).operations
        for inner in ops:
            clone = inner.clone()
            for position, value in enumerate(inner.operands):
                clone.operands[position] = inside.get(value, value)
            inside.update(zip(inner.results, clone.results, strict=True))
        return inside.get(terminator.operands[0], terminator.operands[0])

    if 0 in shape:
        return destination, total
    # An inclusive scan starts from its first element, and ignores the total that it is given.
    first = index_constant(0)
    if is_inclusive:
        total = tensor.extract_slice(total.type, source, *place(first))
    destination = tensor.insert_slice(total, destination, *place(first))
    bounds = map(index_constant, (1, shape[dim], 1))
    loop = scf.ForOp(*bounds, [destination, total])
    with ir.InsertionPoint(loop.body):
        position, (destination, total) = loop.induction_variable, loop.inner_iter_args
        read = position if is_inclusive else binary("arith.subi", position, 1)
        items = tensor.extract_slice(total.type, source, *place(read))
        total = _generic(
            [(items, loops)], (total, loops), lambda item, so_far: combine(so_far, item)
        )
        scf.yield_([tensor.insert_slice(total, destination, *place(position)), total])
    return list(loop.results)


def _attention(op: ir.Operation) -> Sequence[ir.Value]:
    """softmax(Q Kᵀ / √d + mask) V, with zeros for a row that is masked whole."""
    query, key, value, *mask, output = op.operands
    element, (*batch, queries, head_size) = query.type.element_type, query.type.shape
    if extra := set(op.attributes) - {"operandSegmentSizes"}:
        raise LocatedError(f"cannot compile {op.name} with '{extra.pop()}'", origin_of(op))
    *outer, row, column, inner = range(len(batch) + 3)
    rows, cells = [*outer, row], [*outer, row, column]

    def filled(number: float, *sizes: int) -> ir.Value:
        return tensor.splat(
            ir.RankedTensorType.get([*batch, *sizes], element),
            builder.constant(element, number),
            [],
        )

    def multiply_add(left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
        return binary("arith.addf", total, binary("arith.mulf", left, right))

    def each_score(function: Callable[..., ir.Value], *operands: Operand) -> Operand:
        return _generic(operands, (zeros, cells), lambda *items: function(*items[:-1])), cells

    def each_row(combiner: str, start: float, terms: Operand) -> Operand:
        start_of_rows = filled(start, queries), rows
        return _generic([terms], start_of_rows, lambda a, b: binary(combiner, a, b)), rows

    def masked(score: ir.Value, *given: ir.Value) -> ir.Value:
        score = binary("arith.mulf", score, head_size**-0.5)
        if given and given[0].type != element:
            return builder.select(given[0], score, builder.constant(element, float("-inf")))
        return binary("arith.addf", score, given[0]) if given else score

    def normalized(weight: ir.Value, total: ir.Value) -> ir.Value:
        is_hidden = builder.compare("arith.cmpf", ORDERED_EQUAL, total, 0.0)
        return builder.select(is_hidden, total, binary("arith.divf", weight, total))

    zeros = filled(0.0, queries, key.type.shape[-2])
    factors = [(query, [*rows, inner]), (key, [*outer, column, inner])]
    products = _generic(factors, (zeros, cells), multiply_add), cells
    scores = each_score(masked, products, *((each, cells) for each in mask))
    row_maximum = each_row("arith.maximumf", _LOWEST[str(element)], scores)
    weights = each_score(
        lambda *pair: create("math.exp", element, [binary("arith.subf", *pair)]),
        scores,
        row_maximum,
    )
    shares, _ = each_score(normalized, weights, each_row("arith.addf", 0.0, weights))
    factors = [(shares, [*rows, inner]), (value, [*outer, inner, column])]
    return [_generic(factors, (filled(0.0, *output.type.shape[-2:]), cells), multiply_add)]


def _generic(inputs: Sequence[Operand], init: Operand, scalar: Callable[..., ir.Value]) -> ir.Value:
    """A `linalg.generic` that reduces the loops which do not index `init`."""
    operands = [*inputs, init]
    count = len({loop for _, loops in operands for loop in loops})
    maps = [ir.AffineMap.get(count, 0, list(map(ir.AffineDimExpr.get, on))) for _, on in operands]
    kinds = ["parallel" if loop in init[1] else "reduction" for loop in range(count)]
    op = linalg.GenericOp(
        [init[0].type],
        [value for value, _ in inputs],
        [init[0]],
        ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps))),
        ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]),
    )
    block = op.regions[0].blocks.append(*(value.type.element_type for value, _ in operands))
    with ir.InsertionPoint(block):
        linalg.YieldOp([scalar(*block.arguments)])
    return op.results[0]


_EXPANSIONS = {"tm_tensor.scan": _scan, "tm_tensor.attention": _attention}
