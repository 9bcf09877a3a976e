"""Captures a model with `torch.export`."""

import inspect
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, TypeAlias

import torch
from torch import fx
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.aliasing import make_functional
from mlirpipe.import_.assignments import Assignments
from mlirpipe.import_.graph import Graph, Weight, copy_graph, is_dynamic, remove_dead_calls
from mlirpipe.import_.scopes import ScopeNamer, record_source_lines, user_line
from mlirpipe.runtime.program import Signature, TensorSpec
from mlirpipe.runtime.runner import Arguments
from mlirpipe.runtime.structure import contents, flatten, flatten_contents, unflatten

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
    args = (args,) if isinstance(args, torch.Tensor) else args or ()
    if not isinstance(args, tuple | list):
        raise InputError(f"args must be a tuple of example inputs, not {type(args).__name__}")
    return Arguments.of(tuple(args), dict(kwargs or {}))


def capture(model: Model, arguments: Arguments) -> Graph:
    """The functional graph of `model` for exactly these shapes."""
    if isinstance(model, ExportedProgram):
        return _from_exported(model, arguments)
    program, signature = export(model, arguments)
    graph = _functional_graph(program, without_wrapper)
    graph.signature = signature
    return graph


def export(
    model: Callable[..., Any], arguments: Arguments, dynamic_shapes: Any = None
) -> tuple[ExportedProgram, Signature]:
    """A program that takes and returns only tensors. `dynamic_shapes` has an entry for each."""
    signatures, forgotten = [], set()

    def run(tensors: Any) -> tuple[Any, ...]:
        assignments = Assignments(root_module(model))
        signature, leaves = _trace_call(model, arguments, tensors)
        assignments.settle(leaves)
        signatures.append(signature)
        forgotten.update(assignments.forgotten)
        return tuple(leaves)

    # New tensors, or export would take it for granted that examples which share memory always do.
    inputs = tuple(TensorSpec.of(tensor).empty() for tensor in arguments.tensors)
    shapes = dynamic_shapes and (dynamic_shapes,)
    with _tracing("torch.export could not capture the model"):
        flat = _FlatModel(model, run)
        program = torch.export.export(flat, inputs, dynamic_shapes=shapes, strict=False)
    for node, item in _placeholders(program):
        if node.users and (name := without_wrapper(item.target or "")) in forgotten:
            raise CompileError(f"the model reads and assigns {name}; register it as a buffer")
    return program, signatures[-1]


def _placeholders(program: ExportedProgram) -> list[tuple[fx.Node, Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(nodes, program.graph_signature.input_specs, strict=True))


def decompose(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    """Trace `program` again, which also removes its in-place ops."""
    with _tracing("PyTorch could not make the model functional"):
        return program.run_decompositions(table)


def root_module(model: Model) -> torch.nn.Module | None:
    """The module whose `named_modules()` gives the scopes. A function's is the one it names."""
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


def call_arguments(arguments: Arguments, tensors: Sequence[Any], mutables: list[Any]) -> Any:
    """A copy of the call's `args` and `kwargs` that holds `tensors`."""
    values = unflatten(arguments.structure, iter(tensors), mutables)
    count = len(values) - len(arguments.keywords)
    return values[:count], dict(zip(arguments.keywords, values[count:], strict=True))


class _FlatModel(torch.nn.Module):
    """Takes and returns only tensors, so `torch.export` need not know the classes around them."""

    def __init__(self, model: Callable[..., Any], run: Callable[..., Any]) -> None:
        super().__init__()
        self.model = root_module(model)
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        record_source_lines(get_proxy_mode().tracer)
        return self.run(tensors)


def _trace_call(model: Any, arguments: Arguments, tensors: Any) -> tuple[Signature, list[Any]]:
    mutables: list[Any] = []
    args, kwargs = call_arguments(arguments, tensors, mutables)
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


def _from_exported(program: ExportedProgram, arguments: Arguments) -> Graph:
    args, kwargs = call_arguments(arguments, [t.detach() for t in arguments.tensors], [])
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

    graph = _functional_graph(program, str, inputs)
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


def _functional_graph(
    program: ExportedProgram, name_scope: ScopeNamer, inputs: Sequence[Any] = ()
) -> Graph:
    graph = _graph_of(program, name_scope, inputs)
    if torch._C._is_any_autocast_enabled() or not make_functional(graph):
        graph = _graph_of(decompose(program, {}), name_scope, inputs)
    remove_dead_calls(graph)
    return graph


def _graph_of(program: ExportedProgram, name_scope: ScopeNamer, inputs: Sequence[Any]) -> Graph:
    signature = program.graph_signature
    stored = {**program.constants, **program.state_dict}
    examples = []
    if inputs and is_dynamic(program.graph_module):
        supply = iter(inputs)
        examples = [
            next(supply) if item.kind == InputKind.USER_INPUT else stored.get(item.target)
            for item in signature.input_specs
        ]
    graph = copy_graph(program.graph_module, name_scope, examples)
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
        # Tensors that export lifts are numbered anew for each shape, so those names are no use.
        name = name_scope(item.target or "")
        node.meta["weight"] = Weight(
            "" if "lifted_tensor" in name else name, tensor, node in graph.writes
        )
    return graph


@contextmanager
def _tracing(failure: str) -> Iterator[None]:
    """Reports any error in one line, in place of the logs and graphs that PyTorch would print."""
    logging_was, printed = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(printed):
            warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")
            with torch.inference_mode(False), torch.no_grad():
                yield
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        kind, cause = type(error).__name__, next(iter(str(error).strip().splitlines()), "")
        if "DataDependent" in kind:
            cause = f'it branches on data, which torch.compile(backend="mlirpipe") allows. {cause}'
        file, line = user_line("".join(traceback.format_tb(error.__traceback__)))
        raise CompileError(f"{failure} at {file}:{line}: {kind}: {cause}") from error
    finally:
        logging.disable(logging_was)
    sys.stderr.write(printed.getvalue())
