"""Tells from structure alone what a product or a lookup is, and which layers are delicate."""

from collections.abc import Callable, Iterable

from mlirpipe.index_ir import structure
from mlirpipe.index_ir.contraction import Contraction, Factor, contraction_of, for_every_choice
from mlirpipe.index_ir.expr import Apply, Load, Reduce, find, is_constant, without_casts
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.tensor import CallResult, Computed, Graph, Tensor, in_order
from mlirpipe.passes.quantizing.rounding import Operand, as_f32, without_padding
from mlirpipe.precisions import BLOCK
from mlirpipe.sizes import is_static, typical

_ROUNDABLE = ("f32", "bf16", "f16")
_SHORTEST_SUM = 5
"""A shorter product is rarely a layer: it transforms coordinates, or makes rotary angles."""
FEWEST_CHANNELS = 16
"""A convolution of fewer, as a CNN's first is, loses much in integers and gains little."""
_FEWEST_QUERIES = 16
"""With fewer, attention waits for its keys, and rounding them would only read them once more."""
_SMALLEST_TABLE = 64
"""The rows of the smallest table worth rounding."""


def layer_of(tensor: Computed) -> Contraction | None:
    """The matmul or convolution that `tensor` is, if its operands are floats to round."""
    found = None if tensor.is_constant else contraction_of(tensor)
    if not found or found.reduction.dtype != "f32" or typical(found.k) < _SHORTEST_SUM:
        return None
    is_plain = all(side.is_load and side.dtype in _ROUNDABLE for side in (found.lhs, found.rhs))
    is_quantized = found.rhs.can_be_packed_once and _is_quantized(found.rhs.tensor)
    return found if is_plain and not is_quantized else None


def _is_quantized(weight: Tensor) -> bool:
    return any(source.dtype == "i8" for source in in_order([weight]))


def table_of(tensor: Computed) -> Load | None:
    """If `tensor` is an embedding, its load of a row. Rotary tables and masks are indexed too."""
    load = max(tensor.loads, key=lambda load: len(load.children), default=None)
    if tensor.is_constant or not load or not load.children or load.dtype not in _ROUNDABLE:
        return None
    if len(load.indices) != 2 or load.indices[1].data or not load.tensor.is_constant:
        return None
    ops = [origin.op for origin in tensor.origins if origin.op]
    is_embedding = not ops or any("embedding" in op for op in ops)
    is_large = load.tensor.shape[0] >= _SMALLEST_TABLE and load.tensor.shape[1] >= BLOCK
    return load if is_embedding and is_large and not _is_quantized(load.tensor) else None


def channel_of(layer: Contraction) -> Axis | None:
    """The axis of a weighted sum along which blocks run, if there is one that suits integers."""
    taps = {axis for index in _windows(layer) for axis in index.axes}
    channels = [axis for axis in layer.reduction.over if axis not in taps]
    channel = max(channels, key=lambda axis: typical(axis.extent), default=None)
    if channel is None or not layer.rhs.can_be_packed_once or not layer.columns:
        return None
    is_shared = channel in layer.lhs.axes and channel in layer.rhs.axes
    return channel if is_shared and (not taps or channel.extent >= FEWEST_CHANNELS) else None


def _windows(layer: Contraction) -> list[Index]:
    """The indices of the inputs in which a filter's taps are added to a result's position."""
    parts = layer.reduction.over, layer.rows
    indices = layer.lhs.load.indices
    return [i for i in indices if all(any(axis in i.terms for axis in part) for part in parts)]


def operand_of(layer: Contraction, side: Factor, channel: Axis) -> tuple[Operand, list[Index]]:
    """One side of `layer` with each of its elements once, and the outer indices to read it at."""
    load, over = side.load, layer.reduction.over
    windows = _windows(layer) if side is layer.lhs else []
    whole = {n: Axis(load.tensor.shape[n]) for n, i in enumerate(load.indices) if i in windows}
    indices = [whole[n].index if n in whole else index for n, index in enumerate(load.indices)]
    if stack := for_every_choice(load):
        whole[0], indices[0] = stack[1], stack[1].index
    element = load.tensor.load(indices)
    plain = [axis for axis in (*layer.axes, *over) if axis in element.axes and axis is not channel]
    # Padding on the way saves storing the padded floats.
    padded = load.tensor if isinstance(load.tensor, Computed) else None
    value = padded.at(indices) if padded and without_padding(padded) else element
    outer = (*plain, *whole.values())
    if stack:  # Its matrices come first, as in the stack, and each has scales of its own.
        operand = Operand((whole[0], *plain), channel, as_f32(value), frozenset(over))
        return operand, [stack[2], *(axis.index for axis in plain)]
    operand = Operand(outer, channel, as_f32(value), frozenset([*over, *whole.values()]))
    return operand, [*(axis.index for axis in plain), *(load.indices[n] for n in whole)]


def rows_of(table: Tensor) -> Operand:
    row, channel = map(Axis, table.shape)
    return Operand((row,), channel, as_f32(table.load([row.index, channel.index])))


def is_probability(factor: Factor) -> bool:
    """Whether it comes from a softmax: from exponentials and their sum, and no sum since."""

    def is_on_the_way(tensor: Tensor) -> bool:
        return isinstance(tensor, Computed) and not _applies(tensor, "arith.addf")

    found = (t for t in _upstream([factor.tensor], is_on_the_way) if isinstance(t, Computed))
    summed = (t.operands for t in found if find(t.body, Reduce) and not contraction_of(t))
    return any(isinstance(t, Computed) and _applies(t, "math.exp") for ts in summed for t in ts)


def gains_from_bf16(product: Contraction) -> bool:
    """For a product with no weights: whether it has many rows, and reads no cache of keys."""
    lengths = extent(product.rows), extent(product.columns)
    if any(is_static(length) and length < _FEWEST_QUERIES for length in lengths):
        return False
    sides = [product.lhs.tensor, product.rhs.tensor]
    return not any(isinstance(t, CallResult) and t.call.updates for t in _upstream(sides, _moves))


def delicate(graph: Graph, holds_layers: Callable[[CallResult], bool] | None) -> set[Tensor]:
    """The layers and tables that int4 would harm the most, for the memory that it saves.

    They are attention's values, the last layer of a model, and a table that is tied to a layer.
    `holds_layers` tells calls of layers from those of kernels. It is None inside such a layer.
    """
    tensors = in_order(graph.results)
    products: dict[Tensor, Contraction] = {
        t: product for t in tensors if isinstance(t, Computed) and (product := layer_of(t))
    }
    layers = {tensor: each for tensor, each in products.items() if each.rhs.is_constant}
    values: list[Tensor] = [t for t in tensors if isinstance(t, CallResult) and t.call.updates]
    for each in (products[tensor] for tensor in products.keys() - layers.keys()):
        for weights, other in ((each.lhs, each.rhs), (each.rhs, each.lhs)):
            values += [other.tensor] * is_probability(weights)
    # A wider layer makes the queries and keys too, and would cost three times the memory.
    near = _upstream(values, _moves).intersection(layers)
    found = {tensor for tensor in near if extent(layers[tensor].columns) <= layers[tensor].k}
    if holds_layers:
        steps = {*layers, *(t for t in tensors if isinstance(t, CallResult) and holds_layers(t))}
        inner = set(in_order(operand for step in steps for operand in step.operands))
        found |= (layers.keys() - inner) if inner & steps else set()
    multiplied = {layer.rhs.tensor: tensor for tensor, layer in layers.items()}
    for tensor in tensors:
        if isinstance(tensor, Computed) and (row := table_of(tensor)) and row.tensor in multiplied:
            found |= {tensor, multiplied[row.tensor]}
    return found


def _upstream(tensors: Iterable[Tensor], passes: Callable[[Tensor], bool]) -> set[Tensor]:
    """`tensors`, and all that they are computed from by way of tensors that `passes` accepts."""
    found, waiting = set[Tensor](), list(tensors)
    while waiting:
        if (tensor := waiting.pop()) not in found and not tensor.is_constant:
            found.add(tensor)
            waiting += tensor.operands if passes(tensor) else []
    return found


def _moves(tensor: Tensor) -> bool:
    """Whether it only rearranges its operands, or adds a bias."""
    if not isinstance(tensor, Computed):
        return isinstance(tensor, CallResult) and tensor.updated is not None
    match without_casts(tensor.body):
        case Apply("arith.addf", operands):
            return any(map(is_constant, operands))
    return structure.only_moves_data(tensor)


def _applies(tensor: Computed, name: str) -> bool:
    return any(op.name == name for op in find(tensor.body, Apply))
