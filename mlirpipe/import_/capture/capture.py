"""Captures a model with `torch.export`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.export import ExportedProgram

from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture.copying import is_dynamic
from mlirpipe.import_.capture.dynamic_shapes import (
    Shapes,
    Varying,
    shapes_of,
    stopping_unless_serving,
)
from mlirpipe.import_.capture.exported import (
    depend_on_strides,
    from_exported,
    functional_graph,
    placeholders_of,
)
from mlirpipe.import_.capture.patches.export import allowing_small_sizes
from mlirpipe.import_.capture.patches.plain_sizes import sizes_looking_plain
from mlirpipe.import_.capture.state.buffers import ModelState, not_a_buffer
from mlirpipe.import_.capture.state.rehearsal import (
    refuse_if_symbols_show,
    refuse_other_settings,
    rehearse,
)
from mlirpipe.import_.capture.state.stage import Visit
from mlirpipe.import_.capture.state.stores import Plan, with_stores
from mlirpipe.import_.capture.traced_call import Reads, TracedCall, export_with
from mlirpipe.import_.graph.graph import Graph
from mlirpipe.import_.graph.identity import storage_of
from mlirpipe.import_.graph.layouts import dense_in, memory_order
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import sizes_for
from mlirpipe.runtime.program.program import Signature
from mlirpipe.runtime.torch.specs import TensorSpec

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
    call: TracedCall
    visit: Visit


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
    root, varies = root_module(model), bool(varying and varying.sizes)
    state = state or ModelState(root)
    with allowing_small_sizes(varies):
        trace = export(model, arguments, varying, state, serving)
        if varying and varies and trace.call.python.asks_for_types:
            refuse_if_symbols_show(model, root, state, trace.visit, varying)
        refuse_other_settings(model, root, state, trace.visit, trace.call.python)
        if plan := rehearse(model, root, state, trace.visit):
            trace = export(model, arguments, varying, state, serving, plan)
        try:
            graph = functional_graph(trace.program, without_wrapper)
        except CompileError:
            _name_written_constant(trace)
            raise
    state.follow(graph, trace.call.assignments)
    graph.signature = trace.signature
    graph.trusts_traced_strides = trace.call.watcher.reads_strides
    if trace.call.watcher.writes_view_or_copy:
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
    return sizes_for(graph.interface(), tensors) is not None


def export(
    model: Callable[..., Any],
    arguments: Arguments,
    varying: Varying | None,
    state: ModelState,
    serving: Shapes | None,
    plan: Plan | None = None,
) -> Trace:
    """`plan` says which changes to the user's objects the program is to repeat."""
    root, varying = root_module(model), varying or Varying({})
    calls: list[tuple[Signature, TracedCall, Visit]] = []

    def body(tensors: Any, reads: Reads) -> tuple[Any, ...]:
        check = stopping_unless_serving(shapes_of(tensors), serving or ())
        call = TracedCall(model, root, state, check)
        try:
            for condition, _ in varying.conditions(shapes_of(tensors)):
                torch._check(condition)
            reads.clear()
            with sizes_looking_plain(not varying.is_required) if shapes else nullcontext():
                signature, leaves = call.run(arguments, tensors)
            changes = call.python.changes()
            state.changed_places |= {change.place for change in changes}
            signature, stored = with_stores(signature, changes, plan or {})
            calls.append((signature, call, Visit.of(arguments, reads, changes)))
            stored = [*map(call.watcher.current, stored)]
            return *stored, *leaves, *call.assignments.settle(call.watcher, tensors)
        finally:
            call.undo()

    # New tensors, or export would assume that examples which share memory always do.
    inputs = tuple(TensorSpec.of(tensor).empty() for tensor in arguments.tensors)
    shapes = varying.for_export(shapes_of(inputs)) if varying.sizes else None
    trace = Trace(export_with(body, root, state, inputs, shapes), *calls[-1])
    used = {item.target for node, item in placeholders_of(trace.program) if node.users}
    for path in trace.call.assignments.forgotten:
        if f"model.{path}" in used:
            raise not_a_buffer(path)
    return trace


def _name_written_constant(trace: Trace) -> None:
    """PyTorch refuses such a write, but knows no name for a tensor in a container or a global."""
    inputs = placeholders_of(trace.program)
    constants = {node: trace.program.constants.get(item.target) for node, item in inputs}
    paths = {n: trace.call.python.tensor_paths.get(id(tensor)) for n, tensor in constants.items()}
    bases = {storage_of(node.meta["val"]): path for node, path in paths.items() if path}
    for node in trace.program.graph.nodes if bases else ():
        schema = getattr(node.target, "_schema", None)
        is_write = schema and schema.is_mutable and isinstance(node.args[0], torch.fx.Node)
        if is_write and (path := bases.get(storage_of(node.args[0].meta["val"]))):
            raise CompileError(f"the model writes {path} in place; register it as a buffer")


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


def without_wrapper(path: str) -> str:
    return "" if path == "model" else path.removeprefix("model.")
