"""Calls a model under `torch.export`, and leaves the model as it was."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram

from mlirpipe.import_.capture.patches.disabling import record_disabled_ops
from mlirpipe.import_.capture.patches.export import without_generating_code
from mlirpipe.import_.capture.patches.gradients import (
    Differentiates,
    below_autograd,
    stopping_at_gradients,
)
from mlirpipe.import_.capture.patches.isolation import private_attributes
from mlirpipe.import_.capture.patches.source_lines import record_source_lines
from mlirpipe.import_.capture.state.buffers import Assignments, ModelState, modules_of
from mlirpipe.import_.capture.state.python_state import PythonState
from mlirpipe.import_.capture.state.watcher import Watcher
from mlirpipe.import_.capture.tracing import reported, tracing
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.closures import FunctionCode
from mlirpipe.runtime.program.program import Signature
from mlirpipe.runtime.program.structure import contents, flatten, flatten_contents

_FAILURE = "torch.export could not capture the model"

Reads = set[tuple[int, str]]
"""Attributes of modules that were read before they were assigned, as `(id, name)`."""


def export_with(
    body: Callable[[Sequence[torch.Tensor], Reads], tuple[Any, ...]],
    root: torch.nn.Module | None,
    state: ModelState,
    inputs: tuple[torch.Tensor, ...],
    shapes: Any,
    differentiates: bool = False,
) -> ExportedProgram:
    """Export `body`, while the modules of `root` hold `state`. `shapes` is export's own."""
    modules = {id(m): m for m in (*modules_of(root).values(), *state.modules.values())}
    with tracing(_FAILURE), private_attributes(modules.values()) as read:

        def run(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
            # Export prints the graph so far for PyTorch's own errors, but not for ours.
            recorder = below_autograd if differentiates else stopping_at_gradients
            with reported(_FAILURE), recorder():
                return body(tensors, read)

        state.install()
        state.packed_layers.install()
        flat = _FlatModel(root, run)
        with suppress(Differentiates), without_generating_code():
            dynamic = shapes and (shapes,)
            return torch.export.export(flat, inputs, dynamic_shapes=dynamic, strict=False)
    return export_with(body, root, state, inputs, shapes, differentiates=True)


class TracedCall:
    """Make one in the `body` of `export_with`, `run` it, and always `undo` it."""

    def __init__(
        self,
        model: Callable[..., Any],
        root: torch.nn.Module | None,
        state: ModelState,
        before_op: Callable[[], None] = lambda: None,
    ) -> None:
        self._model, self.assignments = model, Assignments(root)
        self.python = PythonState(model, modules_of(root))
        self.watcher = Watcher(before_op, self.python.unwatched, state.held_buffers())

    def run(self, arguments: Arguments, tensors: Sequence[Any]) -> tuple[Signature, list[Any]]:
        """The call's signature, and the leaves of its result and of its updates."""
        mutables: list[Any] = []
        args, kwargs = arguments.with_tensors(tensors, mutables)
        before = [contents(container) for container in mutables]
        with self.watcher, self.python.watching():
            result = self._model(*args, **kwargs)
        changed = [n for n, old in enumerate(before) if _differ(old, contents(mutables[n]))]
        leaves: list[Any] = []
        structure = flatten(result, leaves, mutables)
        updates = tuple((n, flatten_contents(mutables[n], leaves, mutables)) for n in changed)
        signature = Signature(arguments.structure, arguments.keywords, structure, updates)
        return signature, [*map(self.watcher.current, leaves)]

    def undo(self) -> None:
        self.python.restore()
        self.assignments.undo()


def _differ(old: Any, new: Any) -> bool:
    def identities(parts: Any) -> list[tuple[Any, Any]]:
        pairs = (pair for part in parts for pair in part)
        return [(key, item if isinstance(item, FunctionCode) else id(item)) for key, item in pairs]

    return identities(old) != identities(new)


class _FlatModel(torch.nn.Module):
    """Takes and returns only tensors, so `torch.export` need not know the classes around them."""

    def __init__(self, root: torch.nn.Module | None, run: Callable[..., Any]) -> None:
        super().__init__()
        self.model = root
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        record_source_lines()
        record_disabled_ops()
        return self.run(tensors)
