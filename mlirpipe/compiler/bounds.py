"""Writes the range of each integer weight into the IR, as `mlirpipe.bounds`.

torchao keeps int4 in whole bytes, and zero points even if all are 0. Only their values tell.
"""

from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.compiler.weight_marks import Values, WeightPass
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import integers, signatures
from mlirpipe.index_ir.tensor import Graph, Tensor
from mlirpipe.index_ir.torch_ops import DTYPES


@dataclass(frozen=True, eq=False)
class MarkBounds(WeightPass):
    def change(self, graph: Graph, function: ir.Operation) -> None:
        if not any(tensor.dtype == "i8" for tensor in graph.arguments):
            return
        # Those that are only passed on to a repeated function are looked at there.
        read = {operand for tensor in graph.computed() for operand in tensor.operands}
        verdict = self.verdict(graph, function, lambda values: _bounds(values, read))
        for tensor, bounds in verdict:
            tensor.bounds = bounds
            mark = {attrs.BOUNDS: ir.DenseI64ArrayAttr.get(list(bounds))}
            signatures.mark_argument(function, graph.arguments.index(tensor), mark)


def _bounds(values: Values, read: set[Tensor]) -> tuple[tuple[Tensor, tuple[int, int]], ...]:
    found = []
    for tensor, value in values.items():
        if tensor in read and not value.is_meta and tensor.dtype in ("i8", "i32", "i64"):
            low, high = map(int, value.view(DTYPES[tensor.dtype]).aminmax())
            found += [(tensor, (low, high))] if integers.field_for((low, high)) else []
    return tuple(found)
