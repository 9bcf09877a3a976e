"""Orders a module's calls, and finds those that may run at the same time."""

from collections.abc import Sequence

from mlirpipe.compiler.arena import Place
from mlirpipe.index_ir.tensor import Call, Tensor, storage_of
from mlirpipe.runtime.plan import Slot

Memory = Sequence[Slot | Place]

_REACH = 12
"""In calls. Moving one further would keep its result alive for long, and more seldom overlap."""


def siblings_together(calls: Sequence[Call]) -> list[Call]:
    """A call that reads no more than an earlier one follows it, as keys and values do queries.

    Its operand is then still in cache, and threads need not wait between the two.
    """
    ordered: dict[Call, None] = {}
    for position, call in enumerate(calls):
        if call not in ordered:
            ordered[call], read = None, _variables(call)
            later = (each for each in calls[position + 1 : position + _REACH] if not each.updates)
            ordered |= {each: None for each in later if set() < _variables(each) <= read}
    return list(ordered)


def _variables(call: Call) -> set[Tensor]:
    return {storage_of(operand) for operand in call.operands if not operand.is_constant}


def overlaps(steps: Sequence[tuple[Memory, Memory]]) -> list[int]:
    """For each step, given what it reads and writes: how many before it leave that alone."""

    def conflicts(one: int, other: int) -> bool:
        pairs = ((w, x) for w in steps[one][1] for x in (*steps[other][0], *steps[other][1]))
        return any(w.meets(x) if isinstance(w, Place) else w == x for w, x in pairs)

    counts = []
    for step in range(len(steps)):
        earlier = range(step - 1, max(-1, step - _REACH), -1)
        last = next((n for n in earlier if conflicts(n, step) or conflicts(step, n)), earlier.stop)
        counts.append(step - 1 - last)
    return counts
