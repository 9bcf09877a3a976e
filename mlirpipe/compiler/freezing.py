"""The programs of a `torch.compile` graph, which hold only while the weights that they fold do.

The models of one class share their graphs, so a graph has programs for each set of weights. Every
call checks its set's stamp. After a change the weights are folded again, unless they look like
state: those are thawed, which means that calls read them from then on.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mlirpipe.compiler.variants import CACHED_VARIANTS, Variant
from mlirpipe.import_.capture.state.weight_stamp import WeightStamp, has_version
from mlirpipe.runtime.calls.program_set import ProgramSet

FEW_CALLS = 100
"""Folding weights takes seconds, which pays only if more calls than this follow."""
QUICK_CHANGES = 3
"""A weight is thawed once it has changed this many times, at most `FEW_CALLS` calls apart."""

_graphs: "weakref.WeakSet[FrozenWeights]" = weakref.WeakSet()


@dataclass
class Folded:
    """The programs for one set of weights."""

    stamp: WeightStamp
    programs: ProgramSet[Variant] = field(default_factory=lambda: ProgramSet(CACHED_VARIANTS))
    contents: dict[Hashable, str] = field(default_factory=dict)
    """The hash of each weight that the programs fold, by its `identity`."""

    def add(self, variant: Variant, contents: dict[Hashable, str]) -> None:
        """Also drops the programs of any graph that hashed one of these weights differently.

        A compile reads the weights whole, so it may show a write that the stamps have missed.
        """
        for other in (each for graph in _graphs for each in list(graph._folded.values())):
            if any(contents.get(weight, key) != key for weight, key in other.contents.items()):
                other.programs.clear()
                other.contents = {}
        self.contents |= contents
        self.programs.add(None, variant.entry(), variant)


class FrozenWeights:
    """One graph's frozen weights, if any, by their positions among its inputs."""

    def __init__(self, positions: Collection[int], buffers: Collection[int]) -> None:
        self.positions = tuple(sorted(positions))
        self._buffers = set(buffers)
        self._folded: dict[tuple[int, ...], Folded] = {}
        """By the addresses of the weights."""
        self._last: dict[int, weakref.ref[Tensor]] = {}
        """The weights that were folded last."""
        self._calls, self._quick_changes = 0, Counter[int]()

    def run(self, inputs: list[Any]) -> Any:
        """The outputs of a call, or `NotImplemented` if it has no program yet. Takes no lock."""
        if (folded := self.current(inputs)) is None:
            return NotImplemented
        self._calls += 1
        return folded.programs.run(inputs)

    def current(self, inputs: Sequence[Any]) -> Folded | None:
        """The programs for these weights, if still valid. Every call asks, so it loops in C."""
        folded = self._folded.get(
            tuple(map(Tensor.data_ptr, map(inputs.__getitem__, self.positions)))
        )
        return folded if folded is not None and folded.stamp.holds() else None

    def fold(self, inputs: Sequence[Any]) -> Folded:
        """The set for these weights, after thawing any that look like state. Hold `compiling`."""
        if folded := self.current(inputs):
            return folded
        # All graphs are swept, or one that is never called again would hold the old weights.
        for graph in _graphs:
            graph._drop_outdated()
        self._note_change(self._assigned(inputs))
        # Nothing would show a write to one element of a buffer that has no version counter.
        self._thaw({n for n in self._buffers & {*self.positions} if not has_version(inputs[n])})
        weights = {position: inputs[position] for position in self.positions}
        self._last = {position: weakref.ref(weight) for position, weight in weights.items()}
        graph_reference = weakref.ref(self)

        def forget(_freed: Any) -> None:
            if (graph := graph_reference()) is not None:
                graph._folded.pop(addresses, None)

        folded = Folded(WeightStamp(weights, forget))
        addresses = folded.stamp.addresses
        self._folded[addresses] = folded
        _graphs.add(self)
        return folded

    def _drop_outdated(self) -> None:
        changed: set[int] = set()
        for addresses, folded in list(self._folded.items()):
            if positions := folded.stamp.changed():
                self._folded.pop(addresses, None)
                changed |= positions
        self._note_change(changed)

    def _assigned(self, inputs: Sequence[Any]) -> set[int]:
        """The weights replaced since the last fold. If most are, it is another model: none."""
        kept = {n for n in self.positions if n in self._last and self._last[n]() is inputs[n]}
        new = (self._last.keys() & self.positions) - kept
        kept_bytes, new_bytes = (sum(inputs[n].nbytes for n in each) for each in (kept, new))
        return new if new <= self._buffers or new_bytes < kept_bytes else set()

    def _note_change(self, changed: set[int]) -> None:
        if not changed:
            return
        if self._calls > FEW_CALLS:
            self._quick_changes.clear()
        self._calls = 0
        self._quick_changes.update(changed)
        # A new checkpoint changes parameters too, so buffers that change alone are state.
        if not changed <= self._buffers:
            changed = {n for n in changed if self._quick_changes[n] >= QUICK_CHANGES}
        self._thaw(changed)

    def _thaw(self, positions: set[int]) -> None:
        if not positions.isdisjoint(self.positions):
            self._folded = {}
            self.positions = tuple(n for n in self.positions if n not in positions)
