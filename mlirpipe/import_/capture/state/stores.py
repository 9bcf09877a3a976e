"""Repeats after each call what the model leaves in the user's objects, as a hook does in a dict."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from mlirpipe.import_.capture.state.places import MISSING, Change, Collection, Table, appended
from mlirpipe.runtime.program.program import Program, Signature
from mlirpipe.runtime.program.structure import Stores, flatten_contents


class Repeat(NamedTuple):
    """How a change is repeated. By default the new value is assigned."""

    appends: bool = False
    counts: bool = False


Plan = dict[Hashable, Repeat]
"""By `Change.place`."""


def with_stores(
    signature: Signature, changes: list[Change], plan: Plan
) -> tuple[Signature, list[Any]]:
    """The signature that repeats `changes`, and the leaves that it takes before the others."""
    repeated = [_repeat(change, plan[change.place]) for change in changes if change.place in plan]
    if not repeated:
        return signature, []
    stores, values = zip(*repeated, strict=True)
    leaves: list[Any] = []
    structure = flatten_contents(values, leaves, [])
    result = Stores(structure, stores, len(leaves), signature.result)
    return replace(signature, result=result), leaves


def stored_outputs(signature: Signature | None) -> int:
    """How many of the first outputs are not a part of the model's result."""
    result = signature and signature.result
    return result.leaves if isinstance(result, Stores) else 0


def without_stores(program: Program) -> Program:
    """For a file: the objects belong to this process."""
    signature = program.signature
    if signature is None or not isinstance(stores := signature.result, Stores):
        return program
    outputs = program.outputs[stores.leaves :]
    return replace(program, outputs=outputs, signature=replace(signature, result=stores.result))


def _repeat(change: Change, how: Repeat) -> tuple[Callable[[Any], None], Any]:
    table, key = change.table, change.key
    if how.appends:
        if isinstance(table, Collection):
            return table.add, appended(change)
        return partial(_extend, table, key), change.new
    if how.counts:
        return partial(_count, table, key), change.new - (
            0 if change.old is MISSING else change.old
        )
    return partial(table.put, key), change.new


def _extend(table: Table, key: Any, items: list[Any]) -> None:
    if (old := table.read().get(key, MISSING)) is MISSING:
        table.put(key, items)
    else:
        old.extend(items)


def _count(table: Table, key: Any, step: Any) -> None:
    old = table.read().get(key, MISSING)
    table.put(key, step if old is MISSING else old + step)
