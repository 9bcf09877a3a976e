"""Moves the work of a function into kernel functions."""

from dataclasses import dataclass, field

from torch_mlir import ir

from mlirpipe.index_ir.tensor import (
    Graph,
)
from mlirpipe.passes.forming.grouping import group_tensors
from mlirpipe.passes.forming.memory import copy_where_needed
from mlirpipe.passes.forming.outlining import outline_groups
from mlirpipe.passes.forming.skipping import Skips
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

    several_results: bool = field(
        default=False,
        metadata={"help": "let a kernel also return earlier stages, for other readers (CPU only)"},
    )

    attention_gradients: bool = field(
        default=False,
        metadata={
            "help": "let each gradient of attention compute its scores again, and store none"
        },
    )

    # Up to this many for a head, scores take about as much memory as its other tensors do.
    stored_scores: int = field(
        default=128 * 128,
        metadata={"help": "with attention-gradients, the most scores of a head that are stored"},
    )

    long_rows: bool = field(
        default=False,
        metadata={"help": "let many rows of any length share a kernel: a GPU keeps no copy of one"},
    )

    def change(self, graph: Graph, function: ir.Operation) -> None:
        copy_where_needed(graph, function)
        groups = group_tensors(
            graph,
            Skips(function),
            self.several_results,
            self.attention_gradients,
            self.stored_scores,
            self.long_rows,
        )
        outline_groups(graph, groups, function)
