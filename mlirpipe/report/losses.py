"""Says in words where a model loses the most time, and what to try."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mlirpipe.mlir.locations import Origin
from mlirpipe.report import text
from mlirpipe.report.row import Row
from mlirpipe.runtime.program.summary import OpRecord

_MOST_LOSSES = 3
_SMALLEST_SHARE = 0.01
"""The least share of the model's time to report as a loss. Less is within a profile's noise."""
_NEAR_THE_ROOF = 0.9
_SHORT_CALL = 5e-6
"""A kernel of fewer seconds than this is largely the cost of starting and joining its threads."""
_MOST_OPS_NAMED = 3

_WON_BY_SCHEDULES = 0.1
"""About the share of their distance to the roofline that tuned schedules win, over five models."""
_WORTH_ROUNDING = 0.1
"""The least share of the time that lower precision must be predicted to save, to be advised."""
_BY_BOUND = {
    "compute": "",
    "memory": " A larger batch would raise its roof.",
    "cache": " It does little with each byte that it reads, so smaller tensors would help.",
}


@dataclass(frozen=True)
class Loss:
    kind: str
    """`fallback`, `layout` or `roof`."""
    kernel: str
    """Its name in `by_kernel()`."""
    seconds: float
    """The most that mending it could save in one call."""
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"Up to {text.duration(self.seconds)}: {self.kernel} {self.finding} {self.advice}"


def largest_losses(
    rows: Mapping[str, Row],
    fallbacks: Sequence[OpRecord],
    origins_of: Callable[[Row], list[Origin]],
) -> list[Loss]:
    least = _SMALLEST_SHARE * sum(row.seconds for row in rows.values())
    losses = []
    for name, row in rows.items():
        plan = row.events[0].plan
        if row.seconds <= least:
            break
        if plan is None:
            if row.events[0].is_fallback:
                losses.append(_fallback(name, row, fallbacks))
            elif row.events[0].glue == "copy":
                losses.append(_layout(name, row, []))
        # A copy that checks indices is a lookup, which no layout would spare.
        elif row.events[0].name.startswith("copy") and not plan.kernels[row.events[0].name].checks:
            losses.append(_layout(name, row, origins_of(row)))
        elif row.bound and row.roofline_share is not None and row.roofline_share < _NEAR_THE_ROOF:
            losses.append(_under_its_roof(name, row, row.roofline_share, row.bound))
    losses.sort(key=lambda loss: -loss.seconds)
    return [loss for loss in losses[:_MOST_LOSSES] if loss.seconds > least]


def precision_advice(total: Row) -> str:
    """It says nothing where no layer is known to be f32, as in a saved program."""
    if "f32" not in (total.precision or ""):
        return ""
    if total.int8_saving < _WORTH_ROUNDING * total.seconds:
        return "Lower precision has little to gain: too little of the time is in products of f32."
    share = text.percent(total.int8_saving / total.seconds)
    return (
        f"By flops and bytes, int8 would save about {text.duration(total.int8_saving)} ({share})."
        " `mlirpipe tune MODEL --tolerance 0.02 -o precisions.json` finds the layers that can bear"
        " it, and `--quantize precisions.json` uses them."
    )


def _fallback(name: str, row: Row, fallbacks: Sequence[OpRecord]) -> Loss:
    reason = next((op.reason for op in fallbacks if op.op == name), None)
    advice = "Try writing it with supported ops, or moving it out of the model."
    if reason and reason.startswith("compiler fault"):
        advice = "That is a bug in mlirpipe: please report it, with the warning that it gave."
    elif "dropout" in name:
        advice = "For inference, call `eval()` on the model before compiling it."
    finding = f"{_place(row)} runs in PyTorch" + (f": {reason.rstrip('.')}." if reason else ".")
    return Loss(
        "fallback", name, row.seconds * (1 - min(row.roofline_share or 0, 1)), finding, advice
    )


def _layout(name: str, row: Row, origins: list[Origin]) -> Loss:
    ops = list(dict.fromkeys(origin.op for origin in origins if origin.op))[:_MOST_OPS_NAMED]
    cause = f", for {', '.join(ops)}" if ops else ""
    moved = text.amount(row.bytes, "B")
    finding = f"{_place(row)} only copies or changes a layout{cause}. It reads and writes {moved}."
    advice = "Try taking or returning the tensor in the layout that it has, or joining less often."
    return Loss("layout", name, row.seconds, finding, advice)


def _under_its_roof(name: str, row: Row, share: float, bound: str) -> Loss:
    finding = (
        f"{_place(row)} is bound by {bound}, at {text.rate(row.flops_per_byte)} flops for each"
        f" byte, and reaches {text.percent(share)} of that roof."
    )
    lost = row.seconds * (1 - share)
    advice = f"`mlirpipe tune MODEL` would save about {text.duration(_WON_BY_SCHEDULES * lost)}"
    if row.int8_saving > _WORTH_ROUNDING * row.seconds:
        advice += f", and int8 about {text.duration(row.int8_saving)}"
    advice += f".{_BY_BOUND[bound]}"
    if (each := row.seconds / row.calls) < _SHORT_CALL:
        advice = f"Try a larger batch: a call of {text.duration(each)} is mostly its fixed cost."
    return Loss("roof", name, lost, finding, advice)


def _place(row: Row) -> str:
    scopes = [event.scope for event in row.events]
    return f"in `{text.scope_pattern(scopes)}`" if any(scopes) else "in the model itself"
