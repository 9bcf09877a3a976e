"""Finds what one call of a model changes in Python objects, and puts it back.

A trace sees only tensors. So the objects that the model can reach are noted before it can change
them: its modules' attributes at once, and a global, a closure or a helper's attribute as the first
code that names it starts to run. What the call itself creates is never noted.
"""

import functools
import gc
import io
import logging
import sys
import threading
import time
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.nn import Module
from torch.nn.modules import module as module_hooks

from mlirpipe.import_.capture.patches.hooks import hidden_from_dynamo
from mlirpipe.import_.capture.patches.isolation import MODULE_INTERNALS
from mlirpipe.import_.capture.state.places import (
    MISSING,
    SCALARS,
    Attributes,
    Cell,
    Change,
    Collection,
    Globals,
    Opaque,
    Table,
    Variable,
    is_opaque,
)

_TRACERS = {"torch", "mlirpipe", "sympy", "mpmath"}
"""These packages' objects change because the model is traced, and must not be put back."""
_PLUMBING = sys.stdlib_module_names | _TRACERS | {"numpy"}
_TRACED = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_INERT = (
    *SCALARS,
    bytes,
    torch.Tensor,
    *_TRACED,
    logging.Logger,
    io.IOBase,
    torch.jit.ScriptModule,
)
_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType, Module)
_WAYS_TO_RANDOM = ("random", "numpy", "numpy.random")
_LRU_CACHE = type(functools.cache(len))
_PARTS = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    _LRU_CACHE: ("__wrapped__",),
}
"""What each kind of wrapper passes on to the code that it calls."""


def is_models_code(module_name: Any) -> bool:
    """Whether a Python module is the user's or a model library's."""
    return str(module_name).partition(".")[0] not in _PLUMBING


class PythonState:
    """`modules` are the model's own, by prefix. `Assignments` follows their tensors."""

    def __init__(self, model: Any, modules: dict[str, Module]) -> None:
        self.tables: list[Table] = []
        self.tensor_paths: dict[int, str] = {}
        """By id, the path of each tensor that is neither a parameter nor a buffer."""
        self.asks_for_types = False
        """Whether any of the code that ran might compare a `type()` with `int`."""
        self._seen: dict[int, Any] = {id(module): module for module in modules.values()}
        self._ran: dict[int, types.CodeType] = {}
        self._names: set[str] = {"__call__"}
        self._models_names: set[str] = set()
        self._waiting: dict[object, list[tuple[Any, str]]] = defaultdict(list)
        """What to reach once code uses a name, or once the code with an id runs."""
        self._globals: dict[int, Globals] = {}
        self._python_modules: list[dict[str, Any]] = []
        self._caches: list[tuple[Any, int]] = []
        self._pending: deque[tuple[Any, str]] = deque()
        self._collector: int | None = None
        """The thread in which the garbage collector is running."""
        self._imports = _imports_under_way(sys._getframe())
        # A debugger or a measure of coverage keeps its own hook.
        is_traced = sys.gettrace() is not None
        self._set_hook = sys.setprofile if is_traced else sys.settrace
        self._other_hook: Any = sys.getprofile() if is_traced else None
        for prefix, module in modules.items():
            self._add_module(module, prefix.removesuffix("."))
        self._pending.append((model, getattr(model, "__name__", "self")))
        for hooks in (module_hooks._global_forward_pre_hooks, module_hooks._global_forward_hooks):
            self._pending += [(hook, type(hook).__name__) for hook in hooks.values()]
        self._reach_pending()

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A collection runs finalisers and callbacks, which are not the model's code.
        first, last = (functools.partial(self._on_collection, phase) for phase in ("start", "stop"))
        gc.callbacks[:] = [first, *gc.callbacks, last]
        self._set_hook(self._on_event)
        try:
            yield
        finally:
            self._set_hook(self._other_hook)
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)

    @hidden_from_dynamo
    def _on_collection(self, awaited: str, phase: str, _facts: Any) -> None:
        if phase == awaited:
            self._collector = threading.get_ident() if phase == "start" else None

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` with Python's trace hook off, which would slow PyTorch's work down."""
        self._set_hook(self._other_hook)
        try:
            return function(*args)
        finally:
            self._set_hook(self._on_event)

    def changes(self) -> list[Change]:
        return [change for table in self.tables for change in table.changes()]

    def restore(self) -> None:
        changes = self.changes()
        for change in changes:
            change.table.put(change.key, change.old)
        # A cached function may have set up what has just been undone.
        is_undone = not all(change.table.is_private for change in changes)
        for cache, misses in self._caches:
            if cache.cache_info().misses != misses and (is_undone or _holds_traced(cache)):
                cache.cache_clear()

    @hidden_from_dynamo  # It traces the branches of `torch.cond`, and would compile this hook too.
    def _on_event(self, frame: types.FrameType, event: str, _arg: Any) -> None:
        if (
            event != "call"
            or id(frame.f_code) in self._ran
            or self._collector == threading.get_ident()
        ):
            return
        # What an import does in the middle of a call must stay done.
        is_models = is_models_code(frame.f_globals.get("__name__"))
        if not is_models or _imports_under_way(frame) == self._imports:
            self._enter(frame.f_code, frame.f_globals)

    def _enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._ran[id(code)] = code
        names = {*code.co_names, *(item for item in code.co_consts if type(item) is str)}
        self._names |= names
        for key in (id(code), *sorted(names)):
            self._pending += self._waiting.pop(key, ())
        if is_models_code(namespace.get("__name__")):
            self.asks_for_types |= {"type", "int"} <= names
            self._models_names |= names
            self._add_globals(namespace, set(code.co_names))
            for other in self._python_modules:
                self._add_globals(other, other.keys() & names)
        self._reach_pending()

    def _add_module(self, module: Module, path: str) -> None:
        self.tables.append(table := Attributes(module, path, is_private=True))
        self._pending.append((type(module), type(module).__name__))
        for name, value in table.before.items():
            if name not in MODULE_INTERNALS:
                self._pending.append((value, table.path_of(name)))
            elif name in ("_modules", "_forward_hooks", "_forward_pre_hooks"):
                self.tables.append(Table(value, table.path_of(name), is_private=True))
                self._pending += [(hook, type(hook).__name__) for hook in value.values()]

    def _add_globals(self, namespace: dict[str, Any], names: set[str]) -> None:
        if (table := self._globals.get(id(namespace))) is None:
            table = self._globals[id(namespace)] = Globals(namespace, "")
            self.tables.append(table)
        for name in sorted(names - table.before.keys()):
            if name.startswith("__"):  # Python's, or Dynamo's.
                continue
            table.before[name] = namespace.get(name, MISSING)
            self._pending.append((table.before[name], name))

    def _reach_pending(self) -> None:
        while self._pending:
            value, path = self._pending.popleft()
            if type(value) is torch.Tensor:
                self.tensor_paths.setdefault(id(value), path)
            if id(value) not in self._seen and not issubclass(type(value), _INERT):
                self._seen[id(value)] = value
                self._reach(value, path)

    def _reach(self, value: Any, path: str) -> None:
        kind = type(value)
        if kind is _LRU_CACHE:
            self._caches.append((value, value.cache_info().misses))
        if kind in _PARTS:
            self._pending += [(getattr(value, name, None), path) for name in _PARTS[kind]]
        elif kind is types.FunctionType:
            self._reach_function(value, path)
        elif kind is types.CellType:
            self._add_items(Cell(value, path))
        elif kind is ContextVar:
            self._add_items(Variable(value, path))
        elif value is time:
            self.tables.append(Opaque(value, "time"))
        elif issubclass(kind, types.ModuleType):
            if is_models_code(value.__name__) or value.__name__ in _WAYS_TO_RANDOM:
                self._python_modules.append(vars(value))
                self._add_globals(vars(value), vars(value).keys() & self._models_names)
        elif issubclass(kind, type):
            if is_models_code(value.__module__):
                self._add_attributes(value, path)
                self._pending += [(base, base.__name__) for base in value.__bases__]
        elif is_opaque(kind):
            self.tables.append(Opaque(value, path))
        elif issubclass(kind, Module) or str(kind.__module__).partition(".")[0] not in _TRACERS:
            self._reach_object(value, path)

    def _reach_function(self, function: types.FunctionType, path: str) -> None:
        code = function.__code__
        cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
        found: list[tuple[Any, str]] = [(cell, name) for cell, name in cells]
        if not is_models_code(function.__globals__.get("__name__")):
            # A decorator, of which only the function that it wraps is the model's.
            wrapped = (item for cell, *_ in found for item in Cell(cell, "").before.values())
            self._pending += [(item, path) for item in wrapped if callable(item)]
            return
        for defaults in (function.__defaults__, function.__kwdefaults__):
            found.append((defaults, f"the defaults of {code.co_name}"))
        (self._pending if id(code) in self._ran else self._waiting[id(code)]).extend(found)
        self._add_attributes(function, path)

    def _reach_object(self, value: Any, path: str) -> None:
        kind = type(value)
        if kind is dict and "__builtins__" in value:  # Globals, which are watched by name.
            return
        if issubclass(kind, dict):
            self._add_items(Table(value, path))
        elif issubclass(kind, list | deque | set):
            self._add_items(Collection(value, path))
        elif issubclass(kind, tuple):
            self._pending += [(item, f"{path}[{n}]") for n, item in enumerate(value)]
        if kind not in (dict, list, tuple, set):
            self._add_attributes(value, path)
            self._pending.append((kind, kind.__name__))

    def _add_items(self, table: Table) -> None:
        self.tables.append(table)
        items = ((k, v) for k, v in table.before.items() if type(v) not in SCALARS)
        self._pending += [(item, table.path_of(key)) for key, item in items]

    def _add_attributes(self, owner: Any, path: str) -> None:
        self.tables.append(table := Attributes(owner, path))
        for name, item in table.before.items():
            is_used = name in self._names or type(item) is types.FunctionType
            found = item, table.path_of(name)
            (self._pending if is_used else self._waiting[name]).append(found)


def _imports_under_way(frame: Any) -> int:
    count = 0
    while frame is not None:
        count += frame.f_code.co_name == "_find_and_load"
        frame = frame.f_back
    return count


def _holds_traced(cache: Any) -> bool:
    pending, seen = gc.get_referents(cache), set[int]()
    while pending:
        kind = type(value := pending.pop())
        if issubclass(kind, _TRACED):
            return True
        if id(value) not in seen and not issubclass(kind, _CODE + _INERT):
            seen.add(id(value))
            pending += gc.get_referents(value)
    return False
