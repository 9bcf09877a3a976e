"""Plug-ins: Python files and packages whose passes register themselves when they are imported."""

import functools
import hashlib
import importlib.util
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from mlirpipe.errors import InputError

GROUP = "mlirpipe.plugins"
"""Of the entry points, each of which names a module."""
_SOURCES = (".py", ".mlir")

_loaded_at: WeakKeyDictionary[ModuleType, int] = WeakKeyDictionary()
"""By top-level module, when it first defined a pass or a transform op."""


def load_plugin(name: str) -> None:
    """`name` is the path of a file or a package, or the name of an entry point or a module."""
    path = Path(name)
    if path.is_file() and path.suffix != ".py":
        raise InputError(f"the plugin '{name}' is not a Python file; native plugins cannot load")
    if path.is_file() or (path / "__init__.py").is_file():
        return _loading(name, lambda: _import_path(path.resolve()))
    if path.suffix == ".py" or path.name != name:
        raise InputError(f"cannot open the plugin '{name}': no such file or package")
    module = next((entry.module for entry in _entry_points() if entry.name == name), name)
    _loading(name, lambda: _import_module(module))


@functools.cache
def load_installed_plugins() -> None:
    """For when a name is not known. One that is broken does not stop the others."""
    for entry in _entry_points():
        try:
            _loading(entry.name, entry.load)
        except InputError as error:
            warnings.warn(f"mlirpipe: {error}", stacklevel=2)


def note_definition(definition: Any) -> None:
    if (home := _home_of(definition)) is not None:
        _loaded_at.setdefault(home, time.time_ns())


def version_of(definition: Any) -> str | None:
    """The version and a hash of the source of the plug-in that defines a class or a function.

    None if it has no version, or if this process may be running other code than its files hold.
    """
    home = _home_of(definition)
    if home is None or home not in _loaded_at or "<locals>" in definition.__qualname__:
        return None
    return _version_of(home)


@functools.cache
def _version_of(home: ModuleType) -> str | None:
    installed = (
        entry.dist.version
        for entry in _entry_points()
        if entry.dist and entry.module.partition(".")[0] == home.__name__
    )
    version = vars(home).get("__version__") or next(installed, None)
    if version is None:
        return None
    folders = map(Path, vars(home).get("__path__", ()))
    files = sorted(file for each in folders for file in each.rglob("*") if file.suffix in _SOURCES)
    digest = hashlib.sha256()
    try:
        for file in files or [Path(vars(home).get("__file__") or "")]:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
            if file.stat().st_mtime_ns > _loaded_at[home]:
                return None
    except OSError:
        return None
    return f"{home.__name__} {version} {digest.hexdigest()}"


def _home_of(definition: Any) -> ModuleType | None:
    return sys.modules.get(definition.__module__.partition(".")[0])


def _entry_points() -> Any:
    from importlib import metadata  # Slow to import, and most command lines need none.

    return metadata.entry_points(group=GROUP)


def _loading(name: str, load: Callable[[], object]) -> None:
    try:
        load()
    except _NotFound:
        raise InputError(f"the plugin '{name}' is no file, entry point or module") from None
    except Exception as error:  # A plug-in's code may raise anything.
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"the plugin '{name}' failed to load: {reason}") from error


class _NotFound(Exception):
    pass


def _import_module(name: str) -> None:
    if not all(name.split(".")):
        raise _NotFound
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise _NotFound from None
        raise


def _import_path(path: Path) -> None:
    """A file in a package is imported as a part of that, so that relative imports work."""
    top = path = path.parent if path.name == "__init__.py" else path
    while (top.parent / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    name = _import_top_level(top)
    if top != path:
        importlib.import_module(".".join([name, *path.relative_to(top).with_suffix("").parts]))


def _import_top_level(path: Path) -> str:
    """Returns its name, which is another than its file's if that is taken."""
    name, file = (path.name, path / "__init__.py") if path.is_dir() else (path.stem, path)
    while name in sys.modules:
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == file:
            return name
        name += "_plugin"
    specification = importlib.util.spec_from_file_location(name, file)
    assert specification is not None and specification.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(specification)
    # Last, so that it can import its neighbours but they cannot hide a library.
    sys.path.append(str(path.parent))
    try:
        specification.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return name
