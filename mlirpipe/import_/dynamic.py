"""Import with symbolic sizes, for reading and for counting flops. Compiling never takes this path.

Our decompositions need static shapes, so this uses Torch-MLIR's table and its FX importer.
"""

import inspect
import multiprocessing
from collections.abc import Iterator
from functools import reduce
from typing import Any

import pebble.concurrent
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.node import map_arg
from torch_mlir import ir
from torch_mlir.dialects import arith, tensor
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from torch_mlir.extras.fx_importer import ContextCache, FxImporter, GraphNodeImporter

from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture import call_arguments, decompose
from mlirpipe.import_.element_types import tensor_type
from mlirpipe.import_.failures import reraise_interrupt
from mlirpipe.import_.linalg_ops import create
from mlirpipe.import_.module_builder import TO_LINALG, lower, name_weights, new_module
from mlirpipe.import_.scopes import ScopeNamer, origin_of_node
from mlirpipe.mlir.context import new_context
from mlirpipe.runtime.runner import Arguments
from mlirpipe.runtime.structure import contents

aten = torch.ops.aten
_TO_TORCH = "torchdynamo-export-to-torch-backend-pipeline"
_LOWERING_SECONDS = 600


def shapes_by_tensor(model: Any, arguments: Arguments, dynamic_shapes: Any) -> tuple[Any, ...]:
    """`dynamic_shapes` as `torch.export` takes them, flattened to one entry for each tensor."""
    args, kwargs = call_arguments(arguments, arguments.tensors, [])
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    parameters = inspect.signature(getattr(model, "forward", model)).parameters
    names = [*list(parameters)[: len(args)], *kwargs]
    if not isinstance(dynamic_shapes, dict):
        in_order = names[: len(args)] + [name for name in parameters if name in kwargs]
        if len(dynamic_shapes) != len(in_order):
            raise InputError(f"dynamic_shapes needs an entry for each of {', '.join(in_order)}")
        dynamic_shapes = dict(zip(in_order, dynamic_shapes, strict=True))
    if unknown := dynamic_shapes.keys() - set(names):
        raise InputError(f"dynamic_shapes names {unknown.pop()!r}, which is not an input")
    pairs = zip(names, [*args, *kwargs.values()], strict=False)
    return tuple(
        entry for name, value in pairs for entry in _entries(value, dynamic_shapes.get(name))
    )


def _entries(value: Any, shapes: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield shapes
    elif shapes is None:
        yield from (None for _ in Arguments.of((value,), {}).tensors)
    else:
        for key, item in contents(value)[0]:
            yield from _entries(item, shapes[key])


def lower_dynamic(program: ExportedProgram, name_scope: ScopeNamer) -> ir.Module:
    table = dict(get_decomposition_table())
    del table[aten.native_layer_norm.default]  # This one would compute in float64.
    program = decompose(program, table)
    placeholders = program.graph.find_nodes(op="placeholder")
    names = {
        node: None if item.kind == InputKind.USER_INPUT else name_scope(item.target)
        for node, item in zip(placeholders, program.graph_signature.input_specs, strict=True)
    }
    graph, copies = fx.Graph(), {}
    tensors = [node for node in placeholders if isinstance(node.meta["val"], torch.Tensor)]
    kept = [n for n in tensors if names[n] is None] + [n for n in tensors if names[n] and n.users]
    for node in kept:
        copies[node] = graph.node_copy(node)
    results = graph.graph_copy(program.graph, dict.fromkeys(placeholders) | copies)
    graph.output([result for result in results if isinstance(result, fx.Node)])

    with new_context(), ir.Location.unknown():
        importer = FxImporter(
            module=new_module(), graph_node_importer_cls=_scoped_importer(name_scope)
        )
        try:
            importer.import_stateless_graph(graph)
        except Exception as error:  # The importer has no error type of its own.
            reraise_interrupt(error)
            raise CompileError(f"Torch-MLIR could not import the model: {error}") from error
        module = ir.Module.parse(_lower_apart(importer.module))
        name_weights(module, [names[node] for node in kept])
    return module


def _scoped_importer(name_scope: ScopeNamer) -> type:
    class Locations(ContextCache):
        def get_node_location(self, node: fx.Node) -> ir.Location:
            return origin_of_node(node, name_scope).location()

    class Importer(GraphNodeImporter):
        def __init__(
            self, parent: FxImporter, context: ir.Context, _: Any, block: ir.Block
        ) -> None:
            super().__init__(parent, context, Locations(context), block)

        def _import_torch_op_overload(
            self, location: ir.Location, node: fx.Node, *rest: Any
        ) -> None:
            is_view = node.target in (aten.view.default, aten._unsafe_view.default)
            if not is_view or max(_dynamic_dims(node), _dynamic_dims(node.args[0])) < 2:
                return super()._import_torch_op_overload(location, node, *rest)
            source, sizes = map_arg(node.args, self.resolve_node_value)
            with location:
                view = _reshape(node, source, sizes, self._cc.node_val_to_type(node))
            self.bind_node_value(node, view)

    return Importer


def _dynamic_dims(node: fx.Node) -> int:
    return sum(isinstance(size, torch.SymInt) for size in node.meta["val"].shape)


def _reshape(node: fx.Node, source: ir.Value, sizes: list[Any], kind: ir.Type) -> ir.Value:
    """A `tensor.reshape`. Torch-MLIR's view assumes that only one merged dynamic size is not 1."""

    def builtin_type(value: torch.Tensor) -> ir.Type:
        unknown = ir.ShapedType.get_dynamic_size()
        return tensor_type(
            tuple(n if isinstance(n, int) else unknown for n in value.shape), value.dtype
        )

    def as_index(size: ir.Value | int) -> ir.Value:
        if isinstance(size, int):
            return arith.constant(ir.IndexType.get(), size)
        wide = create("torch_c.to_i64", ir.IntegerType.get_signless(64), size)
        return arith.index_cast(ir.IndexType.get(), wide)

    source = create("torch_c.to_builtin_tensor", builtin_type(node.args[0].meta["val"]), source)
    given = {dim: as_index(n) for dim, n in enumerate(sizes) if not isinstance(n, int) or n != -1}
    total = reduce(arith.muli, [tensor.dim(source, as_index(d)) for d in range(source.type.rank)])
    rest = arith.divui(total, reduce(arith.muli, given.values(), as_index(1)))
    shape_type = ir.RankedTensorType.get([len(sizes)], ir.IndexType.get())
    shape = tensor.from_elements(shape_type, [given.get(dim, rest) for dim in range(len(sizes))])
    result = tensor.reshape(builtin_type(node.meta["val"]), source, shape)
    return create("torch_c.from_builtin_tensor", kind, result)


def _lower_apart(module: ir.Module) -> str:
    """In a child process, because Torch-MLIR aborts or hangs on some valid ops."""

    @pebble.concurrent.process(
        timeout=_LOWERING_SECONDS, mp_context=multiprocessing.get_context("fork")
    )
    def work() -> str:
        lower(module, _TO_TORCH, TO_LINALG)
        return module.operation.get_asm(enable_debug_info=True)

    try:
        return work().result()
    except (pebble.ProcessExpired, TimeoutError) as error:
        raise CompileError(
            f"Torch-MLIR crashed or hung while lowering the model: {error}"
        ) from None
