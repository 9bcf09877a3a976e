"""The stages of a pipeline: Python passes, upstream passes, and passes nested under an op."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from mlirpipe.errors import InputError
from mlirpipe.pipeline.options import spell
from mlirpipe.pipeline.pipeline_text import Element, parse_elements
from mlirpipe.pipeline.plugins import load_installed_plugins
from mlirpipe.pipeline.registry import find_pass, info_of, instantiate, upstream_names
from mlirpipe.pipeline.upstream import Upstream

Stage = Any
"""An `Upstream`, a `Nested`, or an instance of a Python pass, which needs no base class."""

ANY_OP = "any"
MODULE = "builtin.module"
_SCHEDULE_TEXT = re.compile(r'\s*(//|#|!|module\b|"builtin\.module"|builtin\.module\s+\w)')


@dataclass(frozen=True)
class Nested:
    """Stages that run on each op called `name` that lies directly inside the current one."""

    name: str
    stages: tuple[Stage, ...]

    def __str__(self) -> str:
        return f"{self.name}({','.join(map(text_of, self.stages))})"


def name_of(stage: Stage) -> str:
    return stage.name if isinstance(stage, Upstream | Nested) else info_of(stage).name


def text_of(stage: Stage) -> str:
    return str(stage) if isinstance(stage, Upstream | Nested) else info_of(stage).spell(stage)


def anchor_of(stage: Stage) -> str | None:
    if isinstance(stage, Nested):
        return None
    return stage.anchor if isinstance(stage, Upstream) else info_of(stage).anchor


def patterns_of(stage: Stage) -> tuple[str, ...]:
    """The patterns in a pass's option `scopes`. Shared kernels are split by them before it runs."""
    if isinstance(stage, Nested):
        return tuple(pattern for inner in stage.stages for pattern in patterns_of(inner))
    given = getattr(stage, "scopes", None) or ()
    found = given if isinstance(given, tuple | list) else (given,)
    return tuple(each for each in found if isinstance(each, str))


def stage_named(name: str, options: str = "") -> Stage:
    if find_pass(name) is None and name not in upstream_names():
        load_installed_plugins()
    info = find_pass(name)
    return info.create(options) if info else Upstream(name, options)


def stage_from(element: Element) -> Stage:
    if element.nested is None:
        return stage_named(element.name, element.options)
    if element.name != ANY_OP and "." not in element.name:
        raise InputError(f"'{element.name}' is not the name of an op; options go in braces")
    return Nested(element.name, tuple(map(stage_from, element.nested)))


def parse_stages(text: str) -> list[Stage]:
    elements = parse_elements(text)
    if len(elements) == 1 and elements[0].name == MODULE and elements[0].nested is not None:
        elements = elements[0].nested
    return [stage_from(element) for element in elements]


def as_stages(item: Any) -> list[Stage]:
    """The stages for anything that a `Pipeline` is built from."""
    if isinstance(item, ir.Module | ir.Operation | ir.OpView):
        return [_applying(item.operation.get_asm())]
    if isinstance(item, str):
        return [_applying(item)] if _SCHEDULE_TEXT.match(item) else parse_stages(item)
    if isinstance(item, Iterable):
        return [stage for part in item for stage in as_stages(part)]
    if isinstance(item, type | functools.partial) or hasattr(item, "__code__"):
        return as_stages(instantiate(item))
    if isinstance(item, Upstream | Nested) or hasattr(item, "run") or hasattr(item, "pipeline"):
        return [item]
    raise InputError(f"{item!r} is not a pass, a pipeline string or a schedule")


def _applying(schedule: str) -> Stage:
    return stage_named("mlirpipe-apply-schedule", f"text={spell(schedule)}")
