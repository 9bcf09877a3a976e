"""A plan on a device, with its launches written once for all sizes and addresses."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from mlirpipe.runtime.gpu.driver import ZERO, Call, Driver, Function, Mapped, Pointer
from mlirpipe.runtime.gpu.library import LibraryProduct
from mlirpipe.runtime.gpu.limits import POINTER_ALIGNMENT, resident_blocks
from mlirpipe.runtime.program.plan import Launch, LibraryCall, Plan, Scalar, Slot, Step, TensorMap
from mlirpipe.sizes import Size, Symbolic, evaluator, is_static, largest, smallest, value_of

STATUS_BYTES = 4

_in_plan = functools.lru_cache(maxsize=1 << 12)(value_of)
"""A kernel's size in the plan's symbols. Repeated layers ask for the same ones."""


class LoadedPlan:
    """Each size and address has a position in a table of values, which its `Call`s refer to."""

    def __init__(
        self,
        plan: Plan,
        driver: Driver,
        functions: dict[str, list[Function]],
        weights: Sequence[torch.Tensor],
    ) -> None:
        self.plan, self.driver, self.weights = plan, driver, weights
        self._positions: dict[Hashable, int] = {0: ZERO}
        self.arena, self.status = self._at(("arena", 0)), self._at(("status", 0))
        self.arena_bytes = self._at(plan.arena_bytes)
        self.calls = [
            [
                self._call(number, *pair)
                for pair in zip(
                    plan.kernels[step.kernel].launches, functions[step.kernel], strict=True
                )
            ]
            for number, step in enumerate(plan.steps)
        ]
        """For each step."""
        self.products = {
            number: self._product(number, library)
            for number, step in enumerate(plan.steps)
            if (library := plan.kernels[step.kernel].library)
        }
        """By step, those that cuBLAS computes."""
        self.operands = self._operands()
        """By space and number, where an input's or output's address and least size are."""
        self.varying_grids = {
            call.grid: call.step
            for calls in reversed(self.calls)
            for call in calls
            if not is_static(*call.launch.grid)
        }
        """Each with the first step that has it."""
        symbolic = {size: n for size, n in self._positions.items() if isinstance(size, Symbolic)}
        self.varying, self.evaluate = list(symbolic.values()), evaluator(list(symbolic))
        """The positions of the run-time sizes, and a function from the symbols to their values."""
        addresses: dict[Hashable, int] = {
            ("weight", n): w.data_ptr() for n, w in enumerate(weights)
        }
        self.initial = [k if isinstance(k, int) else addresses.get(k, 0) for k in self._positions]

    def _at(self, size_or_tensor: Hashable) -> int:
        return self._positions.setdefault(size_or_tensor, len(self._positions))

    def _each(self, step: Step, sizes: Sequence[Size]) -> tuple[int, ...]:
        """For sizes in the symbols of the step's kernel."""
        return tuple(self._at(_in_plan(size, step.sizes)) for size in sizes)

    def _call(self, number: int, launch: Launch, function: Function) -> Call:
        step, grid = self.plan.steps[number], launch.grid
        if launch.is_persistent:
            grid = (smallest(grid[0], resident_blocks(launch, self.driver)), *grid[1:])
        arguments = [self._argument(number, each) for each in launch.arguments]
        return Call(step, function, launch, self._each(step, grid), arguments)

    def _product(self, number: int, library: LibraryCall) -> LibraryProduct:
        operands = [
            (self._pointer(number, slot), self._each(self.plan.steps[number], (*shape, *strides)))
            for slot, shape, strides in library.operands
        ]
        return LibraryProduct(library.dtype, self.driver.device, operands)

    def _argument(self, number: int, wanted: int | Scalar | TensorMap) -> Pointer | Mapped | int:
        step = self.plan.steps[number]
        if isinstance(wanted, int):
            return self._pointer(number, wanted)
        if isinstance(wanted, Scalar):
            return self._each(step, [wanted.value])[0]
        start = _offset(step.slots[wanted.slot]) + _in_plan(wanted.offset, step.sizes)
        shape, strides = self._each(step, wanted.shape), self._each(step, wanted.strides)
        described = replace(wanted, offset=self._at(start), shape=shape, strides=strides)
        return Mapped(self._pointer(number, wanted.slot), described)

    def _pointer(self, number: int, position: int) -> Pointer:
        step = self.plan.steps[number]
        if position == len(step.slots):
            offset = self._at(POINTER_ALIGNMENT * number)
            return Pointer(self.status, offset, self._at(STATUS_BYTES), True)
        slot = step.slots[position]
        base = self.arena if slot.space == "arena" else self._at((slot.space, slot.position))
        is_written = position >= len(step.reads) or not (position or step.writes)  # Or updated.
        return Pointer(base, self._at(_offset(slot)), self._at(slot.nbytes), is_written)

    def _operands(self) -> dict[tuple[str, int], tuple[int, int]]:
        needed: dict[tuple[str, int], dict[Size, None]] = {}
        for slot in (slot for step in self.plan.steps for slot in step.slots):
            if slot.space in ("input", "output"):
                needed.setdefault((slot.space, slot.position), {})[slot.nbytes] = None
        return {key: (self._at(key), self._at(largest(*sizes))) for key, sizes in needed.items()}


def _offset(slot: Slot) -> Size:
    return slot.position if slot.space == "arena" else 0
