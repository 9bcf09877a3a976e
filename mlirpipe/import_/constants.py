"""The snapshot of a model's weights, and the ops that can be computed before any input arrives."""

import hashlib
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg
from torch.utils.weak import WeakIdKeyDictionary

from mlirpipe.errors import CompileError
from mlirpipe.import_.graph import Graph, Weight, is_item, origin, result_specs, symbols_of, weight
from mlirpipe.import_.identity import identity, is_plain, shared_copy, storage_of
from mlirpipe.runtime.program import TensorSpec


class Snapshot:
    """One model's weights and state, as all its programs share them.

    The compiler copies the layers' weights as it packs them. The rest are copied here: buffers and
    state by whole storages, so that tensors which share memory in the model still do.
    """

    def __init__(self) -> None:
        self.generation = 0
        """Goes up when a graph writes a weight that was folded, which outdates older programs."""
        self.copies: dict[str, torch.Tensor] = {}
        self.kinds: dict[str, Hashable] = {}
        """The shape and dtype behind each name."""
        self._names: dict[Hashable, tuple[str, torch.Tensor]] = {}
        self._storages = WeakIdKeyDictionary()
        self._is_written = WeakIdKeyDictionary()
        """For each storage that a graph has used, whether any graph writes it."""

    def name(self, item: Weight) -> str:
        """Tied weights get one name, and a weight that the user has replaced keeps its own."""
        tensor = item.tensor.detach() if is_plain(item.tensor) else item.tensor
        if (key := identity(tensor)) not in self._names:
            name, kind = item.name or "tensor", (tensor.shape, tensor.dtype)
            if not item.name or self.kinds.get(name, kind) != kind:
                name = f"{name}#{len(self.kinds)}"
            # Holding on to the tensor keeps its address from reuse.
            self._names[key], self.kinds[name] = (name, tensor), kind
        return self._names[key][0]

    def keep(self, tensor: torch.Tensor) -> None:
        """Copy the tensor's storage now, since the model may write it later."""
        if not self.keeps(tensor) and not tensor.is_meta:
            with torch.inference_mode(False):
                self._storages[storage_of(tensor)] = storage_of(tensor).clone()

    def keeps(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._storages

    def note_write(self, tensor: torch.Tensor) -> None:
        self.keep(tensor)
        self.generation += self._is_written.get(storage_of(tensor)) is False
        self._is_written[storage_of(tensor)] = True

    def note_read(self, tensor: torch.Tensor) -> None:
        self._is_written.setdefault(storage_of(tensor), False)

    def is_written(self, tensor: torch.Tensor) -> bool:
        return self._is_written.get(storage_of(tensor), False)

    @property
    def has_state(self) -> bool:
        return any(self._is_written.values())

    def copy(self, item: Weight) -> torch.Tensor:
        with torch.inference_mode(False):
            if self.keeps(item.tensor):
                return _view_like(item.tensor, self._storages[storage_of(item.tensor)])
            if (name := self.name(item)) not in self.copies:
                self.copies[name] = shared_copy(item.tensor)
            return self.copies[name]


def _view_like(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    if not is_plain(tensor):
        return storage
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def is_layer_weight(item: Weight) -> bool:
    """Whether a weight is a learnt one, as opposed to a table such as position ids."""
    tensor = item.tensor
    is_number = tensor.is_floating_point() or tensor.dtype in (torch.int8, torch.uint8)
    return isinstance(tensor, torch.nn.Parameter) or (is_number and tensor.dim() > 1)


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
        _mark_state(graph, snapshot)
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


def _mark_state(graph: Graph, snapshot: Snapshot) -> None:
    """A weight is state if this graph or an earlier one of the model writes to its memory."""
    for written in filter(None, map(weight, graph.writes)):
        snapshot.note_write(written.tensor)
    results = set(graph.results)
    for node in graph.nodes.nodes:
        if (item := weight(node)) and (node.users or node in results):
            snapshot.note_read(item.tensor)
            node.meta["weight"] = replace(item, is_state=snapshot.is_written(item.tensor))


def _is_foldable(node: fx.Node) -> bool:
    """Custom ops are left alone: nothing says that they give the same result each time."""
    if is_item(node):
        return True
    if not isinstance(node.target, OpOverload) or node.target.namespace not in ("aten", "prims"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    is_fixed = not is_random and not symbols_of(node)
    return is_fixed and all(isinstance(item, TensorSpec) for item in result_specs(node))
