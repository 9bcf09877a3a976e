"""Leaves behind what it takes to repeat a failed pipeline with `mlirpipe-opt`."""

import hashlib
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch_mlir import ir

from mlirpipe.mlir.diagnostics import PassError
from mlirpipe.pipeline.registry import info_of
from mlirpipe.pipeline.stages import MODULE, Nested, Stage
from mlirpipe.pipeline.upstream import Upstream


def leave_reproducer(error: PassError, stages: Iterable[Stage], source: str | ir.Module) -> None:
    """Write the input of `stages` to a file, and tell `error` the command that runs them on it."""
    stages = tuple(stages)
    if not isinstance(source, str):
        source = source.operation.get_asm(enable_debug_info=True)
    digest = hashlib.sha256(source.encode()).hexdigest()[:8]
    try:
        path = Path(tempfile.mkdtemp(prefix="mlirpipe-")) / f"reproducer-{digest}.mlir"
        plugins = [f"--load-pass-plugin={file}" for file in dict.fromkeys(_plugin_files(stages))]
        pipeline = f"--pass-pipeline={Nested(MODULE, stages)}"
        path.write_text(source, encoding="utf-8")
    except OSError as problem:
        error.add_note(f"No reproducer could be written: {problem}")
        return
    error.reproducer = str(path)
    error.command = shlex.join(["mlirpipe-opt", str(path), *plugins, pipeline])


def _plugin_files(stages: Iterable[Stage]) -> Iterator[str]:
    for stage in stages:
        if isinstance(stage, Nested):
            yield from _plugin_files(stage.stages)
        elif not isinstance(stage, Upstream):
            info = info_of(stage)
            if info.file and not info.is_builtin:
                yield info.file
