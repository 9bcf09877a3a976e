"""Writes the instruction that runs a CPU plan: its rows, its kernels' arguments and its checks."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

from mlirpipe.errors import OutOfRangeError
from mlirpipe.runtime.cpu.image import Operand, Sizes, Slot
from mlirpipe.runtime.cpu.native.layout import ARENA, ONE, VALUES, ZERO, Launch, Op, Row
from mlirpipe.runtime.cpu.native.workers import LINE_WORDS
from mlirpipe.runtime.program.plan import KernelCode, Plan, Step
from mlirpipe.sizes import Size, value_of

_DATA = -1


class Addresses(Protocol):
    """Each is a number, or a stand-in that is replaced by one before the program runs."""

    def kernel_address(self, code: KernelCode, step: Step) -> Hashable: ...

    def data_address(self, tensor: Any) -> Hashable: ...


def write_plan(
    plan: Plan,
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    sizes: Sizes,
    addresses: Addresses,
    clock: int = ZERO,
) -> list[int]:
    """`sizes` has the plan's own symbols. Returns each step's first row, and then their number."""
    image, given = sizes.image, {"input": inputs, "output": outputs}
    weights = [image.constant(addresses.data_address(weight)) for weight in plan.weights]
    choices = [list(_choices(step, sizes)) for step in plan.steps]
    steps = [step for group in choices for step, _ in group]
    count = sum(len(step.slots) + 1 + len(step.sizes) for step in steps)
    table = image.variables(count + 1 + sum(bool(plan.kernels[s.kernel].checks) for s in steps))
    rows: list[list[int]] = []
    terms: list[Operand] = []
    failures: list[int] = []
    starts, after_checks, unphased = [0], 0, itertools.count()
    for number, group in enumerate(choices):
        gate, earlier = len(failures), starts[max(0, number - plan.steps[number].overlaps)]
        for step, wanted in group:
            code = plan.kernels[step.kernel]
            row = {"kernel": image.constant(addresses.kernel_address(code, step)), "wanted": wanted}
            row["arguments"], follows = table + len(terms) // 2, earlier
            if not step.writes:  # After a failed check, nothing may be changed in place.
                row["gate"], follows = gate, max(earlier, after_checks)
            for phase, chunks in enumerate(code.phases):
                follows = len(rows) if phase else follows
                rows.append(Row.words(**row, phase=phase, chunks=chunks, follows=follows))
            if not code.phases:
                rows.append(Row.words(**row, phase=next(unphased), follows=len(rows)))
            for slot in step.slots:
                if slot.space in given:
                    terms += [given[slot.space][slot.position], _DATA]
                elif slot.space == "weight":
                    terms += [weights[slot.position], ZERO]
                else:
                    terms += [ARENA, sizes[slot.position]]
            terms += [VALUES, sizes[8 * (table + count + len(failures))]]
            terms += [word for size in step.sizes for word in (sizes[size], ZERO)]
            if code.checks:
                found = [image.failure(f"{text} ({step})", OutOfRangeError) for text in code.checks]
                failures.append(found[0])
                after_checks = len(rows)
        starts.append(len(rows))
    in_step = next(unphased)
    needs = {
        name: image.fold(Op.LARGER, [sizes[size] for size in each])
        for name, each in _needs(plan, steps).items()
    }
    launch = Launch.words(
        **needs,
        clock=clock,
        table=table,
        counter_bytes=(len(rows) // LINE_WORDS + 1 + in_step) * LINE_WORDS * 8,
        is_in_step=bool(in_step),
        table_count=count,
        check_count=len(failures),
        row_count=len(rows),
    )
    image.emit(Op.PLAN, *launch, *itertools.chain(*rows), *terms, *failures)
    return starts


def _choices(step: Step, sizes: Sizes) -> Iterator[tuple[Step, int]]:
    """Each schedule of a step, with a value's position: it is negative unless that is chosen."""
    image, earlier = sizes.image, list[int]()
    for each in step.alternatives:
        # The least of some margins is the negative of the greatest of their negatives.
        lacking = [sizes[-margin] for margin in each.margins]
        yield each.step, _negated(image.fold(Op.LARGER, lacking + earlier), sizes)
        least = _negated(image.fold(Op.LARGER, lacking), sizes)
        earlier.append(image.compute(Op.ADD, least, ONE))
    yield step, _negated(image.fold(Op.LARGER, earlier), sizes) if earlier else ZERO


def _negated(position: int, sizes: Sizes) -> int:
    return sizes.image.compute(Op.MULTIPLY, position, sizes[-1])


def _needs(plan: Plan, steps: Sequence[Step]) -> dict[str, list[Size]]:
    """Fields of `Launch`, each of which is the greatest of some sizes."""
    traffic = Counter(slot.nbytes for step in plan.steps for slot in step.slots)
    flops = Counter(step.flops or 0 for step in plan.steps)
    given = {s.nbytes for step in steps for s in step.slots if s.space in ("input", "output")}
    # An empty tensor is read from the arena. Its slot has a `max` for each size that can be 0.
    may_be_empty = [nbytes for nbytes in given if "max" in str(nbytes)]
    calls = {(step.kernel, step.sizes) for step in steps}
    scratch = {value_of(plan.kernels[name].thread_scratch_bytes, sizes) for name, sizes in calls}
    return {
        "arena_bytes": [plan.arena_bytes, *may_be_empty],
        "scratch_bytes": [0, *scratch],
        "flops": [sum(size * count for size, count in flops.items())],
        "traffic": [sum(size * count for size, count in traffic.items())],
    }
