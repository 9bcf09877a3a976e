"""What the model itself adds to a profile: its modules' classes, and their times in eager."""

import copy
import functools
import statistics
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.nn import Module

from mlirpipe.import_.capture.capture import root_module
from mlirpipe.import_.capture.state.buffers import modules_of
from mlirpipe.import_.failures import cause_of
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.structure import unflatten

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1.0, 3, 200


def describe_layers(model: Any) -> dict[str, tuple[str, str]]:
    """By scope, the name of a module's class and its settings."""
    return {
        prefix.removesuffix("."): (type(module).__name__, module.extra_repr())
        for prefix, module in modules_of(root_module(model)).items()
    }


def time_eager(model: Any, arguments: Arguments) -> dict[str, float]:
    """By scope, the median seconds that eager spends in a module and not in the modules in it.

    It runs a copy that shares the parameters. A function cannot be copied, so it is timed whole.
    """
    if isinstance(model, ExportedProgram):
        return {}
    on_gpu = any(tensor.is_cuda for tensor in arguments.tensors)
    try:
        with torch.no_grad(), torch.random.fork_rng(None if on_gpu else []):
            runs = _runs(_Stopwatch(model, on_gpu), arguments)
    except Exception as error:  # The user's code, which may have changed since it was compiled.
        warnings.warn(f"mlirpipe: eager was not timed: {cause_of(error)}", stacklevel=4)
        return {}
    return {scope: statistics.median(run[scope] for run in runs) for scope in runs[0]}


def _runs(stopwatch: "_Stopwatch", arguments: Arguments) -> list[dict[str, float]]:
    def run() -> dict[str, float]:
        values = unflatten(arguments.structure, (t.clone() for t in arguments.tensors), [])
        count = len(values) - len(arguments.keywords)
        kwargs = dict(zip(arguments.keywords, values[count:], strict=True))
        return stopwatch.time(values[:count], kwargs)

    run()
    runs: list[dict[str, float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < deadline):
        runs.append(run())
    return runs


class _Stopwatch:
    """Wraps each `forward`. Hooks would turn off the fused paths of torch's own transformer."""

    def __init__(self, model: Any, on_gpu: bool) -> None:
        self._on_gpu, self._scopes = on_gpu, [""]
        self._seconds, self._calls, self._last = defaultdict[str, float](float), Counter[str](), 0.0
        if isinstance(owner := getattr(model, "__self__", model), Module):
            model = copy.deepcopy(model, {id(weight): weight for weight in owner.parameters()})
            for prefix, module in modules_of(root_module(model)).items():
                if prefix:
                    module.forward = self._timed(prefix.removesuffix("."), module.forward)
        self._model = model

    def time(self, args: Any, kwargs: dict[str, Any]) -> dict[str, float]:
        self._lap()
        self._seconds, self._calls = defaultdict(float), Counter()
        self._model(*args, **kwargs)
        self._lap()
        return self._seconds

    def _timed(self, scope: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._lap()
            earlier = self._calls[scope]
            self._calls[scope] += 1
            self._scopes.append(f"{scope}@{earlier}" if earlier else scope)
            try:
                return forward(*args, **kwargs)
            finally:
                self._lap()
                self._scopes.pop()

        return timed

    def _lap(self) -> None:
        """Charge the time since the last lap to the module that is running."""
        if self._on_gpu:
            torch.cuda.synchronize()
        now = time.perf_counter()
        self._seconds[self._scopes[-1]] += now - self._last
        self._last = now
