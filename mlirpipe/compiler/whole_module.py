"""A whole model as one module of linalg."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch_mlir import ir

from mlirpipe.compiler.exactness import MarkExactWeights
from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture import Model, capture, example_arguments, export, without_wrapper
from mlirpipe.import_.constants import Constants, Snapshot
from mlirpipe.import_.delegation import Delegation
from mlirpipe.import_.dynamic import lower_dynamic, shapes_by_tensor
from mlirpipe.import_.element_types import DTYPES, dtype_name
from mlirpipe.import_.graph import Graph, is_dynamic, spec, weight
from mlirpipe.import_.subgraph import Subgraph, lower_subgraph
from mlirpipe.index_ir import functions


def import_model(
    model: Model,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ir.Module:
    """`model` as linalg on tensors, with each op's scope as its location.

    `@main` takes the input tensors and then the weights, which carry `mlirpipe.name`. It returns
    the output tensors and then the new value of each tensor that the model changes in place.
    `dynamic_shapes` is as for `torch.export.export`.
    """
    arguments = example_arguments(model, args, kwargs)
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("an ExportedProgram already fixes which of its shapes are dynamic")
        if args is None and is_dynamic(model.graph_module):
            return lower_dynamic(model, str)
    elif dynamic_shapes is not None:
        shapes = shapes_by_tensor(model, arguments, dynamic_shapes)
        return lower_dynamic(export(model, arguments, shapes).program, without_wrapper)
    whole = lower_whole(capture(model, arguments))
    with whole.module.context, ir.Location.unknown():
        (main,) = functions.entry_points(whole.module)
        if graph := functions.try_read(main):
            MarkExactWeights(whole.weights).change(graph, main)
    return whole.module


def lower_whole(graph: Graph) -> Subgraph:
    with torch.no_grad(), torch._C._DisableAutocast():
        constants = Constants(graph, Snapshot())
        delegation = Delegation(graph, constants, None)
        if delegation.reasons:
            listed = "".join(f"\n  {delegation.record(node)}" for node in delegation.reasons)
            raise CompileError(f"these ops have no linalg form:{listed}")
        state = [node for node in graph.nodes.nodes if (item := weight(node)) and item.is_state]
        outputs = graph.results
        for dtype in {spec(node).dtype for node in graph.inputs + outputs} - DTYPES:
            raise CompileError(f"{dtype_name(dtype)} tensors are not supported")
        nodes = [node for node in graph.calls if delegation.compiles(node)]
        return lower_subgraph(nodes, outputs, delegation, constants, graph.inputs + state)
