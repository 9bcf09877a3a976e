"""mlirpipe: a PyTorch compiler on upstream MLIR."""

from importlib import import_module
from typing import Any

from mlirpipe.errors import Error
from mlirpipe.errors import needing_the_compiler as _needing_the_compiler
from mlirpipe.garbage import postponing_full_collections as _postponing_full_collections
from mlirpipe.runtime import forks as _installs_its_hooks  # noqa: F401

__version__ = "0.1.0"

# Loaded on first use: `mlirpipe-opt` starts without torch, and `load` works without MLIR.
_HOMES = {
    "compile": "mlirpipe.api.compiling",
    "compile_generator": "mlirpipe.api.generating",
    "custom_op": "mlirpipe.api.custom_ops",
    "load": "mlirpipe.api.loading",
    "tune": "mlirpipe.api.autotune",
    "summaries": "mlirpipe.compiler.variants",
    "dynamo_summary": "mlirpipe.import_.capture.dynamo_summary",
    "import_model": "mlirpipe.compiler.whole_module",
    "Pipeline": "mlirpipe.api.workbench",
    "register_pass": "mlirpipe.pipeline.registry",
    "count_flops": "mlirpipe.passes.flops",
    "register_schedule": "mlirpipe.api.workbench",
    "Schedule": "mlirpipe.api.workbench",
}

__all__ = ["Error", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mlirpipe' has no attribute {name!r}")
    with _needing_the_compiler(f"mlirpipe.{name}"), _postponing_full_collections():
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
