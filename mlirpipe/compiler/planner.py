"""Lays out a sequence of kernel calls: which weights they read, and where their results live."""

import math
from collections.abc import Mapping, Sequence

import torch

from mlirpipe.compiler.arena import Arena, Place
from mlirpipe.compiler.building import BuiltKernel, KernelSource
from mlirpipe.compiler.ordering import overlaps
from mlirpipe.compiler.weights import ConstantKernel, Derived, Recipe, WeightStore
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.evaluate import literal_value
from mlirpipe.index_ir.tensor import Call, CallResult, Graph, Literal, Tensor, storage_of
from mlirpipe.passes.memory import first_value
from mlirpipe.runtime.plan import Slot, Step
from mlirpipe.runtime.sizes import Size, largest, value_of

_NOTHING = Slot("arena", 0, 0)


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
        built: Mapping[str, BuiltKernel],
        flops: Mapping[str, Size | None],
    ) -> list[Step]:
        last_reader = {first_value(operand): call for call in calls for operand in call.operands}
        planned = []
        for number, call in enumerate(calls):
            kernel, operands = built[call.callee], list(map(first_value, call.operands))
            reads = [
                _NOTHING if i in kernel.unread else self._read(t) for i, t in enumerate(operands)
            ]
            for position in kernel.unread:
                if position < len(operands) and operands[position].is_constant:
                    self.unread[number, position] = self._recipe(operands[position])
            for prepared in kernel.prepared:
                sources = [operands[position] for position in prepared.operands]
                reads.append(self._weight(self._derived(prepared.source, sources)))
            results = [] if call.updates else call.results
            for result in results:
                self._slots[result] = self._slots.get(result) or self._arena.take(_room(result))
            needed = [value_of(nbytes, call.sizes) for nbytes in kernel.code.workspace_bytes]
            workspace = list(map(self._arena.take, needed))
            planned.append((reads, [self._slots[result] for result in results] + workspace))
            finished = [t for t in {*operands, *results} if last_reader.get(t, call) is call]
            for place in [*workspace, *map(self._slots.get, finished)]:
                self._arena.release(place)
        self.arena_bytes = self._arena.finish()
        changed = [
            (reads, reads[:1] + writes if call.updates else writes)
            for call, (reads, writes) in zip(calls, planned, strict=True)
        ]
        return [
            Step(
                call.callee,
                tuple(map(_slot, reads)),
                tuple(map(_slot, writes)),
                scopes_of(call),
                value_of(flops[call.callee], call.sizes),
                tuple(call.sizes),
                count,
            )
            for call, (reads, writes), count in zip(calls, planned, overlaps(changed), strict=True)
        ]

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


def _room(tensor: Tensor) -> Size:
    """Even an empty tensor has the elements that clamped indices read."""
    return math.prod(largest(1, size) for size in tensor.shape) * BYTES[tensor.dtype]


def _slot(place: Slot | Place) -> Slot:
    return place.slot if isinstance(place, Place) else place


def scopes_of(call: Call) -> tuple[str, ...]:
    return tuple(dict.fromkeys(o.scope for o in call.origins if o.scope is not None))
