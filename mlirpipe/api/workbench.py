"""What the author of a pass or a schedule uses, with mlirpipe's own passes registered."""

import mlirpipe.compiler.targets  # noqa: F401
from mlirpipe.passes.flops import count_flops
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.schedule.schedule import Schedule, register_schedule

__all__ = ["Pipeline", "Schedule", "count_flops", "register_pass", "register_schedule"]
