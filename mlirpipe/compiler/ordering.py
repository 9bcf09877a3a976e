"""Orders a module's calls, and finds those that may run at the same time."""

import functools
import operator
from collections.abc import Container, Sequence

from mlirpipe.compiler.arena import Place
from mlirpipe.index_ir.tensor import Call, CallResult, Tensor, storage_of
from mlirpipe.runtime.program.plan import Slot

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


def checks_first(calls: Sequence[Call], checking: Container[str]) -> Sequence[Call]:
    """Calls of the kernels in `checking` come before each update that they do not depend on.

    No update is run after a failed check, so a bad index then leaves all state as it was.
    """
    updates = [call for call in calls if call.updates]
    checks = [call for call in calls if call.callee in checking]
    if not updates or not checks:
        return calls
    bits, needs = {call: 1 << n for n, call in enumerate(calls)}, dict[Call, int]()
    for call in calls:
        sources = (storage_of(operand) for operand in call.after + call.operands)
        earlier = (needs.get(each.call, 0) for each in sources if isinstance(each, CallResult))
        needs[call] = functools.reduce(operator.or_, earlier, bits[call])
    updating, ordered = sum(map(bits.__getitem__, updates)), dict[Call, None]()
    # Up to the first update nothing needs to move.
    ordered |= dict.fromkeys(calls[: calls.index(updates[0])])
    for check in sorted(checks, key=lambda call: (needs[call] & updating).bit_count()):
        ordered |= {call: None for call in calls if bits[call] & needs[check]}
    return list(ordered | dict.fromkeys(calls))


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
