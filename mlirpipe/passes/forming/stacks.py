"""Lets a product read the matrices that data picks from a stack, as of experts, where they lie."""

from mlirpipe.index_ir.contraction import Contraction, contraction_of
from mlirpipe.index_ir.expr import Load, without_casts
from mlirpipe.index_ir.tensor import Computed, Graph
from mlirpipe.index_ir.views import inline


def read_stacks_in_place(graph: Graph) -> None:
    for tensor in graph.computed():
        if found := contraction_of(tensor):
            for picked in filter(None, map(_picked_matrices, (found, found.transposed()))):
                inline(tensor, {picked})


def _picked_matrices(product: Contraction) -> Computed | None:
    """The tensor of the rhs, if it is only a copy of one matrix for each item of the batch."""
    copy = product.rhs.tensor
    if not (isinstance(copy, Computed) and product.rhs.is_load and product.columns):
        return None
    element = without_casts(copy.at(product.rhs.load.indices))
    picks = [index for index in element.indices if index.data] if isinstance(element, Load) else []
    return copy if len(picks) == 1 and frozenset() < picks[0].axes <= set(product.batch) else None
