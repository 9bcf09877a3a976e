"""What the author of a pipeline or a schedule uses, with mlirpipe's own passes registered."""

import mlirpipe.compiler.targets  # noqa: F401
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.schedule.schedule import Schedule, register_schedule

__all__ = ["Pipeline", "Schedule", "register_schedule"]
