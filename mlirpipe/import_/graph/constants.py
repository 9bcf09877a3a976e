"""The snapshot of a model's weights, and the ops that can be computed before any input arrives."""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg
from torch.nn import Parameter
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.graph.graph import (
    Graph,
    Weight,
    is_item,
    origin,
    result_specs,
    symbols_of,
    weight,
)
from mlirpipe.import_.graph.identity import (
    content_key,
    content_keys,
    identity,
    is_finite,
    is_plain,
    label,
    shared_copy,
    storage_of,
)
from mlirpipe.import_.linalg.bodies import BODIES, Body
from mlirpipe.runtime.torch.specs import TensorSpec

Question = Literal["elements", "is finite"]


class Snapshot:
    """One model's weights and state, as all its programs share them.

    The compiler copies the layers' weights as it packs them. The rest are copied here: buffers and
    state by whole storages, so that tensors which share memory in the model still do.

    A weight that only a later graph needs is read then, so a hash of each says whether it is still
    the one that goes with the others.
    """

    def __init__(self) -> None:
        self.generation = 0
        """Goes up when a graph writes a weight that was folded, which outdates older programs."""
        self.copies: dict[str, torch.Tensor] = {}
        self.kinds: dict[str, Hashable] = {}
        """The shape and dtype behind each name."""
        self.keys: dict[str, str] = {}
        """By `label`, the `content_key` of each weight when it was first seen."""
        self.changed: set[str] = set()
        """The names of the latest graph's weights that the model has changed since then."""
        self.asked: set[tuple[Question, Hashable]] = set()
        """What compiling the latest graph has asked of weights' values, by their `identity`."""
        self._names: dict[Hashable, tuple[str, torch.Tensor, torch.Tensor]] = {}
        self._bodies: dict[str, Body] = {}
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
            self._names[key], self.kinds[name] = (name, tensor, item.tensor), kind
        return self._names[key][0]

    def key(self, item: Weight) -> str:
        """The hash of the weight's elements, as they were when this was first asked."""
        if (known := label(self.name(item), item.tensor)) not in self.keys:
            self.keys[known] = content_key(self._read(item))
        return self.keys[known]

    def include(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Hash these tensors of the model now, by path, whether or not a graph has used them."""
        for path, tensor in tensors.items():
            if is_traceable_wrapper_subclass(tensor):
                names = tensor.__tensor_flatten__()[0]
                self.include({f"{path}.{name}": getattr(tensor, name) for name in names})
            elif _has_elements(tensor) and not self.keeps(tensor):
                self.key(Weight(path, tensor))

    def admit(self, graph: Graph) -> None:
        """Find `changed` for a graph that is about to be compiled. Refuse what would mix."""
        for body in filter(None, (BODIES.get(node.target) for node in graph.calls)):
            if self._bodies.setdefault(body.name, body) != body:
                raise changed_weight_error(body.name)
        known, self.changed, self.asked = set(self.keys), set(), set()
        items = [item for item in graph.used_weights if self._is_hashed(item)]
        tensors = list(map(self._read, items))
        present, is_any_new = content_keys(tensors), False
        for item, tensor in zip(items, tensors, strict=True):
            own, key = label(name := self.name(item), item.tensor), present[identity(tensor)]
            if own not in known:
                is_any_new |= is_layer_weight(item) and not self.keeps(item.tensor)
                self.keys.setdefault(own, key)
            elif key != self.keys[own]:
                if self._is_state(item):  # A parameter becomes state with the value it has now.
                    raise changed_weight_error(name)
                self.changed.add(name)
        # Nothing says what a new weight held earlier, so it goes only with unchanged ones.
        if is_any_new and (first := self._first_changed(known, present)):
            for unknown in self.keys.keys() - known:
                del self.keys[unknown]
            raise changed_weight_error(first)

    def contents(self) -> dict[Hashable, str]:
        """The `content_key` of each weight that was read from the model, by its `identity`."""
        labels = {key: label(name, alias) for key, (name, alias, _) in self._names.items()}
        return {key: self.keys[known] for key, known in labels.items() if known in self.keys}

    def _first_changed(self, labels: set[str], present: Mapping[Hashable, str]) -> str | None:
        """`present` has the keys that were just taken, by `identity`."""
        for name, alias, tensor in self._names.values():
            if (known := label(name, alias)) not in labels or self.keeps(alias):
                continue
            if (present.get(identity(tensor)) or content_key(tensor)) != self.keys[known]:
                return name
        return None

    def _is_state(self, item: Weight) -> bool:
        return item.is_state or self.is_written(item.tensor)

    def _is_hashed(self, item: Weight) -> bool:
        is_models_own = isinstance(item.tensor, Parameter) and not self.keeps(item.tensor)
        return _has_elements(item.tensor) and (is_models_own or not self._is_state(item))

    def _read(self, item: Weight) -> torch.Tensor:
        return self.copy(item) if self.keeps(item.tensor) else item.tensor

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
                if name in self.changed:
                    raise changed_weight_error(name)
                self.copies[name] = shared_copy(item.tensor)
            return self.copies[name]


def changed_weight_error(name: str) -> InputError:
    return InputError(
        f"this call needs a new program, but '{name}' has changed since the model was compiled:"
        " compile the model again"
    )


def _has_elements(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_meta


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
    return isinstance(tensor, Parameter) or (is_number and tensor.dim() > 1)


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
        """A program for which this was asked serves no other values of the weights behind it."""
        self._note_read(node)
        return self.held(node)

    def is_finite(self, node: fx.Node) -> bool:
        if item := weight(node):
            self.snapshot.asked.add(("is finite", identity(item.tensor)))
        return is_finite(item.tensor if item else self.value(node))

    def held(self, node: fx.Node) -> Any:
        """As `value`, for a program to hold. The compiler must not look at its elements."""
        needed, pending = set(), [node]
        while pending:
            current = pending.pop()
            if current not in needed and current not in self._values:
                needed.add(current)
                pending += current.all_input_nodes
        for current in sorted(needed):
            self._values[current] = self._compute(current)
        return self._values[node]

    def _note_read(self, node: fx.Node) -> None:
        if item := weight(node):
            self.snapshot.asked.add(("elements", identity(item.tensor)))

    def _compute(self, node: fx.Node) -> Any:
        if item := weight(node):
            return self.snapshot.copy(item)
        for operand in node.all_input_nodes:
            self._note_read(operand)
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
