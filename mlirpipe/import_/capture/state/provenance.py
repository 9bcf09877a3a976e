"""Numbers values by how they were computed, to tell whether two traced calls do the same."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from mlirpipe.import_.capture.state.places import SCALARS
from mlirpipe.import_.graph.identity import content_key, is_plain, storage_of
from mlirpipe.import_.sizes.sym_numbers import SYM_TYPES
from mlirpipe.runtime.program.structure import contents

_DRAWS = re.compile("rand|normal_?$|uniform|bernoulli|dropout|multinomial|exponential|poisson")


class Provenance(TorchFunctionMode):
    """Equal numbers mean equal values, given equal inputs. A symbolic size counts as its example.

    Numbers belong to storages, so a write through a view reaches all that share the memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}
        self._operands: list[tuple[int, ...]] = []
        self._varying: set[int] = set()
        """The numbers of inputs and random draws, which the next call has other values for."""
        self._stale: set[int] = set()
        self._given: dict[int, tuple[Any, int]] = {}
        self._held: dict[int, tuple[Any, int]] = {}
        """By id, each storage and the number of what it holds."""

    def add_inputs(self, tensors: Iterable[Tensor]) -> None:
        for position, tensor in enumerate(tensors):
            self._varying.add(number := self._number(("input", position)))
            self._hold(tensor, number)

    def add_weight(self, tensor: Tensor) -> None:
        storage = _storage(tensor)
        self._hold(tensor, self._number(("weight", id(storage))))
        self._given[id(storage)] = self._held[id(storage)]

    def varies(self, tensor: Tensor) -> bool:
        return self._contents(tensor) in self._computed_from(self._varying | self._written())

    def end_call(self, assigned: Iterable[Tensor]) -> None:
        """Mark as stale all that came from inputs, draws or state. `assigned` are old buffers."""
        roots = self._varying | self._written() | set(map(self._contents, assigned))
        varying = self._computed_from(roots)
        for key, (storage, number) in self._held.items():
            if number in varying:
                self._stale.add(stale := self._number(("stale", key)))
                self._held[key] = storage, stale
        self._held |= self._given

    def depends_on_inputs(self, number: int) -> bool:
        return number in self._computed_from(self._varying)

    def is_stale(self, number: int) -> bool:
        return number in self._computed_from(self._stale)

    def number_of(self, value: Any, enclosing: tuple[int, ...] = ()) -> int:
        if isinstance(value, Tensor):
            place = (
                (*value.stride(), value.storage_offset()) if _storage(value) is not value else ()
            )
            layout = value.dtype, *map(_example, (*value.shape, *place))
            return self._number(layout, self._contents(value))
        if isinstance(value, (*SCALARS, *SYM_TYPES)):
            return self._number(repr(_example(value)))
        if isinstance(value, torch.fx.GraphModule):
            return self._number(value.code)
        if callable(value) or id(value) in enclosing:
            return self._number(getattr(value, "__qualname__", type(value)))
        if isinstance(value, slice):
            return self.number_of((slice, value.start, value.stop, value.step))
        parts = [part for group in contents(value) for part in group]
        numbers = [self.number_of(item, (*enclosing, id(value))) for _, item in parts]
        keys = repr([key for key, _ in parts] if parts else value)
        return self._number((type(value), keys), *numbers)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        number = self._number(function, self.number_of((args, kwargs)))
        if _DRAWS.search(getattr(function, "__name__", "")):
            self._varying.add(number)
        operands = [(t, t._version) for t in _tensors((args, kwargs)) if not t.is_inference()]
        result = function(*args, **kwargs)
        written = [tensor for tensor, version in operands if tensor._version != version]
        made = [tensor for tensor in _tensors(result) if id(_storage(tensor)) not in self._held]
        for position, tensor in enumerate([*written, *made]):
            self._hold(tensor, self._number(position, number))
        return result

    def _number(self, label: Any, *operands: int) -> int:
        number = self._numbers.setdefault((label, operands), len(self._operands))
        if number == len(self._operands):
            self._operands.append(operands)
        return number

    def _hold(self, tensor: Tensor, number: int) -> None:
        storage = _storage(tensor)
        self._held[id(storage)] = storage, number

    def _contents(self, tensor: Tensor) -> int:
        """A real tensor that no op has made is a constant."""
        if id(_storage(tensor)) not in self._held:
            label = "unknown"
            if not isinstance(tensor, FakeTensor) and _storage(tensor) is not tensor:
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    label = "meta" if tensor.is_meta else content_key(tensor)
            self._hold(tensor, self._number(label))
        return self._held[id(_storage(tensor))][1]

    def _written(self) -> set[int]:
        return {old for key, (_, old) in self._given.items() if self._held[key][1] != old}

    def _computed_from(self, roots: set[int]) -> set[int]:
        found = set(roots)
        for number, operands in enumerate(self._operands):
            if not found.isdisjoint(operands):
                found.add(number)
        return found


def _storage(tensor: Tensor) -> Any:
    is_batched = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return storage_of(tensor) if is_plain(tensor) and not is_batched else tensor


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _example(number: Any) -> Any:
    """A symbolic number's value in the example call, or None if it depends on data."""
    return number.node.hint if isinstance(number, SYM_TYPES) else number
