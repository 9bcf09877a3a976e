"""A model's state, which belongs to the model and not to any one of its graphs.

Each buffer is kept in a slot: a tensor that all the model's programs share. Assigning a buffer, as
in `self.total = self.total + x`, becomes a copy into its slot at the end of the call. A buffer that
gets another shape, or becomes or stops being None or tied to another, moves to another slot, and
the calls after that are traced again.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.nn import Module

from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture.packed_layers import PackedLayers
from mlirpipe.import_.capture.patches.isolation import copy_attributes
from mlirpipe.import_.capture.state.places import SCALARS
from mlirpipe.import_.capture.state.watcher import Watcher
from mlirpipe.import_.graph.graph import Graph, Weight, add_weight, weight
from mlirpipe.import_.graph.identity import identity, overlap, storage_of


def modules_of(root: Module | None) -> dict[str, Module]:
    """By the prefix of their attributes' paths, such as `layers.0.`."""
    named = () if root is None else root.named_modules()
    return {
        f"{path}." if path else "": module
        for path, module in named
        if not isinstance(module, torch.jit.ScriptModule)
    }


def _entries(root: Module | None, table: str) -> dict[str, Any]:
    """By path, what all the modules have in `_buffers`, `_parameters` or `__dict__`."""
    return {
        prefix + name: value
        for prefix, module in modules_of(root).items()
        for name, value in getattr(module, table).items()
    }


class ModelState:
    """What a model is traced with: its present buffers, and all else as it was at first."""

    def __init__(self, root: Module | None) -> None:
        self.modules = modules_of(root)
        self._dicts = {prefix: copy_attributes(vars(m)) for prefix, m in self.modules.items()}
        attributes = _entries(root, "__dict__").items()
        self.attributes = {p: v for p, v in attributes if isinstance(v, (Tensor, *SCALARS))}
        self.parameters: dict[str, Tensor | None] = _entries(root, "_parameters")
        self.packed_layers = PackedLayers(self.modules)
        self._assigned: set[str] = set()
        self._sharing: set[str] = set()
        self._written: set[str] = set()
        buffers = _entries(root, "_buffers")
        for path, tensor in (self.parameters | buffers).items():
            if torch.nn.parameter.is_lazy(tensor):
                raise InputError(f"{path} has no shape yet: call the lazy model once first")
        self._originals = buffers
        self.visits: dict[Hashable, Any] = {}
        """What each kind of call does to Python objects: see `rehearsal`."""
        self.settings: dict[Hashable, tuple[Any, dict[Any, Any]]] = {}
        """Each Python object that a trace has reached, and the values that it held at first."""
        self.changed_places: set[Hashable] = set()
        """The places in those objects that the model itself changes."""
        self._start_from(buffers)

    def _start_from(self, buffers: dict[str, Tensor | None]) -> None:
        # Aliases, which a later `.data = ...` on the model's own tensors leaves alone.
        aliases = {id(t): t.detach() for t in buffers.values() if t is not None}
        self.buffers: dict[str, Tensor | None] = {}
        self.move({path: aliases.get(id(tensor)) for path, tensor in buffers.items()})
        self.first_slots = self.buffers
        others = [*self.parameters.values(), *self.attributes.values()]
        users = Counter(storage_of(t) for t in (*aliases.values(), *others) if torch.is_tensor(t))
        self._slots = weakref.WeakValueDictionary[Hashable, Tensor]()
        for paths, tensor in _tied(self.buffers).items():
            # A copy into memory that another tensor views would change that one too.
            if users[storage_of(tensor)] == 1 and 0 not in tensor.stride():
                self._slots[_slot_key(paths, tensor)] = tensor

    def to_plain(self) -> Any:
        """All of the state but its tensors, for `restore`."""
        scalars = {p: v for p, v in self.attributes.items() if not isinstance(v, Tensor)}
        return scalars, list(self.buffers), (self._assigned, self._sharing, self._written)

    def restore(self, plain: Any, tensors: dict[str, Tensor]) -> None:
        scalars, buffers, (self._assigned, self._sharing, self._written) = plain
        self.attributes |= scalars | {p: t for p, t in tensors.items() if p in self.attributes}
        for path in self.parameters.keys() & tensors.keys():
            self.parameters[path] = torch.nn.Parameter(tensors[path], requires_grad=False)
        self._start_from({path: tensors.get(path) for path in buffers})

    def move(self, slots: dict[str, Tensor | None]) -> None:
        self.buffers = self.buffers | slots
        self.key = frozenset(self.buffers.items())
        """Equal whenever the buffers are in the same slots."""

    def install(self) -> None:
        """Put this state into `modules`. Call it under `private_attributes`."""
        for prefix, module in self.modules.items():
            vars(module).clear()
            vars(module).update(copy_attributes(self._dicts[prefix]), _buffers={})
        tables = {"_buffers": self.buffers, "_parameters": self.parameters}
        for table, values in (tables | {"__dict__": self.attributes}).items():
            for path, value in values.items():
                name = path.rpartition(".")[2]
                getattr(self.modules[path.removesuffix(name)], table)[name] = value

    def held_buffers(self) -> dict[int, tuple[str, Tensor]]:
        """By the id of one of the model's own buffers, its path and the tensor that is installed.

        Other objects may hold the buffer too, as the layers of a transformers cache do.
        """
        found = {}
        for path, original in self._originals.items():
            if original is not None and self.buffers.get(path) is self.first_slots.get(path):
                name = path.rpartition(".")[2]
                found[id(original)] = path, self.modules[path.removesuffix(name)]._buffers[name]
        return found

    def follow(self, graph: Graph, assignments: "Assignments") -> None:
        """Turn the graph's last outputs, which `Assignments.settle` gave, into writes."""
        for path in assignments.used_directly:
            if path in self._assigned:
                raise CompileError(f"the model assigns {path}, and uses its old tensor elsewhere")
            # An assignment must leave the old tensor to the object that holds it.
            for key in [key for key, slot in self._slots.items() if slot is self.buffers[path]]:
                del self._slots[key]
        self._refuse_lost_views(graph, assignments)
        count = len(graph.outputs) - len(assignments.targets)
        graph.outputs, values = graph.outputs[:count], graph.outputs[count:]
        graph.moves = dict.fromkeys(assignments.cleared)
        for (paths, tensor, is_buffer), value in zip(assignments.targets, values, strict=True):
            if is_buffer:
                tensor = self._slot(paths, tensor)
                graph.moves |= {p: tensor for p in paths if self.buffers.get(p) is not tensor}
            elif paths[0] in self.parameters:
                tensor = self.parameters[paths[0]]
            graph.writes[_placeholder(graph, Weight(paths[0], tensor, is_state=True))] = value

    def _slot(self, paths: tuple[str, ...], like: Tensor) -> Tensor:
        with torch.inference_mode(False):
            fresh = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        return self._slots.setdefault(_slot_key(paths, like), fresh)

    def _refuse_lost_views(self, graph: Graph, assignments: "Assignments") -> None:
        """Slots hold copies, so a write in place would not reach a buffer assigned as a view."""
        targets = {storage_of(item.tensor) for node in graph.writes if (item := weight(node))}
        stored = (self.buffers | self.parameters).items()
        written = self._written | {
            p for p, t in stored if t is not None and storage_of(t) in targets
        }
        assigned = self._assigned.union(*(paths for paths, *_ in assignments.targets))
        sharing = self._sharing | assignments.sharing
        if sharing and (both := written & (assigned | sharing)):
            raise CompileError(
                f"the model assigns {' and '.join(sorted(sharing))} views of the same memory, and "
                f"writes {min(both)} in place; assign a clone() instead"
            )
        self._written, self._assigned, self._sharing = written, assigned, sharing


class Assignments:
    """What one traced call assigns. Make it as the call starts, and `settle` it at the end."""

    def __init__(self, root: Module | None) -> None:
        self._root = root
        self._buffers, self._parameters, self._attributes = (
            _entries(root, table) for table in ("_buffers", "_parameters", "__dict__")
        )
        self.targets: list[tuple[tuple[str, ...], Any, bool]] = []
        """For each new value: the paths that get it, a tensor, and whether they are buffers."""
        self.cleared: list[str] = []
        """The buffers that become None."""
        self.sharing: set[str] = set()
        """The buffers that are left as views of each other, or of a parameter."""
        self.forgotten: list[str] = []
        """The parameters that were assigned."""
        self.used_directly: set[str] = set()

    def settle(self, watcher: Watcher, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The new value for each of `targets`."""
        values = [*self._settle_buffers(watcher), *self._settle_data(watcher, inputs)]
        parameters = _entries(self._root, "_parameters")
        self.forgotten = [p for p, t in self._parameters.items() if parameters.get(p) is not t]
        self.used_directly = watcher.used_directly
        return values

    def buffers_now(self, watcher: Watcher) -> list[Tensor | None]:
        return [*map(watcher.current, _entries(self._root, "_buffers").values())]

    def rewind(self, varies: Callable[[Tensor], bool], first: dict[str, Any]) -> list[Tensor]:
        """Put back the old buffers, and return them. A regrown constant table stays as it is."""
        found = []
        for prefix, module in modules_of(self._root).items():
            for name, new in module._buffers.items():
                old = self._buffers.get(path := prefix + name)
                is_table = new is not None and new.shape != getattr(first.get(path), "shape", None)
                if new is not old and not (is_table and not varies(new)):
                    module._buffers[name] = old
                    found += [] if old is None else [old]
        return found

    def undo(self) -> None:
        """Restore the tensors that export expects to find."""
        for prefix, module in modules_of(self._root).items():
            tables = (module._buffers, module._parameters)
            for table, before in zip(tables, (self._buffers, self._parameters), strict=True):
                for name in list(table):
                    if prefix + name in before:
                        table[name] = before[prefix + name]
                    else:
                        del table[name]

    def _settle_buffers(self, watcher: Watcher) -> Iterator[Tensor]:
        buffers, before = _entries(self._root, "_buffers"), _tied(self._buffers)
        self.cleared = [
            p for p, t in self._buffers.items() if t is not None and buffers.get(p) is None
        ]
        values = {paths: watcher.current(tensor) for paths, tensor in _tied(buffers).items()}
        for paths, value in values.items():
            if value is before.get(paths):
                continue
            if not all(isinstance(size, int) for size in value.shape):
                raise CompileError(
                    f"the model gives its buffer {paths[0]} a shape that is not fixed"
                )
            others = {other[0]: tensor for other, tensor in values.items() if other != paths}
            for path, tensor in (others | self._parameters).items():
                if tensor is not None and overlap(value, tensor):
                    self.sharing |= {*paths, path}
            self.targets.append((paths, value, True))
            yield value

    def _settle_data(self, watcher: Watcher, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
        """`.data = ...` on a parameter or a plain tensor is followed as a write in place."""
        paths = {id(t): path for path, t in (self._attributes | self._parameters).items()}
        for old, new in watcher.new_data.values():
            if any(old is tensor for tensor in inputs):
                raise CompileError("the model assigns the .data of an input; use copy_ instead")
            if id(old) in paths or not isinstance(old, FakeTensor):
                path = paths.get(id(old), "")
                if not path or (old.shape, old.dtype) != (new.shape, new.dtype):
                    raise not_a_buffer(path or "the .data of a tensor")
                self.targets.append(((path,), old, False))
                yield new


def not_a_buffer(path: str) -> CompileError:
    return CompileError(f"the model reads and assigns {path}; register it as a buffer")


def refuse_overlapping_writes(graph: Graph) -> None:
    """The graph takes its weights as separate tensors, so a write to one misses the others."""
    used = graph.used_weights
    for written, other in itertools.product([item for item in used if item.is_state], used):
        if other is not written and overlap(written.tensor, other.tensor):
            first, second = (item.name or "a tensor with no name" for item in (written, other))
            raise CompileError(
                f"the model writes {first} and also uses {second}, which shares its memory; "
                "keep one buffer, and take the views in forward()"
            )


def _placeholder(graph: Graph, item: Weight) -> fx.Node:
    """The node for a tensor that the graph writes, which it may not have read."""
    for node in graph.nodes.find_nodes(op="placeholder"):
        known, is_used = weight(node), node.users or node in graph.writes
        if is_used and known and identity(known.tensor) == identity(item.tensor):
            node.meta["weight"] = item
            return node
    return add_weight(graph.nodes, item)


def _tied(buffers: dict[str, Any]) -> dict[tuple[str, ...], Tensor]:
    """Each distinct tensor, by all the paths that hold it."""
    paths: dict[int, list[str]] = {}
    for path, tensor in buffers.items():
        if tensor is not None:
            paths.setdefault(id(tensor), []).append(path)
    return {tuple(sorted(group)): buffers[group[0]] for group in paths.values()}


def _slot_key(paths: tuple[str, ...], tensor: Tensor) -> Hashable:
    return paths, tuple(tensor.shape), tensor.dtype, tensor.device
