"""What stands for a pipeline in the key of a cached kernel or program."""

import re
from collections.abc import Iterable, Iterator

from mlirpipe.errors import InputError
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.plugins import version_of
from mlirpipe.pipeline.registry import info_of
from mlirpipe.pipeline.stages import Nested, Stage, stage_named, text_of
from mlirpipe.pipeline.upstream import Upstream
from mlirpipe.schedule.apply_schedule import ApplySchedule
from mlirpipe.schedule.transform_ops import users_transform_ops

_READS_OR_PRINTS = re.compile(r"^(transform|print|snapshot|view)-|library=")
"""The upstream passes that read a script from elsewhere, or are run for what they write."""


def pipeline_key(pipeline: Pipeline) -> str | None:
    """None if it runs code that could be edited unnoticed, as a plug-in with no version could."""
    sources = list(_sources(pipeline))
    return None if None in sources else repr([str(pipeline), *sources])


def _sources(stages: Iterable[Stage]) -> Iterator[str | None]:
    """All that the stages depend on besides their text and mlirpipe's own code."""
    for stage in stages:
        if isinstance(stage, Nested):
            yield from _sources(stage.stages)
        elif isinstance(stage, Upstream):
            if _READS_OR_PRINTS.search(str(stage)):
                yield None
        elif isinstance(stage, ApplySchedule):
            yield (script := stage.source())
            yield from (
                version_of(op.function) for op in users_transform_ops() if op.name in script
            )
        elif not info_of(stage).is_builtin:
            yield version_of(type(stage)) if _is_all_in_its_text(stage) else None
            yield from (version_of(op.function) for op in users_transform_ops())
            if hasattr(stage, "pipeline"):
                yield from _sources(stage.pipeline())


def _is_all_in_its_text(stage: Stage) -> bool:
    """Not so for a pass that has no name, or an option that only Python can give."""
    name, _, options = text_of(stage).partition("{")
    try:
        return bool(stage_named(name, options.removesuffix("}")) == stage)
    except InputError:
        return False
