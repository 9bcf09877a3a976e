"""Asks the user's stages what they make of each call of a kernel, before anything is built.

Calls that get different answers get different kernels, each with a key of its own. A schedule that
declines a kernel is left out of its build, so the kernel has its usual cache entry and records.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_mlir import ir

from mlirpipe.compiler.building import KernelBuilder, KernelSource, parsed, text_of
from mlirpipe.index_ir import functions, selection
from mlirpipe.index_ir.tensor import Call
from mlirpipe.mlir.diagnostics import PassError
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.stages import Stage
from mlirpipe.schedule.apply_schedule import ApplySchedule
from mlirpipe.schedule.choices import Record, recording


class _Answer(NamedTuple):
    declined: tuple[int, ...]
    """Positions in the builder's `scheduling`."""
    by_scope: tuple[Hashable, ...]
    """All that sets this call apart from one of the same kernel in no selected scope."""


def sources_for(
    kernel: ir.Operation, calls: Sequence[Call], builder: KernelBuilder, taken: set[str]
) -> list[tuple[KernelSource, list[Call]]]:
    """The kernels that `kernel` becomes, each with its calls. New names are added to `taken`."""
    whole, patterns = KernelSource.of(kernel), builder.patterns
    if not patterns and not any(map(_is_in_python, builder.scheduling)):
        return [(whole, list(calls))]
    answers: dict[selection.Site, _Answer] = {}
    alike: dict[_Answer, list[Call]] = defaultdict(list)
    reads_scopes = True
    for call in calls:
        site = selection.site_of(kernel, call.origins)
        if site not in answers and (reads_scopes or patterns):
            answers[site], reads_scopes = _ask(builder, _text_for(kernel, site, whole.name), site)
        alike[answers.get(site) or next(iter(alike))].append(call)
    found: list[tuple[KernelSource, list[Call]]] = []
    for answer, group in sorted(alike.items(), key=lambda item: -len(item[1])):
        name = _new_name(whole.name, taken) if found else whole.name
        text = _text_for(kernel, selection.site_of(kernel, group[0].origins), name)
        source = replace(whole, name=name, text=text, declined=answer.declined)
        if answer.by_scope:
            described = f"{whole.key} {answer.by_scope}"
            source = replace(source, key=hashlib.sha256(described.encode()).hexdigest())
        found.append((source, group))
    return found


def _ask(builder: KernelBuilder, text: str, site: selection.Site) -> tuple[_Answer, bool]:
    """Also returns whether a schedule looked at the scopes, so that other calls may differ."""
    stages, matched = builder.scheduling, selection.matched_by(builder.patterns, site)
    last = max((n for n, stage in enumerate(stages) if _is_in_python(stage)), default=-1)
    declined: list[int] = []
    by_scope: list[Hashable] = [matched] if matched else []
    reads_scopes = False
    with parsed(text) as module, selection.split_only_by(builder.patterns):
        (kernel,) = functions.kernels(module)
        for position, stage in enumerate(stages):
            if isinstance(stage, ApplySchedule) and stage.declines(kernel):
                declined.append(position)
                continue
            if position > last:
                continue
            # What a schedule does matters only to the user's schedules after it.
            with recording(Record({}, applies=position < last)) as record:
                try:
                    Pipeline(stage).run(module, verify_each=False)
                except PassError as error:  # The build fails too, and leaves a reproducer.
                    return _Answer((), (str(error),)), True
            reads_scopes |= record.reads_scopes
            if record.scripts and record.reads_scopes:
                by_scope.append((position, *record.scripts))
            # After a stage that took the kernel, other knobs could leave this one more to do.
            if _is_in_python(stage) and not record.scripts and len(declined) == position:
                declined.append(position)
    return _Answer(tuple(declined), tuple(by_scope)), reads_scopes


def _is_in_python(stage: Stage) -> bool:
    return getattr(stage, "is_users_schedule", False)


def _text_for(kernel: ir.Operation, site: selection.Site, name: str) -> str:
    copy = kernel.clone(ip=False).operation
    selection.relocate(copy, site)
    copy.attributes["sym_name"] = ir.StringAttr.get(name)
    return text_of(copy)


def _new_name(name: str, taken: set[str]) -> str:
    number = 0
    while (new := f"{name}_{number}") in taken:
        number += 1
    taken.add(new)
    return new
