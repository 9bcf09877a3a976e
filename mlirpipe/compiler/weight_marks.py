"""Passes see only IR, so what they need to know of the weights' values is written into it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import repeats
from mlirpipe.index_ir.symbols import argument_attributes, enclosing_function
from mlirpipe.index_ir.tensor import Graph, Tensor
from mlirpipe.mlir.context import body
from mlirpipe.pipeline.graph_pass import GraphPass

Verdict = TypeVar("Verdict", bound=Hashable)
Values = Mapping[Tensor, torch.Tensor]


@dataclass(frozen=True, eq=False)
class WeightPass(GraphPass):
    weights: Mapping[str, torch.Tensor]
    """By `mlirpipe.name`."""

    def verdict(
        self, graph: Graph, function: ir.Operation, judge: Callable[[Values], Verdict]
    ) -> Verdict:
        """What `judge` says of the function's weights. Layers that differ in it are split."""
        names: dict[ir.Operation, dict[ir.Value, str]] = {}

        def judged(passed: Sequence[ir.Value], owner: ir.Operation) -> Verdict:
            if owner not in names:
                marked = zip(body(owner).arguments, argument_attributes(owner), strict=True)
                names[owner] = {v: m[attrs.NAME].value for v, m in marked if attrs.NAME in m}
            pairs = zip(graph.arguments, (names[owner].get(v, "") for v in passed), strict=False)
            return judge({t: self.weights[name] for t, name in pairs if name in self.weights})

        if attrs.REPEATED not in function.attributes:
            return judged(list(body(function).arguments), function)
        return repeats.split_calls(
            function, lambda call: judged(list(call.operands), enclosing_function(call))
        )
