"""Reads an `ExportedProgram`, ours or the user's, as a functional graph."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture.copying import copy_graph, is_dynamic
from mlirpipe.import_.capture.exported_guards import add_guards, broken_condition
from mlirpipe.import_.capture.patches.export import checked_inputs, retracing
from mlirpipe.import_.capture.state.buffers import refuse_overlapping_writes
from mlirpipe.import_.capture.state.watcher import is_view_or_copy
from mlirpipe.import_.capture.tracing import tracing
from mlirpipe.import_.capture.wrappers import open_wrappers, with_wrappers_traced
from mlirpipe.import_.graph.aliasing import make_functional
from mlirpipe.import_.graph.graph import Graph, Weight, remove_dead_calls, spec_of
from mlirpipe.import_.graph.identity import is_plain, is_wrapper, storage_of
from mlirpipe.import_.graph.scopes import ScopeNamer
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.program import Signature
from mlirpipe.runtime.program.structure import flatten
from mlirpipe.runtime.torch.specs import TensorSpec


def depend_on_strides(graph: Graph) -> None:
    graph.needs_strides = True
    graph.symbols.exclude_one(range(len(graph.symbols.examples)))


def placeholders_of(program: ExportedProgram) -> list[tuple[fx.Node, Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(nodes, program.graph_signature.input_specs, strict=True))


def decompose(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    """Trace `program` again, which also removes its in-place ops."""
    # PyTorch fails on writes to weights that share memory, so each gets its own for the trace.
    stored = {n: t for n, t in _stored(program).items() if torch.is_tensor(t) and is_plain(t)}
    users = Counter(map(storage_of, stored.values()))
    apart = {n: _stand_in(t) for n, t in stored.items() if users[storage_of(t)] > 1}
    with tracing("PyTorch could not make the model functional"), retracing(program):
        result = with_tensors(program, apart).run_decompositions(table)
    originals = {storage_of(tensor): stored[name] for name, tensor in apart.items()}
    tensors = {n: t for n, t in _stored(result).items() if torch.is_tensor(t) and is_plain(t)}
    return with_tensors(result, {n: originals.get(storage_of(t), t) for n, t in tensors.items()})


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


def from_exported(program: ExportedProgram, arguments: Arguments, is_fixed: bool) -> Graph:
    args, kwargs = arguments.with_tensors([t.detach() for t in arguments.tensors], [])
    specs = placeholders_of(program)
    placeholders = [node for node, item in specs if item.kind == InputKind.USER_INPUT]
    try:
        inputs = checked_inputs(program, placeholders, args, kwargs)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the exported program does not take these inputs: {error}") from error
    if condition := broken_condition(program, inputs):
        raise InputError(f"the exported program does not take these inputs: it needs {condition}")
    for node, value in zip(placeholders, inputs, strict=True):
        if isinstance(value, torch.Tensor) and value.dtype != node.meta["val"].dtype:
            expected = node.meta["val"].dtype
            raise InputError(
                f"the exported program takes {expected} for {node.name}, not {value.dtype}"
            )

    # Export traces for sizes of 2 and more, so a size of 0 or 1 is compiled as a fixed one.
    is_fixed |= any(
        isinstance(traced, torch.SymInt) and size < 2
        for node, value in zip(placeholders, inputs, strict=True)
        if isinstance(value, torch.Tensor)
        for traced, size in zip(node.meta["val"].shape, value.shape, strict=True)
    )
    is_fixed |= any(isinstance(node.meta["val"], torch.SymInt) for node in placeholders)
    graph = functional_graph(program, str, inputs, is_fixed=is_fixed, least=3)
    add_guards(program, graph, inputs)
    if _writes_view_or_copy(program):
        depend_on_strides(graph)
    by_tensor = {id(value): node for value, node in zip(inputs, graph.inputs, strict=True)}
    graph.inputs = [by_tensor[id(tensor)] for tensor in Arguments.of(args, kwargs).tensors]
    markers = [torch.empty(0) for _ in graph.outputs]
    by_marker = dict(zip(map(id, markers), graph.outputs, strict=True))
    leaves: list[Any] = []
    # `flatten` numbers the containers that it meets, after those of the arguments.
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


def functional_graph(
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
