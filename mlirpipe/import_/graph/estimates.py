"""The work of an op that PyTorch runs. Where that is unknown, it is estimated from above.

A size that depends on data is taken at its bound, a custom or linear-algebra op as a matmul of its
operands, and any other op at one flop for each element.
"""

import math
import re
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from mlirpipe.import_.failures import reraise_interrupt
from mlirpipe.import_.graph.graph import Graph, at_example, result_specs, run_on_meta, weight
from mlirpipe.runtime.torch.specs import TensorSpec

_MATRIX_OPS = re.compile(
    r"linalg|mm\b|matmul|linear(?!\dd)|conv|attention|einsum|cholesky|solve|inverse"
)
"""The names of ATen ops whose work grows faster than their tensors."""


def counted_flops(node: fx.Node, stand_in: Any = None) -> int | None:
    """What PyTorch's own counter says, if it knows the op. `stand_in` is as for `run_on_meta`."""
    if not isinstance(node.target, OpOverload):
        return None
    try:
        with FlopCounterMode(display=False) as counter:
            run_on_meta(node.target, node, stand_in)
    except Exception as error:  # Any op may refuse tensors with no data, in any way.
        reraise_interrupt(error)
        return None
    return counter.get_total_flops() or None


class Estimates:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def work(self, node: fx.Node) -> int:
        """Stands in for unknown flops. Sizes that depend on data are taken at their largest."""
        if counted := counted_flops(node, self._largest):
            return counted
        values = map_arg((node, node.args, node.kwargs), self._largest)
        shapes = [t.shape for t in pytree.tree_leaves(values) if isinstance(t, torch.Tensor)]
        elements = max(map(math.prod, shapes), default=0)
        op = node.target
        if isinstance(op, OpOverload) and (op.namespace != "aten" or _MATRIX_OPS.search(str(op))):
            # As a matmul with K the shorter side of its largest matrix.
            return 2 * elements * max((min(s[-2:]) for s in shapes if len(s) > 1), default=1)
        return elements

    def _largest(self, node: fx.Node) -> Any:
        def size(extent: Any) -> int:
            if isinstance(extent, int):
                return extent
            if extent.node.has_hint():  # It follows from the inputs' sizes.
                return int(extent.node.hint)
            bound = extent.node.shape_env.bound_sympy(extent.node.expr).upper
            return int(bound) if bound.is_Integer and bound < 2**31 else self._most_rows

        def largest(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return size(value) if isinstance(value, torch.SymInt) else value
            shape = [value.numel()] if value.is_nested else value.shape
            return torch.empty([size(n) for n in shape], dtype=value.dtype, device="meta")

        if "traced" in node.meta:
            return pytree.tree_map(largest, node.meta["traced"])
        tensors = [item.empty("meta") for item in _tensor_specs(node)]
        return tensors[0] if len(tensors) == 1 else tensors

    @cached_property
    def _most_rows(self) -> int:
        """For a size with no bound: as many as the rows of the graph's tallest activation."""
        nodes = (node for node in self._graph.nodes.nodes if not weight(node))
        specs = (s for node in nodes if "traced" not in node.meta for s in _tensor_specs(node))
        return max((math.prod(s.shape[:-1] or s.shape) for s in specs), default=1)


def _tensor_specs(node: fx.Node) -> list[TensorSpec]:
    specs = (at_example(item, node) for item in result_specs(node))
    return [item for item in specs if isinstance(item, TensorSpec)]
