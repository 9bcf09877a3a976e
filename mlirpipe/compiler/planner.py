"""Lays out a sequence of kernel calls: which weights they read, and where their results live."""

from collections.abc import Mapping, Sequence

import torch

from mlirpipe.compiler.building import BuiltKernel, KernelSource
from mlirpipe.compiler.weights import ConstantKernel, Derived, Recipe, WeightStore
from mlirpipe.index_ir.evaluate import literal_value
from mlirpipe.index_ir.tensor import Call, CallResult, Graph, Literal, Tensor, storage_of
from mlirpipe.runtime.plan import ALIGNMENT, Slot, Step
from mlirpipe.runtime.rounding import ceil_div

_NOTHING = Slot("arena", 0, 0)


class _Arena:
    """Hands out the lowest offset that fits, which is often memory that is still in cache."""

    def __init__(self) -> None:
        self.live: list[Slot] = []
        self.nbytes = 0

    def take(self, nbytes: int) -> Slot:
        offset = 0
        for other in sorted(self.live, key=lambda slot: slot.position):
            if offset + nbytes <= other.position:
                break
            offset = ceil_div(other.position + other.nbytes, ALIGNMENT) * ALIGNMENT
        self.live.append(Slot("arena", offset, nbytes))
        self.nbytes = max(self.nbytes, offset + nbytes)
        return self.live[-1]

    def release(self, slot: Slot) -> None:
        if slot in self.live:
            self.live.remove(slot)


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
        self._slots = {t: Slot("input", i, t.nbytes) for i, t in enumerate(inputs)}
        self._slots |= {
            storage_of(t): Slot("output", i, t.nbytes) for i, t in enumerate(graph.results)
        }
        self._kernels: dict[str, ConstantKernel] = {}
        self._weight_slots: dict[str, Slot] = {}
        self.arena = _Arena()
        self.weights: list[torch.Tensor] = []
        self.unread: dict[tuple[int, int], Recipe] = {}

    def steps(
        self,
        calls: Sequence[Call],
        built: Mapping[str, BuiltKernel],
        flops: Mapping[str, int | None],
    ) -> list[Step]:
        last_reader = {storage_of(operand): call for call in calls for operand in call.operands}
        steps: list[Step] = []
        for call in calls:
            kernel, operands = built[call.callee], list(map(storage_of, call.operands))
            reads = [
                _NOTHING if i in kernel.unread else self._read(t) for i, t in enumerate(operands)
            ]
            for position in kernel.unread:
                if position < len(operands) and operands[position].is_constant:
                    self.unread[len(steps), position] = self._recipe(operands[position])
            for prepared in kernel.prepared:
                sources = [operands[position] for position in prepared.operands]
                reads.append(self._weight(self._derived(prepared.source, sources)))
            for result in call.results:
                self._slots[result] = self._slots.get(result) or self.arena.take(result.nbytes)
            workspace = [self.arena.take(nbytes) for nbytes in kernel.code.workspace_bytes]
            writes = [self._slots[result] for result in call.results] + workspace
            steps.append(
                Step(call.callee, tuple(reads), tuple(writes), scopes_of(call), flops[call.callee])
            )
            finished = [t for t in {*operands, *call.results} if last_reader.get(t, call) is call]
            for slot in [*workspace, *(self._slots[t] for t in finished if t in self._slots)]:
                self.arena.release(slot)
        return steps

    def _read(self, tensor: Tensor) -> Slot:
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


def scopes_of(call: Call) -> tuple[str, ...]:
    return tuple(dict.fromkeys(o.scope for o in call.origins if o.scope is not None))
