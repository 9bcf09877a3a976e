"""Captures a model with `torch.export`."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.copying import is_dynamic
from mlirpipe.import_.dynamic_shapes import Shapes, Varying, shapes_of, stopping_unless_serving
from mlirpipe.import_.exported import (
    depend_on_strides,
    from_exported,
    functional_graph,
    placeholders_of,
)
from mlirpipe.import_.graph import Graph
from mlirpipe.import_.isolation import private_attributes
from mlirpipe.import_.layouts import dense_in, memory_order
from mlirpipe.import_.scopes import record_source_lines
from mlirpipe.import_.state import (
    Assignments,
    ModelState,
    modules_of,
    not_a_buffer,
)
from mlirpipe.import_.tracing import reported, tracing
from mlirpipe.import_.watcher import Watcher
from mlirpipe.runtime.binding import Binder
from mlirpipe.runtime.program import Signature, TensorSpec
from mlirpipe.runtime.runner import Arguments
from mlirpipe.runtime.structure import contents, flatten, flatten_contents

Model: TypeAlias = torch.nn.Module | Callable[..., Any] | ExportedProgram


def example_arguments(model: Model, args: Any, kwargs: dict[str, Any] | None) -> Arguments:
    """Check what the user passed to `compile` and its kin."""
    if not callable(model):
        kind = type(model).__name__
        raise InputError(
            f"the model must be an nn.Module, a function or an ExportedProgram, not {kind}"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("TorchScript cannot be compiled; pass the nn.Module that it was made from")
    if args is None and kwargs is None:
        if not isinstance(model, ExportedProgram) or model.example_inputs is None:
            raise InputError("example inputs are needed, as in compile(model, (x,))")
        args, kwargs = model.example_inputs
    if args is None or hasattr(args, "shape"):  # One tensor, or an array that is refused below.
        args = () if args is None else (args,)
    if not isinstance(args, tuple | list):
        raise InputError(f"args must be a tuple of example inputs, not {type(args).__name__}")
    return Arguments.of(tuple(args), dict(kwargs or {}))


class Trace(NamedTuple):
    program: ExportedProgram
    """It takes and returns only tensors. Its last results are the new values of buffers."""
    signature: Signature
    assignments: Assignments
    watcher: Watcher


def capture(
    model: Model,
    arguments: Arguments,
    state: ModelState | None = None,
    varying: Varying | None = None,
    serving: Shapes | None = None,
) -> Graph:
    """The functional graph of `model` for these inputs, and `state` or else its own.

    Sizes are fixed, but for `varying`. With any `varying`, an exported program keeps its own.
    A trace that turns out not to hold for the shapes `serving` ends early, in a `CompileError`.
    """
    if isinstance(model, ExportedProgram):
        return from_exported(model, arguments, is_fixed=varying is None)
    state = state or ModelState(root_module(model))
    # In this mode PyTorch does not take sizes to be above 1, so that its guards are complete.
    with shape_config.patch(backed_size_oblivious=bool(varying and varying.sizes)):
        trace = export(model, arguments, varying, state, serving)
        _refuse_scalar_state(model, arguments, varying, state, trace)
        graph = functional_graph(trace.program, without_wrapper)
    state.follow(graph, trace.assignments)
    graph.signature = trace.signature
    graph.trusts_traced_strides = trace.watcher.reads_strides
    if trace.watcher.writes_view_or_copy:
        depend_on_strides(graph)
    return graph


def captures(
    model: Model,
    arguments: Arguments,
    varying: Varying,
    state: ModelState | None = None,
    is_new: Callable[[list[torch.Tensor]], bool] = lambda _: True,
) -> Iterator[Graph]:
    """Graphs that may serve `arguments`, the most general first. The last is for them alone.

    Other inputs are traced in their place only if `is_new`.
    """
    shapes = shapes_of(arguments.tensors)
    if isinstance(model, ExportedProgram):
        if varying.sizes and is_dynamic(model.graph_module):
            yield capture(model, arguments, state, varying)
    elif varying.sizes:
        for traced in varying.to_trace(shapes):
            tensors = list(map(_resized, arguments.tensors, traced))
            if not any(varying.for_export(traced)) or not is_new(tensors):
                continue
            try:
                graph = capture(model, arguments._replace(tensors=tensors), state, varying, shapes)
            except CompileError:
                if varying.is_required and traced == shapes:
                    raise
                continue
            if _serves(graph, arguments.tensors):
                yield graph
    yield capture(model, arguments, state)


def _resized(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    found = TensorSpec.of(tensor)
    if found.shape == shape:
        return tensor
    return dense_in(found._replace(shape=shape), memory_order(found)).empty()


def _serves(graph: Graph, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the guards so far allow these inputs. The import may add more."""
    return Binder(graph.interface()).sizes(tensors) is not None


def export(
    model: Callable[..., Any],
    arguments: Arguments,
    varying: Varying | None = None,
    state: ModelState | None = None,
    serving: Shapes | None = None,
) -> Trace:
    root, failure = root_module(model), "torch.export could not capture the model"
    calls: list[tuple[Signature, Assignments, Watcher]] = []

    def run(tensors: Any) -> tuple[Any, ...]:
        assignments = Assignments(root)
        read.clear()
        check = stopping_unless_serving(shapes_of(tensors), serving or ())
        try:
            # Export prints the graph so far for PyTorch's own errors, but not for ours.
            with reported(failure), Watcher(check) as watcher:
                for condition, _ in varying.conditions(shapes_of(tensors)) if varying else ():
                    torch._check(condition)
                signature, leaves = _trace_call(model, arguments, tensors)
            calls.append((signature, assignments, watcher))
            return *map(watcher.current, leaves), *assignments.settle(watcher, tensors, read)
        finally:
            assignments.undo()

    # New tensors, or export would assume that examples which share memory always do.
    inputs = tuple(TensorSpec.of(tensor).empty() for tensor in arguments.tensors)
    shapes = (varying.for_export(shapes_of(inputs)),) if varying and varying.sizes else None
    state = state or ModelState(root)
    modules = {id(m): m for m in (*modules_of(root).values(), *state.modules.values())}
    with tracing(failure), private_attributes(modules.values()) as read:
        state.install()
        state.packed_layers.install()
        flat = _FlatModel(root, run)
        trace = Trace(
            torch.export.export(flat, inputs, dynamic_shapes=shapes, strict=False), *calls[-1]
        )
    used = {item.target for node, item in placeholders_of(trace.program) if node.users}
    constants = {id(value) for name, value in trace.program.constants.items() if name in used}
    for path, old in trace.assignments.forgotten:
        if id(old) in constants or f"model.{path}" in used:
            raise not_a_buffer(path)
    return trace


def _refuse_scalar_state(
    model: Callable[..., Any],
    arguments: Arguments,
    varying: Varying | None,
    state: ModelState,
    trace: Trace,
) -> None:
    """A Python number that the model changes is harmless only if the next call is the same."""
    scalars, assignments = trace.assignments.scalars, trace.assignments
    is_resized = any(
        is_buffer and getattr(state.buffers.get(paths[0]), "shape", None) != tensor.shape
        for paths, tensor, is_buffer in assignments.targets
    )
    if not scalars or is_resized:  # The numbers then record the size of a cached table.
        return

    def text(program: ExportedProgram) -> Any:
        tensors = [t for t in program.constants.values() if torch.is_tensor(t) and t.numel() == 1]
        return str(program.graph), repr([tensor.item() for tensor in tensors])

    later = copy.copy(state)
    later.attributes = state.attributes | scalars
    if text(export(model, arguments, varying, later).program) != text(trace.program):
        raise not_a_buffer(" and ".join(scalars))


def root_module(model: Model) -> torch.nn.Module | None:
    """The module whose `named_modules()` gives the scopes: for a function, those that it uses."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module):
        return owner
    if not inspect.isfunction(model):
        return None
    variables = inspect.getclosurevars(model)
    named = {**variables.globals, **variables.nonlocals}.items()
    modules = {name: value for name, value in named if isinstance(value, torch.nn.Module)}
    if len(modules) <= 1:
        return next(iter(modules.values()), None)
    root = torch.nn.Module()
    root._modules.update(modules)
    return root


class _FlatModel(torch.nn.Module):
    """Takes and returns only tensors, so `torch.export` need not know the classes around them."""

    def __init__(self, root: torch.nn.Module | None, run: Callable[..., Any]) -> None:
        super().__init__()
        self.model = root
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        record_source_lines(get_proxy_mode().tracer)
        return self.run(tensors)


def _trace_call(model: Any, arguments: Arguments, tensors: Any) -> tuple[Signature, list[Any]]:
    mutables: list[Any] = []
    args, kwargs = arguments.with_tensors(tensors, mutables)
    before = [contents(container) for container in mutables]
    result = model(*args, **kwargs)

    def identities(parts: Any) -> list[tuple[Any, int]]:
        return [(key, id(item)) for part in parts for key, item in part]

    changed = [
        number
        for number, old in enumerate(before)
        if identities(old) != identities(contents(mutables[number]))
    ]
    leaves: list[Any] = []
    structure = flatten(result, leaves, mutables)
    updates = tuple((n, flatten_contents(mutables[n], leaves, mutables)) for n in changed)
    return Signature(arguments.structure, arguments.keywords, structure, updates), leaves


def without_wrapper(path: str) -> str:
    return "" if path == "model" else path.removeprefix("model.")
