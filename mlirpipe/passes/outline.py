"""Moves the work of a function into kernel functions."""

import re
from collections import Counter
from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import axes, functions, scalar, structure
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import Expr, Load, Reduce, outer_reductions
from mlirpipe.index_ir.tensor import (
    Call,
    CallResult,
    Computed,
    Graph,
    Tensor,
    reshaped,
    storage_of,
)
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.locations import Origin, fused_location
from mlirpipe.passes import attention_dims
from mlirpipe.passes.causal import propagate_mask
from mlirpipe.passes.graph_pass import GraphPass
from mlirpipe.passes.grouping import Group, group_tensors
from mlirpipe.pipeline.registry import register_pass

RESULT = "result"
"""The name of the last stage of every kernel."""


@register_pass("mlirpipe-fold-constants", anchor="builtin.module")
@dataclass(frozen=True)
class FoldConstants(GraphPass):
    """Move what depends on weights alone into kernels marked `mlirpipe.constant`.

    A weight is an argument marked `mlirpipe.constant`, or a dense constant. `mlirpipe.compile`
    runs these kernels once, and keeps only their results.
    """

    def change(self, graph: Graph, function: ir.Operation) -> None:
        groups = [[t] for t in graph.computed() if t.is_constant and not t.reshaped_from]
        _outline_groups(groups, function, attrs.CONSTANT)


@register_pass("mlirpipe-outline-kernels", anchor="builtin.module")
@dataclass(frozen=True)
class OutlineKernels(GraphPass):
    """Move fused ops into functions marked `mlirpipe.kernel`, leaving only calls and reshapes.

    The steps of a softmax or a norm share a kernel, as do those of attention, and a convolution
    with its padding. Each op that yields a tensor is named by `mlirpipe.stage`; the last is
    `result`. The location of each call holds the scopes of all the ops in it.
    """

    def change(self, graph: Graph, function: ir.Operation) -> None:
        _give_results_their_own_memory(graph)
        _outline_groups(group_tensors(graph), function)


@register_pass("mlirpipe-merge-kernels", anchor="builtin.module")
@dataclass(frozen=True)
class MergeKernels:
    """Keep one of each set of kernels that differ only in names and locations, and number them."""

    def run(self, module: ir.OpView) -> None:
        calls = walk(module, "func.call")
        called = {call.attributes["callee"].value for call in calls}
        taken = set(map(builder.name_of, functions.entry_points(module)))
        first: dict[str, str] = {}
        renamed: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for kernel in functions.kernels(module):
            old, text = builder.name_of(kernel), structure_text(kernel)
            if text in first or (calls and old not in called):
                renamed[old] = first.get(text, old)
                kernel.erase()
                continue
            kind = re.sub(r"(_\d+)+$", "", old)
            while (new := f"{kind}_{counts[kind]}") in taken:
                counts[kind] += 1
            taken.add(new)
            first[text] = renamed[old] = new
            kernel.attributes["sym_name"] = ir.StringAttr.get(new)
        for call in walk(module, "func.call"):
            old = call.attributes["callee"].value
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(renamed.get(old, old))


def structure_text(kernel: ir.Operation) -> str:
    """A kernel's identity: its IR with no name and no locations."""
    text = kernel.get_asm(use_local_scope=True, assume_verified=True)
    return text[text.index("(") :]


def _outline_groups(groups: list[Group], caller: ir.Operation, *marks: str) -> None:
    symbols = ir.SymbolTable(caller.parent)
    with ir.InsertionPoint(caller):
        for group in groups:
            _outline(group, symbols, marks)


def _give_results_their_own_memory(graph: Graph) -> None:
    seen: set[Tensor] = set()
    for position, result in enumerate(graph.results):
        storage = storage_of(result)
        is_given = storage.is_constant or not isinstance(storage, Computed | CallResult)
        if storage in seen or is_given:
            origins = result.origins if isinstance(result, Computed) else []
            copy = Computed.of(storage.shape, storage.load, origins)
            copy.name = RESULT
            graph.results[position] = reshaped(copy, result.shape, origins)
        seen.add(storage)


def _outline(group: Group, symbols: ir.SymbolTable, marks: tuple[str, ...]) -> None:
    """Write `group` as a kernel, and make its last tensor the result of a call to that."""
    root, kind = group[-1], structure.kind_of(group)
    if kind == "attention":
        propagate_mask(group)
    kernel, operands = detached(group)
    origins = _heaviest_first(group)
    with fused_location(origins):
        name = "fold" if attrs.CONSTANT in marks else kind
        function = functions.write_kernel(name, kernel, symbols, *marks)
    call = Call(builder.name_of(function), operands, origins)
    result = call.add_result(kernel.results[0].shape, root.dtype, attrs.CONSTANT in marks)
    root.name, root.body = "", result.load_flat(ix.linearize(root.indices, root.shape))


def _heaviest_first(group: Group) -> list[Origin]:
    reductions = outer_reductions(stage.body for stage in group)
    origins = [r.origin for r in reductions] + [o for stage in group[::-1] for o in stage.origins]
    return [origin for origin in dict.fromkeys(origins) if origin != Origin()]


def detached(group: Group) -> tuple[Graph, list[Tensor]]:
    """`group` as a graph of its own, and the tensors to call it with.

    Its shapes follow from its accesses alone, so kernels that do the same come out the same.
    """
    kind = structure.kind_of(group)
    merged = attention_dims.merged(group) if kind == "attention" else group
    stages = [Computed(stage.axes, stage.body, stage.origins) for stage in merged]
    if len(group) == 1 or kind in ("convolution", "pooling"):
        stages[-1] = _with_merged_axes(stages[-1])
    inside: dict[Tensor, Tensor] = dict(zip(group, stages, strict=True))
    outer: dict[Tensor, list[Load]] = {}
    for load in (load for stage in stages for load in stage.loads if load.tensor not in inside):
        outer.setdefault(load.tensor, []).append(load)
    operands: list[Tensor] = []
    for tensor, loads in outer.items():
        shape, storage = tensor.shape, storage_of(tensor)
        if all(load.address.is_linear for load in loads):
            shape = axes.linear_shape([load.address for load in loads], tensor.size)
        inside[tensor] = Tensor(shape, tensor.dtype, storage.is_constant)
        operands.append(reshaped(storage, shape, _origins_of(storage) or group[-1].origins[:1]))

    def redirect(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in inside:
            return None
        new = inside[node.tensor]
        return (
            new.load(node.indices)
            if new.shape == node.tensor.shape
            else new.load_flat(node.address)
        )

    for position, stage in enumerate(stages):
        stage.name, stage.body = f"stage{position}", scalar.rewrite(stage.body, {}, redirect)
    stages[-1].name = RESULT
    return Graph([inside[tensor] for tensor in outer], [stages[-1]]), operands


def _origins_of(tensor: Tensor) -> list[Origin]:
    return tensor.call.origins[:1] if isinstance(tensor, CallResult) else []


def _with_merged_axes(tensor: Computed) -> Computed:
    def merge(node: Expr) -> Expr | None:
        return axes.merge_reduction_axes(node) if isinstance(node, Reduce) else None

    # A window stays apart from the channels, so that a schedule can still tell them.
    if structure.kind_of([tensor]) not in ("convolution", "pooling"):
        tensor.body = scalar.rewrite(tensor.body, {}, merge)
    kept = [axis for axis in tensor.axes if axis.extent > 1]
    return axes.regrouped(tensor, axes.merge_contiguous(kept, [tensor.body]))
