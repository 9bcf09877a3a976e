"""Keeps a loss's term for each row apart from the sum of those terms."""

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Expr, Load, Reduce, find, outer_reductions
from mlirpipe.index_ir.index import extent
from mlirpipe.index_ir.tensor import Computed, Graph


def store_row_results(graph: Graph) -> list[Computed]:
    """Store each term of a reduction that is made of several passes over one row. Returns those.

    Those passes, such as a softmax's maximum and sum, then have one reader and can share a kernel.
    """
    stored = []
    for tensor in graph.computed():
        for reduction in outer_reductions([tensor.body]):
            if reduction.combining and _ends_passes(term := reduction.combining[1]):
                axes = [axis for axis in (*tensor.axes, *reduction.over) if axis in term.axes]
                stored.append(Computed.over(axes, term, tensor.origins))
                load = stored[-1].load(axis.index for axis in axes)
                tensor.body = scalar.replace(tensor.body, {term: load})
    return stored


def _ends_passes(term: Expr) -> bool:
    """Whether it reads two reductions with a result for each term, of which one reads the other."""
    tensors = (load.tensor for load in find(term, Load))
    sized = [t for t in tensors if isinstance(t, Computed) and t.size == extent(term.axes)]
    passes = [tensor for tensor in sized if outer_reductions([tensor.body])]
    return not find(term, Reduce) and any(a in b.operands for a in passes for b in passes)
