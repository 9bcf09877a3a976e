"""Packs the tables that embeddings look up in the layout of a matmul's narrow weights."""

from dataclasses import replace

from mlirpipe.cpu.ops.words import Code, StageNames
from mlirpipe.index_ir import scalar, structure
from mlirpipe.index_ir.contraction import contractions_along_last_axis
from mlirpipe.index_ir.expr import Expr, Load, find, outer_nodes
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.integers import with_number
from mlirpipe.index_ir.tensor import Computed, Graph
from mlirpipe.mlir.locations import Origin
from mlirpipe.schedule import operands
from mlirpipe.schedule.transform_ops import graph_rewrite
from mlirpipe.sizes import is_multiple, typical


def lookups(tensor: Computed, bf16: bool = False) -> list[tuple[Load, Code]]:
    """Where `tensor` reads rows of a constant table of integers, as a quantised embedding does.

    A table of int8 whose rows are summed is left out: such a sum is bound by memory, and reads
    unpacked rows faster.
    """
    found, outer = [], outer_nodes([tensor.body])
    stacks = {
        x for each in contractions_along_last_axis(tensor) for x in find(each.rhs.element, Load)
    }
    for load in (load for load in tensor.loads if load.tensor.is_constant and load.children):
        is_by_row = len(load.indices) > 1 and not any(index.data for index in load.indices[1:])
        is_by_row &= load not in stacks
        code = Code.around(load, tensor.body) if is_by_row else None
        if bf16 and is_by_row and load.dtype == "bf16":
            code = Code(load, 16)
        if code and (code.bits == 4 or load in outer):
            row = Axis(load.tensor.shape[0])
            alone = scalar.replace(code.expr, {load: load.tensor.load_flat(row.index)})
            found += [(load, code)] if alone.axes <= {row} and len(find(alone, Load)) == 1 else []
    return found


@graph_rewrite("pack_tables")
def pack_tables(graph: Graph, bf16: bool = False, pairs: bool = False, width: int = 0) -> None:
    """Copy each table of int4 or int8 into words, as `mlirpipe.pack_words` would for a matmul.

    An embedding so shares its memory with an output layer that is tied to it. With `bf16`, tables
    of that dtype are copied too: with a `width`, into the plain panels of `mlirpipe.pack`. `pairs`
    is the layout of an instruction that multiplies matrices.
    """
    for tensor in structure.stages(graph):
        names, changes = StageNames(f"{tensor.name}.table"), dict[Expr, Expr]()
        for load, code in lookups(tensor, bf16):
            table, origin = load.tensor, next(iter(tensor.origins), Origin())
            # A table with a scale for each block may come with its blocks as rows.
            blocks = max(1, *map(typical, load.indices[0].terms.values()))
            rows = table.shape[0] // (blocks if is_multiple(table.shape[0], blocks) else 1)
            row, k = Axis(rows), Axis(table.size // rows)
            source = table.load_flat(row.index * k.extent + k.index)
            if code.bits == 16 and width:
                plain = operands.panels_of(source, [], row, [k], width, [origin])
                names.give(plain.tensor)
                place = {row: load.address // k.extent, k: load.address % k.extent}
                changes[load] = scalar.rewrite(plain, place)
                continue
            whole = replace(code, expr=scalar.replace(code.expr, {load: source}))
            whole = whole.in_pairs_along(k) if pairs else whole
            words, field = whole.packed([], row, [k], load.address % k.extent, origin)
            names.give(words)
            if code.bits == 16:  # It comes as an f32, and rounding that could flush a denormal.
                bits = with_number("shrsi", scalar.apply("arith.bitcast", (field,), "i32"), 16)
                half = scalar.apply("arith.trunci", (bits,), "i16")
                field = scalar.apply("arith.bitcast", (half,), "bf16")
            changes[code.expr] = scalar.rewrite(field, {row: load.address // k.extent})
        tensor.body = scalar.replace(tensor.body, changes)
