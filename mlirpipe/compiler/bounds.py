"""Writes the range of each integer weight into the IR, as `mlirpipe.bounds`.

torchao keeps int4 in whole bytes, and zero points even if all are 0. Only their values tell.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import integers, signatures
from mlirpipe.index_ir.symbols import argument_attributes
from mlirpipe.index_ir.tensor import Graph
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.pipeline.graph_pass import GraphPass


@dataclass(frozen=True, eq=False)
class MarkBounds(GraphPass):
    weights: Mapping[str, torch.Tensor]
    """By `mlirpipe.name`."""

    def change(self, graph: Graph, function: ir.Operation) -> None:
        if not any(tensor.dtype == "i8" for tensor in graph.arguments):
            return
        described = zip(graph.arguments, argument_attributes(function), strict=False)
        for position, (tensor, marks) in enumerate(described):
            value = self.weights.get(marks[attrs.NAME].value) if attrs.NAME in marks else None
            if value is None or value.is_meta or tensor.dtype not in ("i8", "i32", "i64"):
                continue
            low, high = map(int, value.view(DTYPES[tensor.dtype]).aminmax())
            if integers.field_for((low, high)):
                tensor.bounds = low, high
                mark = {attrs.BOUNDS: ir.DenseI64ArrayAttr.get([low, high])}
                signatures.mark_argument(function, position, mark)
