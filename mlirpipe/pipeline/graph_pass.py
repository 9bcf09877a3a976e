"""Passes that work on the index IR of each function that is not a kernel."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from torch_mlir import ir

if TYPE_CHECKING:
    from mlirpipe.index_ir.tensor import Graph


class GraphPass:
    """A pipeline reads the IR once for several of these in a row, and writes it once."""

    def is_idle(self, module: ir.OpView) -> bool:
        """Whether it has nothing to do, so that the IR need not even be read and written."""
        return False

    def prepare(self, module: ir.OpView) -> None:
        """Whatever must be done to the IR before it is read."""

    def change(self, graph: "Graph", function: ir.Operation) -> None:
        raise NotImplementedError

    def run(self, module: ir.OpView) -> None:
        run_graph_passes([self], module.operation, lambda _: nullcontext())


def run_graph_passes(
    passes: Sequence[GraphPass],
    module: ir.Operation,
    blaming: Callable[[GraphPass], AbstractContextManager[None]],
) -> None:
    # A pipeline of upstream's passes starts much sooner without these.
    from mlirpipe.index_ir import attributes as attrs
    from mlirpipe.index_ir import function_writer, functions
    from mlirpipe.index_ir.views import inline_views

    if not (passes := [each for each in passes if not each.is_idle(module.opview)]):
        return
    for each in passes:
        with blaming(each):
            each.prepare(module.opview)
    with blaming(passes[0]):
        done, pending = set(), functions.entry_points(module)
    while pending:
        # A pass may split a repeated function, which changes its callers, so those come last.
        function = min(pending, key=lambda each: attrs.REPEATED not in each.attributes)
        with blaming(passes[0]):
            graph = functions.read_function(function)
        for position, each in enumerate(passes):
            with blaming(each):
                if position > 0:
                    inline_views(graph)
                each.change(graph, function)
        with blaming(passes[-1]):
            function_writer.replace_body(function, graph)
        done.add(function)
        pending = [each for each in functions.entry_points(module) if each not in done]
