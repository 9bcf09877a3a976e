"""Imports only what a command line needs, since a lit suite pays for start-up on every line."""

import pkgutil
import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

from mlirpipe.pipeline.plugins import load_installed_plugins


class _DeferredNumpy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if sys.modules.get("numpy") is self:
            del sys.modules["numpy"]
        return getattr(import_module("numpy"), name)


def import_bindings() -> None:
    """Import MLIR's bindings, but put off their import of numpy, which takes most of the time."""
    deferred = sys.modules.setdefault("numpy", _DeferredNumpy("numpy"))
    try:
        import_module("torch_mlir.ir")
    finally:
        if isinstance(deferred, _DeferredNumpy) and sys.modules.get("numpy") is deferred:
            del sys.modules["numpy"]


def register_everything() -> None:
    """Register every pass and transform op of mlirpipe and of the installed plug-ins."""
    import_module("mlirpipe.compiler.targets")
    load_installed_plugins()


def register_passes(names: Iterable[str]) -> None:
    """Register the passes in `names`. The targets are slow to import, and so come last."""
    from mlirpipe import passes
    from mlirpipe.pipeline.registry import find_pass, upstream_names

    missing = set(names).difference(upstream_names())
    modules = [each.name for each in pkgutil.iter_modules(passes.__path__, f"{passes.__name__}.")]
    for module in (*modules, "mlirpipe.cpu.target"):
        if not all(map(find_pass, missing)):
            import_module(module)
    if not all(map(find_pass, missing)):
        register_everything()
