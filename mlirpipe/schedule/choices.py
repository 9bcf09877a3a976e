"""The choices that schedules make, and how a tuner makes them differently."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import walk
from mlirpipe.records.decisions import Choice, Choices, Decision
from mlirpipe.records.ranges import Bounds

Chooser = Callable[[str, Sequence[Choice], Choice], Choice]


class InfeasibleError(CompileError):
    """These choices do not go together, or no longer apply."""


@dataclass
class Record:
    """What the schedules did to one kernel."""

    choices: Choices
    """Knobs that are not named here keep their defaults."""
    applies: bool = True
    """When false, schedules are only built, which is enough to learn their knobs."""
    chooser: Chooser | None = None
    """If given, it decides in place of `choices`, from a knob's name, options and default."""
    decisions: list[Decision] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)
    changed_by: list[str] = field(default_factory=list)
    """The names of the user's schedules that did something."""
    reads_scopes: bool = False
    """Whether a schedule looked at where the kernel comes from, so that its twins may differ."""
    ranges: list[tuple[Bounds, Choices]] | None = None
    """If a list, a schedule may add the choices that suit some run-time sizes better than its
    defaults do. A call uses the first whose bounds hold."""


_record: ContextVar[Record | None] = ContextVar("record", default=None)


@contextmanager
def recording(record: Record) -> Iterator[Record]:
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


def current_record() -> Record:
    return _record.get() or Record({})


def decide(name: str, options: Sequence[Choice], default: Choice) -> Choice:
    record = current_record()
    chooser = record.chooser
    selected = chooser(name, options, default) if chooser else record.choices.get(name, default)
    if selected not in options:
        raise InfeasibleError(f"{selected!r} is not an option of the knob '{name}'")
    record.decisions.append(Decision(name, tuple(options), selected))
    return selected


def fill_in(script: ir.Module | ir.Operation) -> None:
    """Select in every knob and alternative of hand-written transform IR.

    What the IR selects already is the default. If it selects nothing, the first option is.
    """
    for op in walk(script, "transform.tune.knob", "transform.tune.alternatives"):
        name, attributes = op.attributes["name"].value, op.attributes
        if op.name == "transform.tune.alternatives":
            key, regions = "selected_region_attr", range(len(op.regions))
            options = ir.ArrayAttr.get(list(map(builder.integer_attribute, regions)))
        else:
            key, options = "selected", attributes["options"]
        if len(op.operands) > 0 or not isinstance(options, ir.ArrayAttr):
            continue
        by_value = {_choice(option): option for option in options}
        default = _choice(attributes[key]) if key in attributes else next(iter(by_value))
        attributes[key] = by_value[decide(name, list(by_value), default)]


def _choice(option: ir.Attribute) -> Choice:
    simple = ir.IntegerAttr | ir.FloatAttr | ir.StringAttr | ir.BoolAttr
    return option.value if isinstance(option, simple) else str(option)
