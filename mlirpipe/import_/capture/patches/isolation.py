"""Keeps a trace from changing the model, or disturbing the threads that run beside it.

`torch.export` swaps a model's weights for tensors with no data, and sends each call of any module,
in any thread, through its tracer.
"""

import concurrent.futures.thread  # noqa: F401 - its lock is taken inside `compiling`
import copy
import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import torch
from torch.fx.experimental.proxy_tensor import _ModuleStackTracer
from torch.nn import Module

from mlirpipe.garbage import postponing_full_collections
from mlirpipe.progress import showing
from mlirpipe.runtime.forks import fork_safe_lock

_compiling = fork_safe_lock()
MODULE_INTERNALS = frozenset(vars(Module()))
_TABLES = ("_parameters", "_buffers", "_modules")
_NOISY_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)
"""These log each error, with a graph or a traceback, before they raise it."""


@contextmanager
def compiling() -> Iterator[None]:
    """Tracing patches PyTorch's global state, so only one thread may compile at a time."""
    with _compiling, postponing_full_collections():
        yield


def copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's `__dict__`, with its own tables of weights, submodules and hooks."""
    return {n: copy.copy(v) if n in MODULE_INTERNALS else v for n, v in attributes.items()}


@contextmanager
def tracing_alone() -> Iterator[None]:
    """Other threads' modules bypass the tracer, and only this thread's logs are silenced."""
    thread = threading.get_ident()
    call_module, get_attribute = _ModuleStackTracer.call_module, _ModuleStackTracer.getattr

    def is_other_thread(_record: Any = None) -> bool:
        return threading.get_ident() != thread

    def call(tracer: Any, module: Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if is_other_thread():
            return forward(*args, **kwargs)
        return call_module(tracer, module, forward, args, kwargs)

    def get(tracer: Any, name: str, value: Any, cache: Any) -> Any:
        return value if is_other_thread() else get_attribute(tracer, name, value, cache)

    with compiling(), showing("Tracing the model"), ExitStack() as stack:
        stack.enter_context(patch.multiple(_ModuleStackTracer, call_module=call, getattr=get))
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            logger.addFilter(is_other_thread)
            stack.callback(logger.removeFilter, is_other_thread)
        yield


@contextmanager
def private_attributes(modules: Collection[Module]) -> Iterator[set[tuple[int, str]]]:
    """Give the modules copies of their attributes, while other threads still see the originals.

    The modules keep their identity, which a copy of the model would lose for closures and hooks.
    Yields a set that collects each attribute that is read before it is assigned, as `(id, name)`.
    """
    thread, assign, delete = threading.get_ident(), Module.__setattr__, Module.__delattr__
    originals = {id(module): vars(module) for module in modules}
    read: set[tuple[int, str]] = set()
    assigned: set[tuple[int, str]] = set()

    def redirected(module: Module) -> dict[str, Any] | None:
        return None if threading.get_ident() == thread else originals.get(id(module))

    def get(module: Module, name: str) -> Any:
        if (attributes := redirected(module)) is None:
            if (id(module), name) not in assigned:
                read.add((id(module), name))
        elif name == "__dict__":
            return attributes
        elif name in attributes:
            return attributes[name]
        elif not hasattr(type(module), name):
            raise AttributeError(name)
        return object.__getattribute__(module, name)

    def put(module: Module, name: str, value: Any) -> None:
        if (attributes := redirected(module)) is None:
            assigned.add((id(module), name))
        elif _is_plain(module, name, value):
            return attributes.update({name: value})
        assign(module, name, value)

    def remove(module: Module, name: str) -> None:
        if name not in (attributes := redirected(module) or {}):
            return delete(module, name)
        del attributes[name]

    # Dynamo traces the branches of `torch.cond`, and would step into a plain function here.
    methods: dict[str, Any] = {
        "__getattribute__": partialmethod(get),
        "__setattr__": put,
        "__delattr__": remove,
    }
    with patch.multiple(Module, **methods), ExitStack() as stack:
        for module in modules:
            original = originals[id(module)]
            stack.callback(object.__setattr__, module, "__dict__", original)
            object.__setattr__(module, "__dict__", copy_attributes(original))
        yield read


def _is_plain(module: Module, name: str, value: Any) -> bool:
    """Whether `Module.__setattr__` would put `value` straight into the module's `__dict__`."""
    return not (
        isinstance(value, Module | torch.nn.Parameter | torch.nn.Buffer)
        or any(name in vars(module)[table] for table in _TABLES)
        or hasattr(getattr(type(module), name, None), "__set__")
    )
