"""Passes that work on the graph of each function that is not a kernel."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.index_ir import functions
from mlirpipe.index_ir.tensor import Graph
from mlirpipe.index_ir.views import inline_views


class GraphPass:
    def prepare(self, module: ir.OpView) -> None:
        """Whatever must be done to the IR before it is read."""

    def change(self, graph: Graph, function: ir.Operation) -> None:
        raise NotImplementedError

    def run(self, module: ir.OpView) -> None:
        GraphPasses((self,)).run(module)


@dataclass(frozen=True)
class GraphPasses:
    """Runs several in a row with one reading and one writing, which take most of the time."""

    passes: tuple[GraphPass, ...]

    def run(self, module: ir.OpView) -> None:
        for each in self.passes:
            each.prepare(module)
        for function in functions.entry_points(module):
            graph = functions.read_function(function)
            for position, each in enumerate(self.passes):
                if position > 0:
                    inline_views(graph)
                each.change(graph, function)
            functions.replace_body(function, graph)
