"""The snapshot of a model's weights, and the ops that can be computed before any input arrives."""

import hashlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg

from mlirpipe.errors import CompileError
from mlirpipe.import_.graph import Graph, Weight, is_item, origin, result_specs, weight
from mlirpipe.runtime.program import TensorSpec


class Snapshot:
    """One model's weights, as all its shapes share them.

    The compiler copies the layers' weights as it packs them. The rest are copied here.
    """

    def __init__(self) -> None:
        self._names: dict[Hashable, tuple[str, torch.Tensor]] = {}
        self._copies: dict[str, torch.Tensor] = {}

    def name(self, item: Weight) -> str:
        """Tied weights get one name. Holding on to the tensor keeps its address from reuse."""
        tensor, name = item.tensor.detach(), item.name or f"tensor{len(self._names)}"
        key = tensor.data_ptr(), TensorSpec.of(tensor)
        return self._names.setdefault(key, (name, tensor))[0]

    def copy(self, item: Weight) -> torch.Tensor:
        name = self.name(item)
        if name not in self._copies:
            with torch.inference_mode(False):
                self._copies[name] = item.tensor.detach().clone()
        return self._copies[name]


def is_layer_weight(item: Weight) -> bool:
    """Tells learnt weights from tables such as position ids and rotary frequencies."""
    tensor = item.tensor
    return isinstance(tensor, torch.nn.Parameter) or (
        tensor.is_floating_point() and tensor.dim() > 1
    )


def content_name(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(str(TensorSpec.of(tensor)).encode())
    digest.update(raw_bytes(tensor).numpy())
    return f"constant.{digest.hexdigest()[:16]}"


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A row of bytes for each element."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return dense.view(-1, 1).view(torch.uint8)


class Constants:
    """The nodes of a graph that do not depend on its inputs. Values are computed on demand."""

    def __init__(self, graph: Graph, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.learnt: set[fx.Node] = set()
        """Those that depend on a layer's weights. The compiler folds these as it packs them."""
        self._fixed: set[fx.Node] = set()
        self._values: dict[fx.Node, Any] = {}
        for node in graph.nodes.nodes:
            if (item := weight(node)) and not item.is_state:
                self._fixed.add(node)
                if is_layer_weight(item):
                    self.learnt.add(node)
            elif _is_foldable(node) and self._fixed.issuperset(node.all_input_nodes):
                self._fixed.add(node)
                if not self.learnt.isdisjoint(node.all_input_nodes):
                    self.learnt.add(node)

    def __contains__(self, node: object) -> bool:
        return node in self._fixed

    def value(self, node: fx.Node) -> Any:
        needed, pending = set(), [node]
        while pending:
            current = pending.pop()
            if current not in needed and current not in self._values:
                needed.add(current)
                pending += current.all_input_nodes
        for current in sorted(needed):
            self._values[current] = self._compute(current)
        return self._values[node]

    def _compute(self, node: fx.Node) -> Any:
        if item := weight(node):
            return self.snapshot.copy(item)
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        try:
            return node.target(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            raise CompileError(f"{error} ({origin(node)})") from error


def _is_foldable(node: fx.Node) -> bool:
    """Custom ops are left alone: nothing says that they give the same result each time."""
    if is_item(node):
        return True
    if not isinstance(node.target, OpOverload) or node.target.namespace not in ("aten", "prims"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return not is_random and all(isinstance(item, TensorSpec) for item in result_specs(node))
