"""Captures a model with `torch.export`."""

import copy
import inspect
import re
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx
from torch._export.utils import _check_input_constraints_for_graph
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from mlirpipe.errors import CompileError, Error, InputError
from mlirpipe.import_.aliasing import make_functional
from mlirpipe.import_.copying import copy_graph, is_dynamic
from mlirpipe.import_.dynamic_shapes import Shapes, Varying, shapes_of, stopping_unless_serving
from mlirpipe.import_.failures import cause_of, reraise_interrupt
from mlirpipe.import_.graph import Graph, Weight, remove_dead_calls, spec_of
from mlirpipe.import_.identity import is_plain, is_wrapper, storage_of
from mlirpipe.import_.isolation import private_attributes, tracing_alone
from mlirpipe.import_.layouts import dense_in, memory_order
from mlirpipe.import_.scopes import ScopeNamer, record_source_lines, user_line
from mlirpipe.import_.state import (
    Assignments,
    ModelState,
    modules_of,
    not_a_buffer,
    refuse_overlapping_writes,
)
from mlirpipe.import_.watcher import Watcher, is_view_or_copy
from mlirpipe.import_.wrappers import open_wrappers, with_wrappers_traced
from mlirpipe.runtime.binding import Binder
from mlirpipe.runtime.program import Signature, TensorSpec
from mlirpipe.runtime.runner import Arguments
from mlirpipe.runtime.structure import contents, flatten, flatten_contents

Model: TypeAlias = torch.nn.Module | Callable[..., Any] | ExportedProgram

_NEEDS_DATA = re.compile(r"numpy|data pointer|data.dependent|FakeTensor|meta tensor", re.IGNORECASE)
"""In the errors of code that wants the values of the tensors that it is traced with."""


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
        return _from_exported(model, arguments, is_fixed=varying is None)
    state = state or ModelState(root_module(model))
    # In this mode PyTorch does not take sizes to be above 1, so that its guards are complete.
    with shape_config.patch(backed_size_oblivious=bool(varying and varying.sizes)):
        trace = export(model, arguments, varying, state, serving)
        _refuse_scalar_state(model, arguments, varying, state, trace)
        graph = _functional_graph(trace.program, without_wrapper)
    state.follow(graph, trace.assignments)
    graph.signature = trace.signature
    graph.trusts_traced_strides = trace.watcher.reads_strides
    if trace.watcher.writes_view_or_copy:
        _depend_on_strides(graph)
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


def _depend_on_strides(graph: Graph) -> None:
    graph.needs_strides = True
    graph.symbols.exclude_one(range(len(graph.symbols.examples)))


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
            with _reported(failure), Watcher(check) as watcher:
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
    with _tracing(failure), private_attributes(modules.values()) as read:
        state.install()
        state.packed_layers.install()
        flat = _FlatModel(root, run)
        trace = Trace(
            torch.export.export(flat, inputs, dynamic_shapes=shapes, strict=False), *calls[-1]
        )
    used = {item.target for node, item in _placeholders(trace.program) if node.users}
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


def _placeholders(program: ExportedProgram) -> list[tuple[fx.Node, Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(nodes, program.graph_signature.input_specs, strict=True))


def decompose(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    """Trace `program` again, which also removes its in-place ops."""
    # PyTorch warns about its own copy of a deprecated class.
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")
    # PyTorch fails on writes to weights that share memory, so each gets its own for the trace.
    stored = {n: t for n, t in _stored(program).items() if torch.is_tensor(t) and is_plain(t)}
    users = Counter(map(storage_of, stored.values()))
    apart = {n: _stand_in(t) for n, t in stored.items() if users[storage_of(t)] > 1}
    with _tracing("PyTorch could not make the model functional"), _adding_no_guards(program):
        result = with_tensors(program, apart).run_decompositions(table)
    originals = {storage_of(tensor): stored[name] for name, tensor in apart.items()}
    tensors = {n: t for n, t in _stored(result).items() if torch.is_tensor(t) and is_plain(t)}
    return with_tensors(result, {n: originals.get(storage_of(t), t) for n, t in tensors.items()})


def _adding_no_guards(program: ExportedProgram) -> AbstractContextManager[Any]:
    """The first trace has the guards that values depend on. A second adds some for strides."""
    values = [node.meta.get("val") for node in program.graph.nodes]
    mode = torch._guards.detect_fake_mode(values)
    if mode is None or mode.shape_env is None or mode.shape_env.unbacked_symint_counter:
        return nullcontext()  # Checks on sizes from data would be lost too.
    return mode.shape_env.suppress_guards()


def _stored(program: ExportedProgram) -> dict[str, Any]:
    return {**program.constants, **program.state_dict}


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    empty = TensorSpec.of(tensor).empty()
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty


def with_tensors(program: ExportedProgram, tensors: dict[str, torch.Tensor]) -> ExportedProgram:
    """A copy of `program` that holds `tensors` in place of its own of those names."""
    twin = copy.copy(program)
    twin._state_dict, twin._constants = (
        {name: tensors.get(name, value) for name, value in table.items()}
        for table in (program.state_dict, program.constants)
    )
    return twin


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


def _from_exported(program: ExportedProgram, arguments: Arguments, is_fixed: bool) -> Graph:
    args, kwargs = arguments.with_tensors([t.detach() for t in arguments.tensors], [])
    try:
        inputs = program._get_flat_args_with_check(args, kwargs)[0]
        specs = _placeholders(program)
        placeholders = [node for node, item in specs if item.kind == InputKind.USER_INPUT]
        with_paths = [
            ((pytree.GetAttrKey(n.name),), x) for n, x in zip(placeholders, inputs, strict=True)
        ]
        _check_input_constraints_for_graph(placeholders, with_paths, program.range_constraints)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the exported program does not take these inputs: {error}") from error
    for node, value in zip(placeholders, inputs, strict=True):
        if isinstance(value, torch.Tensor) and value.dtype != node.meta["val"].dtype:
            expected = node.meta["val"].dtype
            raise InputError(
                f"the exported program takes {expected} for {node.name}, not {value.dtype}"
            )

    # It was traced for sizes above 1, and PyTorch runs the same ops on the others.
    is_fixed |= any(
        isinstance(traced, torch.SymInt) and size < 2
        for node, value in zip(placeholders, inputs, strict=True)
        if isinstance(value, torch.Tensor)
        for traced, size in zip(node.meta["val"].shape, value.shape, strict=True)
    )
    is_fixed |= any(isinstance(node.meta["val"], torch.SymInt) for node in placeholders)
    graph = _functional_graph(program, str, inputs, is_fixed=is_fixed, least=3)
    if _writes_view_or_copy(program):
        _depend_on_strides(graph)
    by_tensor = {id(value): node for value, node in zip(inputs, graph.inputs, strict=True)}
    graph.inputs = [by_tensor[id(tensor)] for tensor in Arguments.of(args, kwargs).tensors]
    markers = [torch.empty(0) for _ in graph.outputs]
    by_marker = dict(zip(map(id, markers), graph.outputs, strict=True))
    leaves: list[Any] = []
    # The arguments' containers are numbered first.
    result = flatten(
        pytree.tree_unflatten(markers, program.call_spec.out_spec), leaves, list(arguments.mutables)
    )
    graph.outputs = [by_marker[id(leaf)] for leaf in leaves]
    graph.signature = Signature(arguments.structure, arguments.keywords, result)
    return graph


def _writes_view_or_copy(program: ExportedProgram) -> bool:
    """`Watcher.writes_view_or_copy`, as far as a finished graph shows it."""
    storages, found = set(), False
    for node in program.graph.nodes:
        if not isinstance(node.target, OpOverload) or not node.all_input_nodes:
            continue
        values = [item.meta.get("val") for item in (node.all_input_nodes[0], node)]
        touched = [id(storage_of(value)) for value in values if torch.is_tensor(value)]
        if is_view_or_copy(node.target.overloadpacket.__name__, node.kwargs):
            storages.update(touched)
        found |= node.target._schema.is_mutable and not storages.isdisjoint(touched)
    return found


def _functional_graph(
    program: ExportedProgram, name_scope: ScopeNamer, inputs: Sequence[Any] = (), **sizes: Any
) -> Graph:
    """`sizes` are the options of `copy_graph`."""
    graph = _graph_of(program, name_scope, inputs, **sizes)
    if torch._C._is_any_autocast_enabled() or not make_functional(graph):
        graph = _graph_of(decompose(program, {}), name_scope, inputs, **sizes)
    remove_dead_calls(graph)
    refuse_overlapping_writes(graph)
    return graph


def _graph_of(
    program: ExportedProgram, name_scope: ScopeNamer, inputs: Sequence[Any], **sizes: Any
) -> Graph:
    signature = program.graph_signature
    stored = _stored(program)
    examples = []
    if inputs and is_dynamic(program.graph_module):
        supply = iter(inputs)
        examples = [
            next(supply) if item.kind == InputKind.USER_INPUT else stored.get(item.target)
            for item in signature.input_specs
        ]
    graph = copy_graph(with_wrappers_traced(program), name_scope, examples, **sizes)
    placeholders = list(zip(graph.inputs, signature.input_specs, strict=True))
    results = list(zip(graph.outputs, signature.output_specs, strict=True))

    by_name = {item.target or item.arg.name: node for node, item in placeholders}
    graph.inputs = [node for node, item in placeholders if item.kind == InputKind.USER_INPUT]
    graph.outputs = [value for value, item in results if item.kind == OutputKind.USER_OUTPUT]
    graph.writes = {by_name[item.target]: value for value, item in results if item.target}
    for node, item in placeholders:
        if item.kind == InputKind.USER_INPUT:
            continue
        tensor = torch.empty(0) if item.kind == InputKind.TOKEN else stored[item.target]
        if not isinstance(tensor, torch.Tensor):
            raise CompileError(
                f"{item.target} is a custom TorchScript object, which is not supported"
            )
        if is_wrapper(tensor):
            node.meta["spec"] = spec_of(tensor)
        # Tensors that export lifts are numbered anew for each shape, so those names are no use.
        name = name_scope(item.target or "")
        node.meta["weight"] = Weight(
            "" if "lifted_tensor" in name else name, tensor, node in graph.writes
        )
    open_wrappers(graph)
    return graph


@contextmanager
def _tracing(failure: str) -> Iterator[None]:
    with tracing_alone(), _reported(failure), torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def _reported(failure: str) -> Iterator[None]:
    """Reports any error in one line, with the user's own line of code."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        reraise_interrupt(error)
        kind, cause, advice = type(error).__name__, cause_of(error), ""
        if "DataDependent" in kind or _NEEDS_DATA.search(cause):
            advice = (
                "it branches on data or reads a tensor's values in Python, which mlirpipe.compile "
                'cannot trace but torch.compile(model, backend="mlirpipe") can run. '
            )
        file, line = user_line("".join(traceback.format_tb(error.__traceback__)))
        raise CompileError(f"{failure} at {file}:{line}: {advice}{kind}: {cause}") from error
