"""Picks, for the sizes of a call, among the schedules that a plan's steps have."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from mlirpipe.runtime.program.plan import Executor, Plan, Step, Tensors
from mlirpipe.sizes import Size, evaluator

T = TypeVar("T")


def by_sizes(plan: Plan, make: Callable[[Plan], T]) -> Callable[[Sequence[int]], T]:
    """Gives what `make` made of the plan for some sizes, which has no alternatives left."""
    margins = list({m: 0 for step in plan.steps for a in step.alternatives for m in a.margins})
    if not margins:
        only = make(plan)
        return lambda _sizes: only
    evaluate = evaluator(margins)

    @functools.cache
    def made(holds: tuple[bool, ...]) -> T:
        true = {margin for margin, is_true in zip(margins, holds, strict=True) if is_true}
        steps = tuple(_chosen(step, true) for step in plan.steps)
        kernels = {step.kernel: plan.kernels[step.kernel] for step in steps}
        return make(replace(plan, steps=steps, kernels=kernels))

    return lambda sizes: made(tuple(value >= 0 for value in evaluate(sizes)))


def _chosen(step: Step, true: set[Size]) -> Step:
    found = (each.step for each in step.alternatives if true.issuperset(each.margins))
    return next(found, replace(step, alternatives=()))


def switching(plan: Plan, executor_for: Callable[[Plan], Executor]) -> Executor:
    """`executor_for` need not know of alternatives."""
    has_alternatives = any(step.alternatives for step in plan.steps)
    return _Switching(by_sizes(plan, executor_for)) if has_alternatives else executor_for(plan)


class _Switching:
    takes_any_order = True

    def __init__(self, executor_at: Callable[[Sequence[int]], Executor]) -> None:
        self._executor_at = executor_at

    def run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
        self._executor_at(sizes).run(inputs, outputs, sizes)

    def time_steps(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> list[float]:
        return self._executor_at(sizes).time_steps(inputs, outputs, sizes)
