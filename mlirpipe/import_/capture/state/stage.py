"""Calls a model several times in one trace that is thrown away, to compare what the calls do."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch

from mlirpipe.errors import Error
from mlirpipe.import_.capture.dynamic_shapes import shapes_of
from mlirpipe.import_.capture.state.buffers import ModelState, modules_of
from mlirpipe.import_.capture.state.places import Attributes, Change, Table, appended
from mlirpipe.import_.capture.state.provenance import Provenance
from mlirpipe.import_.capture.traced_call import Reads, TracedCall, export_with
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.torch.specs import TensorSpec


class Visit(NamedTuple):
    """What one traced call did to Python objects."""

    arguments: Arguments
    """With a `TensorSpec` for each tensor."""
    reads: Reads
    writes: Reads | None
    """The attributes of modules that it assigned, or None if it changed other things too."""

    @classmethod
    def of(cls, arguments: Arguments, reads: Reads, changes: list[Change]) -> "Visit":
        specs: Any = [*map(TensorSpec.of, arguments.tensors)]
        writes = {(id(change.table.owner), change.key) for change in changes}
        is_known = all(map(_is_module_attribute, changes))
        arguments = arguments._replace(tensors=specs, mutables=[])
        return cls(arguments, set(reads), writes if is_known else None)

    @property
    def kind(self) -> Hashable:
        """Calls of a kind differ only in sizes over 1, which models seldom treat apart."""
        shapes = shapes_of(self.arguments.tensors)
        return *self.arguments[:2], tuple(tuple(min(n, 2) for n in shape) for shape in shapes)

    def inputs(self) -> tuple[torch.Tensor, ...]:
        specs: Any = self.arguments.tensors
        return tuple(spec.empty() for spec in specs)

    def may_affect(self, other: "Visit") -> bool:
        return self.writes is None or not self.writes.isdisjoint(other.reads)


class Call(NamedTuple):
    outcome: int
    """The `Provenance` number of the call's results and writes. Equal calls have equal ones."""
    changes: dict[Hashable, Change]
    values: dict[Hashable, int]
    """For each place, the `Provenance` number of what was assigned or appended to it."""


class Stage:
    """Calls the model in one trace, which is thrown away."""

    def __init__(self, model: Any, root: torch.nn.Module | None, state: ModelState) -> None:
        self._model, self._root, self._state = model, root, state
        self._undo, self.provenance, self.only_sets_up = ExitStack(), Provenance(), False
        self.tables: list[Table] = []
        """The Python objects that the last call could reach."""
        self.is_for_inference = root is not None and not any(m.training for m in root.modules())
        for module in modules_of(root).values():
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    self.provenance.add_weight(tensor)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        with self._undo:
            yield

    def call(self, visit: Visit, tensors: Any = None, stand_ins: Sequence[Change] = ()) -> Call:
        """The changes to Python objects stay, for the next call to find."""
        provenance = self.provenance
        provenance.add_inputs(tensors := tensors or visit.inputs())
        for change in stand_ins:
            self._undo.callback(change.table.put, change.key, change.old)
            change.table.put(change.key, change.new)
        call = TracedCall(self._model, self._root, self._state)
        self._undo.callback(call.undo)
        self.tables = call.python.tables
        with provenance:
            signature, leaves = call.run(visit.arguments, tensors)
        buffers = call.assignments.buffers_now(call.watcher)
        outcome = provenance.number_of((repr(signature), leaves, list(tensors), buffers))
        changes = {change.place: change for change in call.python.changes()}
        values = {p: provenance.number_of(appended(c) or c.new) for p, c in changes.items()}
        provenance.end_call(call.assignments.rewind(provenance.varies, self._state.first_slots))
        return Call(outcome, changes, values)


class _Over(Error):
    """Ends a trace whose graph is not needed."""


def staged(
    model: Any,
    root: torch.nn.Module | None,
    state: ModelState,
    check: Callable[[Stage, Any], None],
    inputs: tuple[torch.Tensor, ...] = (),
    shapes: Any = None,
) -> None:
    def body(tensors: Any, _reads: Reads) -> NoReturn:
        check(Stage(model, root, state), tensors)
        raise _Over

    with suppress(_Over):
        export_with(body, root, state, inputs, shapes)


def _is_module_attribute(change: Change) -> bool:
    return isinstance(change.table, Attributes) and change.table.is_private
