"""Rewrites `tensor.scatter`, which upstream cannot bufferise, as a loop of insertions."""

from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import linalg, scf, tensor

from mlirpipe.index_ir.attributes import ADDS
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.symbols import SizeEmitter, enclosing_function
from mlirpipe.index_ir.updates import SCATTER
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import walk
from mlirpipe.sizes import Size, largest


def expand_scatters(module: ir.OpView) -> None:
    """Pieces are written in order. A coordinate outside the tensor counts as the last one."""
    for op in walk(module, SCATTER):
        reader = Reader()
        reader.bind_sizes(enclosing_function(op))
        _, shape, (*counts, _) = map(reader.shape, op.operands)
        with ir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(_loops(op, shape, counts, [], op.operands[1]))
        op.erase()


def _loops(
    op: ir.Operation, shape: list[Size], counts: list[Size], at: list[ir.Value], target: ir.Value
) -> ir.Value:
    if len(at) == len(counts):
        return _insert_piece(op, shape, at, target)
    loop = scf.ForOp(*map(SizeEmitter().size, (0, counts[len(at)], 1)), [target])
    with ir.InsertionPoint(loop.body):
        inner = [*at, loop.induction_variable]
        scf.yield_([_loops(op, shape, counts, inner, loop.inner_iter_args[0])])
    return loop.results[0]


def _insert_piece(
    op: ir.Operation, shape: list[Size], at: list[ir.Value], target: ir.Value
) -> ir.Value:
    (source, _, coordinates), sizes = op.operands, SizeEmitter()
    dims, unknown = list(op.attributes["scatter_dims"]), ir.ShapedType.get_dynamic_size()
    places = {}
    for column, dim in enumerate(dims):
        place = tensor.extract(coordinates, [*at, builder.index_constant(column)])
        if not isinstance(place.type, ir.IndexType):
            place = builder.create("arith.index_cast", ir.IndexType.get(), [place])
        places[dim] = builder.binary("arith.minui", place, sizes.size(largest(0, shape[dim] - 1)))
    piece = [1 if dim in dims else size for dim, size in enumerate(shape)]
    kept = [size for dim, size in enumerate(shape) if dim not in dims]
    # The source may leave out the scattered dims, or have them with size 1.
    given = [1] * len(at) + (piece if source.type.rank == len(at) + len(shape) else kept)
    dynamic = sizes.dynamic_part(kept)
    values = tensor.extract_slice(
        ir.RankedTensorType.get(builder.static_part(kept), source.type.element_type),
        source,
        *(at, dynamic, []),
        [unknown] * len(at) + [0] * (len(given) - len(at)),
        builder.static_part(given),
        [1] * len(given),
    )
    box: tuple[list[Any], ...] = (
        *([places[dim] for dim in sorted(dims)], dynamic, []),
        [unknown if dim in dims else 0 for dim in range(len(shape))],
        builder.static_part(piece),
        [1] * len(shape),
    )
    if ADDS in op.attributes:
        old = tensor.extract_slice(values.type, target, *box)
        added = linalg.MapOp([old.type], [values], old)
        element = old.type.element_type
        with ir.InsertionPoint(block := added.mapper.blocks.append(element, element)):
            linalg.YieldOp([builder.binary("arith.addf", *block.arguments)])
        values = added.results[0]
    return tensor.insert_slice(values, target, *box)
