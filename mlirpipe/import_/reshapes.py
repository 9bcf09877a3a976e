"""Removes the reshapes of a plan's results, by having the plan write them in their final shape."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlirpipe.runtime.program import Buffer, CallOp, Register, RunPlan, registers_in

_RESHAPES = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze")


def absorb_reshapes(
    instructions: Sequence[RunPlan | CallOp], outputs: Any, views: Mapping[int, Buffer]
) -> tuple[RunPlan | CallOp, ...]:
    """`views` says, by register, how a plan would write each tensor that is a view."""
    calls = [item for item in instructions if isinstance(item, CallOp)]
    plans = [item for item in instructions if isinstance(item, RunPlan)]
    reads = Counter(registers_in([outputs, [(call.args, call.kwargs) for call in calls]]))
    reads.update(buffer.register for plan in plans for buffer in plan.inputs)
    reshaped = {
        call.args[0].number: views[call.result]
        for call in calls
        if _is_reshape(call) and reads[call.args[0].number] == 1 and call.result in views
    }
    absorbed: set[int] = set()

    def final(buffer: Buffer) -> Buffer:
        if buffer.updates is not None:
            return buffer
        while (after := reshaped.get(buffer.register)) and buffer.order is after.order is None:
            absorbed.add(after.register)
            buffer = after
        return buffer

    changed = [
        replace(item, outputs=tuple(map(final, item.outputs)))
        if isinstance(item, RunPlan)
        else item
        for item in instructions
    ]
    return tuple(i for i in changed if isinstance(i, RunPlan) or i.result not in absorbed)


def _is_reshape(call: CallOp) -> bool:
    names = tuple(f"aten.{name}." for name in _RESHAPES)
    is_plain = call.record is None and not call.sources and call.operator.name.startswith(names)
    return is_plain and isinstance(call.args[0], Register)
