"""Notices cheaply that weights have changed since a program folded them."""

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from mlirpipe.import_.capture.patches.hooks import follow_optimizers
from mlirpipe.import_.capture.patches.wrapper_guards import wrapper_of
from mlirpipe.import_.graph.identity import overlap, storage_of
from mlirpipe.runtime.torch.specs import byte_range

SAMPLE_BYTES = 8
"""How many bytes of each weight are compared. They are adjacent, to cost one cache miss."""

_version = attrgetter("_version")
_stamps: dict[int, "weakref.ref[WeightStamp]"] = {}


class WeightStamp:
    """The addresses and version counters of some weights, and a few bytes from each.

    The bytes catch most of the writes that PyTorch does not count: through `.data` or NumPy, to an
    inference tensor, and batch norm's to its statistics.
    """

    def __init__(
        self, weights: Mapping[int, Tensor], on_freed: Callable[[Any], Any] | None = None
    ) -> None:
        """`weights` are plain tensors by any numbers. `on_freed` is called if one is freed."""
        self.addresses = tuple(map(Tensor.data_ptr, weights.values()))
        self._weights = {n: weakref.ref(weight, on_freed) for n, weight in weights.items()}
        # An alias shares the counter, and keeps the address from reuse but not the model alive.
        self._aliases = {n: weight.detach() for n, weight in weights.items()}
        self._by_storage: dict[int, list[int]] = {}
        for number, alias in self._aliases.items():
            self._by_storage.setdefault(id(storage_of(alias)), []).append(number)
        self._written: set[int] = set()

        owners = {n: wrapper_of(weight) for n, weight in weights.items()}
        self._counters = {n: owner.detach() for n, owner in owners.items() if has_version(owner)}
        self._versions = list(map(_version, self._counters.values()))

        self._sampled = [n for n, alias in self._aliases.items() if alias.is_cpu and alias.numel()]
        places = np.array([_sample_addresses(self._aliases[n]) for n in self._sampled], np.intp)
        start, end = (int(places.min()), int(places.max()) + 1) if len(places) else (0, 0)
        # One array spans all the weights, so that one gather reads them. It touches nothing else.
        span: Any = (ctypes.c_uint8 * (end - start)).from_address(start)
        self._memory = np.frombuffer(span, np.uint8)
        self._offsets = places - start
        self._sample = self._memory.take(self._offsets).tobytes()
        if weights:
            follow_optimizers(note_writes)
            _stamps[id(self)] = weakref.ref(self, functools.partial(_stamps.pop, id(self)))

    def holds(self) -> bool:
        """Whether no weight has changed. The caller has seen that they are at `addresses`."""
        return (
            list(map(_version, self._counters.values())) == self._versions
            and self._memory.take(self._offsets).tobytes() == self._sample
            and not self._written
        )

    def holds_for(self, weights: Sequence[Tensor]) -> bool:
        """Whether these are the very tensors that were stamped, and none has changed."""
        return (
            [id(ref()) for ref in self._weights.values()] == list(map(id, weights))
            and tuple(map(Tensor.data_ptr, weights)) == self.addresses
            and self.holds()
        )

    def changed(self) -> set[int]:
        """The numbers of the weights that have been written, or have moved to other memory."""
        places = zip(self._weights.items(), self.addresses, strict=True)
        moved = {n for (n, ref), at in places if (w := ref()) is None or w.data_ptr() != at}
        versions = zip(self._counters.items(), self._versions, strict=True)
        counted = {n for (n, alias), version in versions if alias._version != version}
        samples = np.frombuffer(self._sample, np.uint8).reshape(self._offsets.shape)
        differing = {
            number
            for number, offsets, sample in zip(self._sampled, self._offsets, samples, strict=True)
            if number not in moved and (self._memory.take(offsets) != sample).any()
        }
        return moved | counted | differing | self._written

    def _note_writes(self, written: Mapping[int, list[Tensor]]) -> None:
        """`written` is by the id of each storage."""
        for storage in self._by_storage.keys() & written.keys():
            for number in self._by_storage[storage]:
                if any(overlap(tensor, self._aliases[number]) for tensor in written[storage]):
                    self._written.add(number)


def note_writes(tensors: Iterable[Tensor]) -> None:
    """Tell every stamp of writes that version counters may miss."""
    if stamps := [stamp for each in list(_stamps.values()) if (stamp := each()) is not None]:
        written = defaultdict(list)
        for tensor in tensors:
            written[id(storage_of(tensor))].append(tensor)
        for stamp in stamps:
            stamp._note_writes(written)


def has_version(tensor: Tensor) -> bool:
    """An inference tensor has no version counter, even after an assignment to its `.data`."""
    try:
        return tensor._version >= 0
    except RuntimeError:
        return False


def _sample_addresses(weight: Tensor) -> list[int]:
    """The weight's middle bytes, since a table's first rows are often unchanging padding."""
    start, end = byte_range(weight)
    middle = (end - start) // (2 * SAMPLE_BYTES) * SAMPLE_BYTES
    return [weight.data_ptr() + min(middle + n, end - start - 1) for n in range(SAMPLE_BYTES)]
