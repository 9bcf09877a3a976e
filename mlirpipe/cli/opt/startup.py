"""Imports only what a command line needs, since a lit suite pays for start-up on every line."""

import pkgutil
import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any


class _DeferredNumpy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if sys.modules.get("numpy") is self:
            del sys.modules["numpy"]
        return getattr(import_module("numpy"), name)


def import_bindings() -> None:
    """They import numpy for a few attribute builders, which takes longer than all the rest."""
    deferred = sys.modules.setdefault("numpy", _DeferredNumpy("numpy"))
    try:
        import_module("torch_mlir.ir")
    finally:
        if isinstance(deferred, _DeferredNumpy) and sys.modules.get("numpy") is deferred:
            del sys.modules["numpy"]


def register_everything() -> None:
    """Every pass and transform op of mlirpipe."""
    import_module("mlirpipe.compiler.targets")


def register_passes(names: Iterable[str]) -> None:
    """At least these passes. The targets are imported last, and only if one is still unknown."""
    from mlirpipe import passes
    from mlirpipe.pipeline.registry import find_pass, upstream_names

    missing = set(names).difference(upstream_names())
    modules = [each.name for each in pkgutil.iter_modules(passes.__path__, f"{passes.__name__}.")]
    for module in (*modules, "mlirpipe.cpu.target"):
        if not all(map(find_pass, missing)):
            import_module(module)
    if not all(map(find_pass, missing)):
        register_everything()
