"""Writes each `scan` as a `while_loop`, which programs run in native code.

The step's number is a run-time size, so kernels read their slice of the inputs where it lies, and
write theirs of the results in place.
"""

import operator
from typing import Any

import torch
from torch import fx

from mlirpipe.import_.graph.graph import (
    Body,
    Graph,
    Nodes,
    Spec,
    add_call,
    origin,
    result_specs,
    spec,
    weight,
)
from mlirpipe.import_.graph.layouts import dense_in
from mlirpipe.import_.sizes.sym_numbers import Formula
from mlirpipe.import_.sizes.symbols import Symbols
from mlirpipe.mlir.locations import Origin
from mlirpipe.runtime.program.program import Signature
from mlirpipe.runtime.program.structure import flatten
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size

aten, higher_order = torch.ops.aten, torch.ops.higher_order


def scans_to_loops(graph: Graph) -> None:
    for node in graph.calls:
        if node.target is higher_order.scan and _has_one_length(node):
            with graph.nodes.inserting_before(node):
                _make_loop(node)


def _has_one_length(scan: fx.Node) -> bool:
    specs = [*result_specs(scan), *map(spec, scan.args[2])]
    if not all(item is None or isinstance(item, TensorSpec) for item in specs):
        return False
    symbols, (first, *others) = scan.graph.symbols, [spec(x).shape[0] for x in scan.args[2]]
    return all(
        not symbols.depends_on_data(n - first) and symbols.are_equal(n, first) for n in others
    )


def _make_loop(scan: fx.Node) -> None:
    """The loop carries the scan's own carry, then its stacked results, then the step's number."""
    body, first, sequences, captured = scan.args
    graph, length = body.graph, spec(sequences[0]).shape[0]
    kept = [n for n, item in enumerate(result_specs(scan)) if item is not None]
    stacked = {n: dense_in(spec(scan)[n], None) for n in kept[len(first) :]}
    empties = [
        add_call(scan, aten.new_empty.default, (sequences[0], list(item.shape)), item)
        for item in stacked.values()
    ]
    for empty in empties:
        empty.kwargs = {"dtype": spec(empty).dtype}

    step = graph.symbols.new(1, from_data=True)  # Like every size, it counts from 1.
    for sequence in sequences:
        graph.symbols.assume(spec(sequence).shape[0] - step)
    row = 0 if length == 1 else step - 1
    carry, rest = graph.inputs[: len(first)], graph.inputs[len(first) :]
    stacks, counter = [_input(graph.nodes, item) for item in stacked.values()], _input(graph.nodes)
    wholes = [_input(graph.nodes, spec(sequence)) for sequence in sequences]
    for whole, part in zip(wholes, rest, strict=False):
        with graph.nodes.inserting_after(part):
            graph.replace(part, _call(graph, scan, aten.select.int, (whole, 0, row), spec(part)))
    given = _without_weights(captured, rest[len(sequences) :])
    for stack, n in zip(stacks, stacked, strict=True):
        arguments = stack, graph.outputs[n], 0, row
        graph.writes[stack] = _call(
            graph, scan, aten.select_scatter.default, arguments, spec(stack)
        )
    graph.inputs = [*carry, *stacks, counter, *wholes, *given]
    graph.outputs = [*graph.outputs[: len(first)], *graph.writes.values(), step + 1]
    graph.int_inputs = {graph.inputs.index(counter): step}
    graph.signature = Signature(None, (), flatten((torch.empty(0),) * len(graph.outputs), [], []))

    condition = _while_at_most(length, graph.symbols, len(graph.inputs), len(kept))
    scan.target = higher_order.while_loop
    scan.args = Body(condition), body, (*first, *empties, 1), (*sequences, *given.values())
    scan.meta["spec"] = (*(spec(scan)[n] for n in kept), "it is a size")
    for item in list(scan.users):
        item.update_arg(1, kept.index(item.args[1]))


def _without_weights(captured: Any, inputs: list[fx.Node]) -> dict[fx.Node, Any]:
    """The operand for each input. Weights become the body's own, which are packed for it."""
    given = {}
    for node, operand in zip(inputs, captured, strict=True):
        if isinstance(operand, fx.Node) and (item := weight(operand)) and not item.is_state:
            node.meta["weight"] = item
        else:
            given[node] = operand
    return given


def _while_at_most(length: Size, symbols: Symbols, count: int, position: int) -> Graph:
    """The loop's condition. Of its `count` inputs, the one at `position` is the step's number."""
    nodes, step = Nodes(symbols), symbols.new(1, from_data=True)
    inputs = [_input(nodes) for _ in range(count)]
    holds = Formula(operator.ge, (length - step, 0))
    return Graph(
        nodes, inputs, [holds], signature=Signature(None, (), None), int_inputs={position: step}
    )


def _input(nodes: Nodes, item: Spec = None) -> fx.Node:
    with nodes.inserting_before(None):
        node = nodes.placeholder("value")
    node.meta.update(spec=item, origin=Origin())
    return node


def _call(graph: Graph, scan: fx.Node, op: Any, args: tuple[Any, ...], result: Spec) -> fx.Node:
    node = graph.nodes.call_function(op, args)
    node.meta.update(spec=result, origin=origin(scan), is_added=True)
    return node
