"""A whole model as one module of linalg."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch_mlir import ir

from mlirpipe.compiler.exactness import MarkExactWeights
from mlirpipe.compiler.subgraph_compiler import Options, SubgraphCompiler
from mlirpipe.errors import CompileError
from mlirpipe.import_.capture.capture import Model, captures, example_arguments
from mlirpipe.import_.capture.dynamic_shapes import declared, shapes_of
from mlirpipe.import_.capture.state.stores import stored_outputs
from mlirpipe.import_.graph.constants import Snapshot
from mlirpipe.import_.graph.graph import Graph, spec, weight
from mlirpipe.import_.graph.partition import Partition
from mlirpipe.import_.graph.rewrites.preparing import prepare
from mlirpipe.import_.graph.updates import targets_by_result
from mlirpipe.import_.linalg.element_types import DTYPES, dtype_name
from mlirpipe.import_.linalg.subgraph import Subgraph, SubgraphSteps
from mlirpipe.index_ir import functions
from mlirpipe.precisions import Quantize


def import_model(
    model: Model,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    target: str = "auto",
    exact: bool = False,
    dynamic_shapes: Any = None,
    quantize: Quantize = None,
) -> ir.Module:
    """`model` as linalg on tensors, with each op's scope as its location.

    `@main` takes the input tensors and then the weights, which carry `mlirpipe.name`, and then an
    `index` for each size that varies. It returns the output tensors and then the new value of each
    tensor that the model changes in place. It is the linalg that `compile` builds with the same
    `target`, `exact`, `dynamic_shapes` and `quantize`.
    """
    arguments = example_arguments(model, args, kwargs)
    compiler = SubgraphCompiler(Options(target, exact=exact, quantize=quantize), arguments.tensors)
    if isinstance(model, ExportedProgram) and dynamic_shapes is None:
        dynamic_shapes = args is None
    varying = declared(model, arguments, dynamic_shapes)
    varying.check(shapes_of(arguments.tensors))
    captured = next(captures(model, arguments, varying))
    compiler.options.check_patterns(model, captured)
    del captured.outputs[: stored_outputs(captured.signature)]
    whole = lower_whole(captured, compiler.target.name == "cpu", exact)
    with whole.module.context, ir.Location.unknown():
        (main,) = functions.entry_points(whole.module)
        if graph := functions.try_read(main):
            MarkExactWeights(whole.weights).change(graph, main)
    return compiler.marked(whole.module)


def lower_whole(graph: Graph, is_for_cpu: bool = False, exact: bool = False) -> Subgraph:
    with torch.no_grad(), torch._C._DisableAutocast():
        graph.symbols.may_fix = True
        constants, delegation = prepare(
            graph, Snapshot(), None, is_for_cpu=is_for_cpu, exact=exact, may_split=False
        )
        if delegation.reasons:
            listed = "".join(f"\n  {delegation.record(node)}" for node in delegation.reasons)
            raise CompileError(f"these ops have no linalg form:{listed}")
        state = [node for node in graph.nodes.nodes if (item := weight(node)) and item.is_state]
        outputs = graph.results
        for dtype in {spec(node).dtype for node in graph.inputs + outputs} - DTYPES:
            raise CompileError(f"{dtype_name(dtype)} tensors are not supported")
        nodes = [node for node in graph.calls if delegation.compiles(node)]
        targets = targets_by_result(graph, Partition(graph, delegation, constants))
        inputs = graph.inputs + state
        return SubgraphSteps(nodes, outputs, delegation, constants, inputs, targets).lower()
