"""Passes see only IR, so what they need to know of the weights' values is written into it.

The compiler looks at values only here and through `Constants`. Both record what they found, so that
a cached program can be tried on other weights.
"""

import io
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch_mlir import ir

from mlirpipe.import_.graph.identity import release_pages
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import repeats
from mlirpipe.index_ir.symbols import argument_attributes, enclosing_function
from mlirpipe.index_ir.tensor import Graph, Tensor, in_order
from mlirpipe.mlir.context import body
from mlirpipe.pipeline.graph_pass import GraphPass

Verdict = TypeVar("Verdict", bound=tuple[Hashable, ...])
"""It has an item for each thing to mark: a tensor, or a tuple of one and plain data."""
Values = Mapping[Tensor, torch.Tensor]


@dataclass
class Verdicts:
    """All that passes have concluded from values, so that other weights can be tried for it."""

    module: bytes = b""
    """Its bytecode before the first verdict. Empty if none was needed."""
    found: set[Hashable] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class WeightPass(GraphPass):
    weights: Mapping[str, torch.Tensor]
    """By `mlirpipe.name`."""
    verdicts: Verdicts = field(default_factory=Verdicts)

    def verdict(
        self, graph: Graph, function: ir.Operation, judge: Callable[[Values], Verdict]
    ) -> Verdict:
        """What `judge` says of the function's weights. Layers that differ in it are split."""
        names: dict[ir.Operation, dict[ir.Value, str]] = {}
        if not self.verdicts.module:
            function.parent.write_bytecode(saved := io.BytesIO())
            self.verdicts.module = saved.getvalue()

        def judged(passed: Sequence[ir.Value], owner: ir.Operation) -> Verdict:
            if owner not in names:
                marked = zip(body(owner).arguments, argument_attributes(owner), strict=True)
                names[owner] = {v: m[attrs.NAME].value for v, m in marked if attrs.NAME in m}
            pairs = zip(graph.arguments, (names[owner].get(v, "") for v in passed), strict=False)
            known = {tensor: name for tensor, name in pairs if name in self.weights}
            verdict = judge({tensor: self.weights[name] for tensor, name in known.items()})
            for name in known.values():
                release_pages(self.weights[name])
            if verdict:
                self.verdicts.found.add((tuple(known.values()), _spelt(verdict, known)))
            return verdict

        if attrs.REPEATED not in function.attributes:
            return judged(list(body(function).arguments), function)
        return repeats.split_calls(
            function, lambda call: judged(list(call.operands), enclosing_function(call))
        )


def _spelt(item: Hashable, names: Mapping[Tensor, str]) -> Hashable:
    """The same in every process. A constant is known by the tensors that it comes from."""
    if isinstance(item, Tensor):
        return tuple((names.get(each), each.shape, each.dtype) for each in in_order([item]))
    return tuple(_spelt(part, names) for part in item) if isinstance(item, tuple) else item
