"""Runs one CPU plan on its own, for the tuner and for tools."""

import itertools
from collections.abc import Sequence

import numpy as np

from mlirpipe.runtime.calls.entry import Linked
from mlirpipe.runtime.cpu.architectures import require_features
from mlirpipe.runtime.cpu.image import ImageWriter, Sizes
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.cpu.native.layout import Op
from mlirpipe.runtime.cpu.native.python_host import Mode
from mlirpipe.runtime.cpu.plan_assembly import write_plan
from mlirpipe.runtime.program.plan import Plan, Tensors
from mlirpipe.runtime.torch.adapter import TORCH

_MOST_DIMS = 64
"""torch's limit. A plan alone does not say how its tensors are shaped."""


class CpuExecutor:
    def __init__(self, plan: Plan) -> None:
        require_features(plan.features)
        self.plan = plan
        self._linked: dict[tuple[int, ...], _LinkedPlan] = {}

    def run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
        self._for(inputs, outputs, sizes).run(*inputs, *outputs, *sizes, 0)

    def time_steps(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> list[float]:
        starts, ends = self.time_rows(inputs, outputs, sizes)
        return np.diff(ends[starts]).tolist()

    def time_rows(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> tuple[list[int], np.ndarray]:
        """Each step's first phase among all, and the seconds at the start and after each phase."""
        linked = self._for(inputs, outputs, sizes)
        clock = np.zeros(linked.starts[-1] + 1, np.int64)
        linked.run(*inputs, *outputs, *sizes, clock.ctypes.data)
        # The rows of a schedule that was not chosen have no time.
        return linked.starts, (np.maximum.accumulate(clock) - clock[0]) / 1e9

    def _for(self, *operands: Sequence[object]) -> "_LinkedPlan":
        if (counts := tuple(map(len, operands))) not in self._linked:
            self._linked[counts] = _LinkedPlan(self.plan, *counts)
        return self._linked[counts]


class _LinkedPlan(Linked):
    """It takes the inputs, the outputs, the sizes and the address for the clock, unchecked."""

    def __init__(self, plan: Plan, inputs: int, outputs: int, sizes: int) -> None:
        super().__init__(TORCH)
        image = ImageWriter()
        image.rank = _MOST_DIMS
        slots = [image.slot() for _ in range(inputs + outputs + sizes + 1)]
        for position, slot in enumerate(slots):
            image.emit(Op.INPUT, slot, position)
        image.emit(Op.ACCEPT)
        *symbols, clock = (image.compute(Op.ITEM, slot) for slot in slots[inputs + outputs :])
        values = Sizes(image, dict(zip(itertools.count(), symbols)))
        self.starts = write_plan(plan, slots[:inputs], slots[inputs:], values, self, clock)
        image.emit(Op.RETURN)
        self._link(image)

    def run(self, *operands: object) -> None:
        linker().find((self.native,), operands, None, Mode.RUN)
