"""Sets apart what depends on weights alone."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir.tensor import (
    Graph,
)
from mlirpipe.passes.forming.memory import fill_in_each_call
from mlirpipe.passes.forming.outlining import outline_groups
from mlirpipe.pipeline.graph_pass import GraphPass
from mlirpipe.pipeline.registry import register_pass


@register_pass("mlirpipe-fold-constants", anchor="builtin.module")
@dataclass(frozen=True)
class FoldConstants(GraphPass):
    """Move what depends on weights alone into kernels marked `mlirpipe.constant`.

    A weight is an argument marked `mlirpipe.constant`, or a dense constant. `mlirpipe.compile`
    runs these kernels once, and keeps only their results.
    """

    def change(self, graph: Graph, function: ir.Operation) -> None:
        fill_in_each_call(graph)
        groups = [[t] for t in graph.computed() if t.is_constant and not t.reshaped_from]
        outline_groups(graph, groups, function, attrs.CONSTANT)
