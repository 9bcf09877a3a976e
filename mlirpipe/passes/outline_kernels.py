"""Moves the work of a function into kernel functions."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.index_ir.tensor import (
    CallResult,
    Computed,
    Graph,
    Tensor,
    reshaped,
    storage_of,
)
from mlirpipe.passes.grouping import group_tensors
from mlirpipe.passes.outlining import RESULT, outline_groups
from mlirpipe.passes.skipping import Skips
from mlirpipe.pipeline.graph_pass import GraphPass
from mlirpipe.pipeline.registry import register_pass


@register_pass("mlirpipe-outline-kernels", anchor="builtin.module")
@dataclass(frozen=True)
class OutlineKernels(GraphPass):
    """Move fused ops into functions marked `mlirpipe.kernel`, leaving only calls and reshapes.

    The steps of a softmax or a norm share a kernel, as do those of attention, and a convolution
    with its padding. Each op that yields a tensor is named by `mlirpipe.stage`; the last is
    `result`. The location of each call holds the scopes of all the ops in it.
    """

    def change(self, graph: Graph, function: ir.Operation) -> None:
        _give_results_their_own_memory(graph)
        outline_groups(graph, group_tensors(graph, Skips(function)), function)


def _give_results_their_own_memory(graph: Graph) -> None:
    seen: set[Tensor] = set()
    for position, result in enumerate(graph.results):
        storage = storage_of(result)
        is_given = storage.is_constant or not isinstance(storage, Computed | CallResult)
        if storage in seen or is_given:
            origins = result.origins if isinstance(result, Computed) else []
            copy = Computed.of(storage.shape, storage.load, origins)
            copy.name = RESULT
            graph.results[position] = reshaped(copy, result.shape, origins)
        seen.add(storage)
