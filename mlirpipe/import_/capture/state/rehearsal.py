"""Decides whether what a call changes in Python objects matters to the calls after it.

A program is one call, replayed. So the model is traced a few times in a row, with nothing undone in
between, and each call must compute what the first did. What they all leave in the user's own
objects is then repeated by the program; what one sets up for the next is a cache, and is not kept.
"""

import math
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch

from mlirpipe.errors import CompileError
from mlirpipe.import_.capture.dynamic_shapes import Varying, shapes_of
from mlirpipe.import_.capture.patches.plain_sizes import sizes_looking_plain
from mlirpipe.import_.capture.state.buffers import ModelState
from mlirpipe.import_.capture.state.places import (
    MISSING,
    RANDOM_GENERATORS,
    SCALARS,
    Change,
    Collection,
    Opaque,
    appended,
    is_same,
)
from mlirpipe.import_.capture.state.python_state import PythonState
from mlirpipe.import_.capture.state.stage import Call, Stage, Visit, staged
from mlirpipe.import_.capture.state.stores import Plan, Repeat
from mlirpipe.import_.failures import reraise_interrupt


def rehearse(model: Any, root: torch.nn.Module | None, state: ModelState, visit: Visit) -> Plan:
    """How to repeat the call's changes. Raises if one call would depend on another."""
    plan: Plan = {}
    others = [other for kind, other in state.visits.items() if kind != visit.kind]

    def check(stage: Stage, _tensors: Any) -> None:
        nonlocal visit
        if visit.may_affect(visit):
            with stage.undoing():
                plan.update(_repeated(stage, visit))
            if stage.only_sets_up:
                visit = visit._replace(writes=set())
        for other in others:
            for first, second in ((visit, other), (other, visit)):
                if first.may_affect(second):
                    _compare_after(stage, first, second)

    if any(visit.may_affect(v) or v.may_affect(visit) for v in (visit, *others)):
        staged(model, root, state, check)
    state.visits[visit.kind] = visit
    return plan


def refuse_other_settings(
    model: Any, root: torch.nn.Module | None, state: ModelState, visit: Visit, python: PythonState
) -> None:
    """Raises if the user has changed a value since an earlier trace, and the call depends on it.

    The earlier programs would go on using the old value, and the shape would decide between them.
    """
    changed = {}
    for table in (table for table in python.tables if not table.is_private):
        first = state.settings.setdefault(
            (id(table.owner), type(table).__name__), (table.owner, {})
        )[1]
        for key, value in table.before.items() if not isinstance(table, Opaque) else ():
            if isinstance(value, (*SCALARS, torch.Tensor)):
                back = Change(table, key, value, first.setdefault(key, value))
                if not is_same(value, back.new) and back.place not in state.changed_places:
                    changed[back.place] = back

    def check(stage: Stage, _tensors: Any) -> None:
        with stage.undoing():
            now = stage.call(visit)
        with stage.undoing(), suppress(CompileError), _blaming(changed):
            if stage.call(visit, stand_ins=[*changed.values()]).outcome == now.outcome:
                return
        raise CompileError(
            f"{_listed(changed)} has changed since the model was compiled: compile it again"
        )

    if changed:
        staged(model, root, state, check)


def refuse_if_symbols_show(
    model: Any, root: torch.nn.Module | None, state: ModelState, visit: Visit, varying: Varying
) -> None:
    """Raises if the model computes something else once its sizes are symbols."""

    def check(stage: Stage, tensors: Any) -> None:
        with stage.undoing():
            plain = stage.call(visit)
        with stage.undoing():
            with sizes_looking_plain(fixes_text=False):
                symbolic = stage.call(visit, tensors)
            if symbolic.outcome != plain.outcome:
                raise CompileError("the model asks for the type of a size that varies")

    inputs = visit.inputs()
    staged(model, root, state, check, inputs, varying.for_export(shapes_of(inputs)))


def _repeated(stage: Stage, visit: Visit) -> Plan:
    first = stage.call(visit)
    for change in first.changes.values():
        # In inference, a model may draw a number to drop a layer, and never use it.
        is_idle = stage.is_for_inference and isinstance(change.table.owner, RANDOM_GENERATORS)
        if isinstance(change.table, Opaque) and not is_idle and change.table.owner is not time:
            raise CompileError(
                f"the model advances or writes {change.path}, which a compiled model cannot "
                f"repeat; pass the value as an input, or use {_DYNAMO}"
            )
    with _blaming(first.changes):
        second = stage.call(visit)
    changes = {p: c for p, c in second.changes.items() if not isinstance(c.table, Opaque)}
    if second.outcome != first.outcome:
        raise _carried(changes or first.changes)
    is_setup = any(_sets_up(c) for place, c in first.changes.items() if place not in changes)
    stage.only_sets_up = is_setup and not changes
    # An object that the first call puts into a module is as private as the module's attributes.
    private = {id(change.new) for change in first.changes.values() if change.table.is_private}
    new_lists = {
        id(change.new): place
        for place, change in first.changes.items()
        if change.old is MISSING and type(change.new) is list
    }
    plan, moving = Plan(), {}
    for place, change in changes.items():
        is_kept = change.table.is_private or id(change.table.owner) in private
        if not is_kept and appended(change) and id(change.table.owner) in new_lists:
            # As with `features.setdefault(name, []).append(x)`.
            parent = new_lists[id(change.table.owner)]
            if second.values[place] == first.values[parent]:
                plan[parent], moving[place] = Repeat(appends=True), change
                continue
        is_new = place not in first.changes and (change.old is MISSING or not is_kept)
        if is_new or stage.provenance.is_stale(second.values[place]):
            raise _carried({place: change})
        is_log, is_steady = bool(appended(change)), second.values[place] == first.values.get(place)
        if is_log or not is_steady:
            moving[place] = change
        if not is_kept:
            is_number = isinstance(change.new, int | float)
            if not (is_steady or is_number) or _shifts(change):
                raise _carried({place: change})
            plan[place] = Repeat(appends=is_log)
    if moving:
        counters = _counters(stage, visit, first, moving)
        for place in (place for place in moving if place in plan and not plan[place].appends):
            if place not in counters or not _have_one_step(first.changes[place], moving[place]):
                raise _carried({place: moving[place]})
            plan[place] = Repeat(counts=True)
    for place, change in first.changes.items():
        if (
            place in changes
            or place in plan
            or change.table.is_private
            or isinstance(change.table, Opaque)
        ):
            continue
        if stage.provenance.depends_on_inputs(first.values[place]):
            raise _carried({place: change})
        if not is_setup:
            plan[place] = Repeat()
    return plan


def _counters(
    stage: Stage, visit: Visit, first: Call, moving: dict[Hashable, Change]
) -> set[Hashable]:
    """The places that are only added to.

    A counter or a log may matter only after many calls, so it is an error to read one at all.
    """
    stand_ins = []
    for change in moving.values():
        if not appended(change):
            stand_ins.append(Change(change.table, change.key, change.new, _Count()))
            continue
        log, count = _Log(), len(stand_ins)
        for table in stage.tables:
            holders = (key for key, item in table.read().items() if item is change.table.owner)
            stand_ins += [Change(table, key, change.table.owner, log) for key in holders]
        if len(stand_ins) == count:
            raise _carried({change.place: change})
    with _blaming(moving):
        third = stage.call(visit, stand_ins=stand_ins)
    if third.outcome != first.outcome:
        raise _carried(moving)
    return {place for place, change in third.changes.items() if isinstance(change.new, _Count)}


def _compare_after(stage: Stage, first: Visit, second: Visit) -> None:
    with stage.undoing():
        alone = stage.call(second)
    with stage.undoing():
        _, changes, values = stage.call(first)
        with _blaming(changes):
            after = stage.call(second)
    # A table that was cached for other sizes is computed in another way, with the same result.
    has_cache = any(
        _sets_up(change) and not stage.provenance.depends_on_inputs(values[place])
        for place, change in changes.items()
    )
    is_excused = has_cache and not stage.provenance.is_stale(after.outcome)
    if after.outcome != alone.outcome and not is_excused:
        raise _carried(changes)


class _Count:
    """Stands in for a counter. It can be added to and printed, and any other use is an error."""

    def __add__(self, other: Any) -> "_Count":
        return _Count() if isinstance(other, int | float | tuple | list) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Any) -> "_Count":
        return self + -other

    def __bool__(self) -> NoReturn:
        raise TypeError("the count is read")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("the count is read")


class _Log:
    """Stands in for a list that grows. Only what this call has appended can be read."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self.append = self.add = self._items.append
        self.extend = self.update = self._items.extend

    def __iadd__(self, items: Any) -> "_Log":
        self.extend(items)
        return self

    def __getitem__(self, position: int) -> Any:
        if not -len(self._items) <= position < 0:
            raise TypeError("the log is read")
        return self._items[position]

    def __bool__(self) -> NoReturn:
        raise TypeError("the log is read")


_DYNAMO = 'torch.compile(model, backend="mlirpipe")'


def _listed(changes: dict[Hashable, Change]) -> str:
    paths = list(dict.fromkeys(change.path for change in changes.values()))
    return " and ".join(paths[:3]) + (f" and {len(paths) - 3} more" if paths[3:] else "")


def _carried(changes: dict[Hashable, Change]) -> CompileError:
    names = _listed(changes)
    return CompileError(
        f"the model reads and assigns {names}, so one call would depend on another; keep such "
        f"state in a registered buffer or in an argument, or use {_DYNAMO}"
    )


@contextmanager
def _blaming(changes: dict[Hashable, Change]) -> Iterator[None]:
    """Blame any error on `changes`, since the same call worked before them."""
    try:
        yield
    except Exception as error:  # The user's code, which may raise anything.
        reraise_interrupt(error)
        raise _carried(changes) from error


def _have_one_step(first: Change, second: Change) -> bool:
    old = 0 if first.old is MISSING else first.old
    is_number = isinstance(old, int | float)
    return is_number and math.isclose(first.new - old, second.new - second.old)


def _shifts(change: Change) -> bool:
    """Whether a collection has lost some of its items and kept others."""
    if change.key is not None or not isinstance(change.table, Collection) or appended(change):
        return False
    return not set(map(id, change.old)).isdisjoint(map(id, change.new))


def _sets_up(change: Change) -> bool:
    """Whether it leaves an object, such as a table or a hook, as opposed to a number or a flag."""
    return not isinstance(change.new, SCALARS) and change.new is not MISSING
