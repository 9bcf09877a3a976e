"""Lays out a sequence of kernel calls: which weights they read, and where their results live."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from mlirpipe.compiler.arena import Arena, Place
from mlirpipe.compiler.building import BuiltKernel, KernelSource
from mlirpipe.compiler.constant_kernels import ConstantKernel
from mlirpipe.compiler.kernel import KernelUse
from mlirpipe.compiler.ordering import overlaps
from mlirpipe.compiler.weights import Derived, Recipe, WeightStore
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.evaluate import literal_value
from mlirpipe.index_ir.tensor import Call, CallResult, Graph, Literal, Tensor, storage_of
from mlirpipe.mlir.locations import source_lines
from mlirpipe.passes.forming.memory import first_value
from mlirpipe.records.ranges import Bounds, margins_of
from mlirpipe.runtime.program.plan import Alternative, Slot, Step
from mlirpipe.sizes import Size, divided, is_static, largest, value_of

_NOTHING = Slot("arena", 0, 0)


class Scheduled(NamedTuple):
    """One build of a kernel, for the sizes at which `bounds` hold."""

    name: str
    built: BuiltKernel
    bounds: Bounds


_Places = list[Slot | Place]


class Planner:
    def __init__(
        self,
        graph: Graph,
        weights: Mapping[Tensor, Recipe],
        constant_kernels: Mapping[str, KernelSource],
        store: WeightStore,
    ) -> None:
        self._recipes, self._constant_kernels, self._store = dict(weights), constant_kernels, store
        inputs = [argument for argument in graph.arguments if argument not in weights]
        self._slots: dict[Tensor, Slot | Place] = {
            tensor: Slot("input", n, _room(tensor)) for n, tensor in enumerate(inputs)
        }
        for position, result in enumerate(graph.results):
            if position not in graph.updates:
                self._slots[first_value(result)] = Slot("output", position, _room(result))
        self._kernels: dict[str, ConstantKernel] = {}
        self._weight_slots: dict[str, Slot] = {}
        self._arena = Arena()
        self.arena_bytes: Size = 0
        self.weights: list[torch.Tensor] = []
        self.unread: dict[tuple[int, int], Recipe] = {}

    def steps(
        self,
        calls: Sequence[Call],
        schedules: Mapping[str, Sequence[Scheduled]],
        uses: Mapping[str, KernelUse],
    ) -> list[Step]:
        """The first of a kernel's `schedules` is for the sizes that the others are not for."""
        last_reader = {first_value(operand): call for call in calls for operand in call.operands}
        planned, touched = [], []
        for number, call in enumerate(calls):
            operands = list(map(first_value, call.operands))
            kernels = [each.built for each in schedules[call.callee]]
            reads = [self._reads(kernel, operands) for kernel in kernels]
            for position in kernels[0].unread:
                if position < len(operands) and operands[position].is_constant:
                    self.unread[number, position] = self._recipe(operands[position])
            results = [] if call.updates else call.results
            for result in results:
                self._slots[result] = self._slots.get(result) or self._arena.take(_room(result))
            written: _Places = [self._slots[result] for result in results]
            workspace, parts = self._workspace(schedules[call.callee], call.sizes)
            writes = [written + own for own in parts]
            planned.append(list(zip(reads, writes, strict=True)))
            changed = reads[0][:1] if call.updates else written
            touched.append((list(itertools.chain(*reads)), changed + workspace))
            finished = [t for t in {*operands, *results} if last_reader.get(t, call) is call]
            for place in [*workspace, *map(self._slots.get, finished)]:
                self._arena.release(place)
        self.arena_bytes = self._arena.finish()
        return [
            _step(call, schedules[call.callee], places, uses[call.callee], count)
            for call, places, count in zip(calls, planned, overlaps(touched), strict=True)
        ]

    def _workspace(
        self, schedules: Sequence[Scheduled], sizes: Sequence[Size]
    ) -> tuple[_Places, list[_Places]]:
        """The places that one call's schedules share, and each one's buffers in them."""
        room: dict[tuple[int, bool], Size] = {}
        buffers: list[list[tuple[tuple[int, bool], Size]]] = []
        for each in schedules:
            buffers.append(own := [])
            for position, nbytes in enumerate(each.built.code.workspace_bytes):
                most = value_of(_at_most(nbytes, each.bounds), sizes)
                key = position, is_static(most)  # The arena keeps these two kinds apart.
                room[key] = largest(room.get(key, 0), most)
                own.append((key, value_of(nbytes, sizes)))
        places = {key: self._arena.take(nbytes) for key, nbytes in room.items()}
        parts: list[_Places] = [[Place(places[k].start, n) for k, n in own] for own in buffers]
        return list(places.values()), parts

    def _reads(self, kernel: BuiltKernel, operands: Sequence[Tensor]) -> _Places:
        reads = [_NOTHING if i in kernel.unread else self._read(t) for i, t in enumerate(operands)]
        for prepared in kernel.prepared:
            sources = [operands[position] for position in prepared.operands]
            reads.append(self._weight(self._derived(prepared.source, sources)))
        return reads

    def _read(self, tensor: Tensor) -> Slot | Place:
        return self._weight(self._recipe(tensor)) if tensor.is_constant else self._slots[tensor]

    def _weight(self, recipe: Recipe) -> Slot:
        if recipe.key not in self._weight_slots:
            value = self._store.get(recipe)
            self._weight_slots[recipe.key] = Slot("weight", len(self.weights), value.nbytes)
            self.weights.append(value)
        return self._weight_slots[recipe.key]

    def _recipe(self, tensor: Tensor) -> Recipe:
        if tensor not in self._recipes:
            if isinstance(tensor, Literal):
                self._recipes[tensor] = self._store.literal(literal_value(tensor))
            else:
                assert isinstance(tensor, CallResult)
                source = self._constant_kernels[tensor.call.callee]
                self._recipes[tensor] = self._derived(source, tensor.call.operands)
        return self._recipes[tensor]

    def _derived(self, source: KernelSource, operands: Sequence[Tensor]) -> Recipe:
        kernel = self._kernels.setdefault(source.key, ConstantKernel(source))
        return Derived(kernel, [self._recipe(storage_of(operand)) for operand in operands])


def _step(
    call: Call,
    schedules: Sequence[Scheduled],
    places: Sequence[tuple[_Places, _Places]],
    use: KernelUse,
    overlapped: int,
) -> Step:
    shared = scopes_of(call), value_of(use.flops, call.sizes), tuple(call.sizes), overlapped
    lines = source_lines(call.origins)
    usual, *others = (
        Step(each.name, tuple(map(_slot, reads)), tuple(map(_slot, writes)), *shared, lines=lines)
        for each, (reads, writes) in zip(schedules, places, strict=True)
    )
    alternatives = tuple(
        Alternative(tuple(value_of(margin, call.sizes) for margin in margins_of(each.bounds)), step)
        for each, step in zip(schedules[1:], others, strict=True)
    )
    return replace(usual, alternatives=alternatives, reduced_flops=_reduced_flops(call, use))


def _at_most(nbytes: Size, bounds: Bounds) -> Size:
    """A limit on `nbytes` within `bounds`. A split for few rows must not reserve room for many."""
    for size, (_, below) in bounds.items():
        if below and not is_static(size) and (parts := divided(nbytes, size))[1] == 0:
            nbytes = parts[0] * (below - 1)
    return nbytes


def _reduced_flops(call: Call, use: KernelUse) -> tuple[Size, ...]:
    flops: dict[str | None, Size] = dict.fromkeys(scopes_of(call), 0)
    # Reductions come first among the origins of every call, so their positions agree.
    for origin, count in zip(call.origins, use.reduced_flops, strict=False):
        if origin.scope in flops:
            flops[origin.scope] += value_of(count, call.sizes)
    return tuple(flops.values()) if len(flops) > 1 else ()


def _room(tensor: Tensor) -> Size:
    """Even an empty tensor has the elements that clamped indices read."""
    return math.prod(largest(1, size) for size in tensor.shape) * BYTES[tensor.dtype]


def _slot(place: Slot | Place) -> Slot:
    return place.slot if isinstance(place, Place) else place


def scopes_of(call: Call) -> tuple[str, ...]:
    return tuple(dict.fromkeys(o.scope for o in call.origins if o.scope is not None))
