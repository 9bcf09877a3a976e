"""Makes a graph's values fit its memory: each result has its own, and updates are in place."""

from collections import defaultdict

from torch_mlir import ir

from mlirpipe.index_ir import function_writer
from mlirpipe.index_ir.expr import Constant
from mlirpipe.index_ir.tensor import (
    Call,
    CallResult,
    Computed,
    Graph,
    Tensor,
    in_order,
    reshaped,
    storage_of,
)
from mlirpipe.mlir import builder
from mlirpipe.passes.forming.outlining import RESULT


def copy_where_needed(graph: Graph, function: ir.Operation) -> None:
    """Copy what an update would overwrite too early, so that `order_updates` can do the rest."""
    readers, returned = _readers(graph), set(map(storage_of, graph.results))
    # For each value that may be made in an argument's memory, that argument.
    homes = {storage_of(graph.results[n]): target for n, target in graph.updates.items()}
    for new, place in reversed(_updates(graph)):
        call = new.call
        old, *rest = map(storage_of, (call.operands[place], *call.operands))
        others = [reader for reader in readers[old] if reader not in call.results]
        is_writable = homes.get(new) is old if _is_given(old) else old not in returned
        is_needed = rest.count(old) > 1 or (others and new.call in _calls_behind(others))
        if is_writable and not is_needed:
            call.after += others
            homes |= {old: homes[new]} if new in homes else {}
        else:
            call.operands[place] = _copy(call.operands[place])
    _give_results_their_own_memory(graph)
    for position, target in graph.updates.items():
        if first_value(graph.results[position]) is not target:
            graph.results[position] = _written_over(target, graph.results[position], function)


def fill_in_each_call(graph: Graph) -> None:
    """A fill that an update starts from is cheaper to write again than to keep and copy."""
    for new, place in _updates(graph):
        if _is_fill(storage_of(new.call.operands[place])):
            new.call.operands[place] = _copy(new.call.operands[place])


def _is_fill(tensor: Tensor) -> bool:
    return isinstance(tensor, Computed) and isinstance(tensor.body, Constant)


def order_updates(graph: Graph) -> None:
    """Make each call that changes a tensor wait for the other readers of that tensor."""
    readers = _readers(graph)
    for new, place in _updates(graph):
        others = readers[storage_of(new.call.operands[place])]
        new.call.after += [reader for reader in others if reader not in new.call.results]


def _updates(graph: Graph) -> list[tuple[CallResult, int]]:
    """The results that are made in an operand's memory, each with that operand's position."""
    results = (tensor for tensor in in_order(graph.results) if isinstance(tensor, CallResult))
    return [(result, result.updated) for result in results if result.updated is not None]


def _calls_behind(tensors: list[Tensor]) -> set[Call]:
    return {tensor.call for tensor in in_order(tensors) if isinstance(tensor, CallResult)}


def _readers(graph: Graph) -> dict[Tensor, list[Tensor]]:
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in in_order(graph.results) if _updates(graph) else ():
        if storage_of(tensor) is tensor:
            for operand in dict.fromkeys(map(storage_of, tensor.operands)):
                readers[operand].append(tensor)
    return readers


def _is_given(storage: Tensor) -> bool:
    return storage.is_constant or not isinstance(storage, Computed | CallResult)


def first_value(tensor: Tensor) -> Tensor:
    """What the memory of `tensor` held before any updates."""
    while isinstance(tensor := storage_of(tensor), CallResult) and tensor.updated is not None:
        tensor = tensor.call.operands[tensor.updated]
    return tensor


def _copy(tensor: Tensor) -> Computed:
    storage, origins = storage_of(tensor), tensor.origins if isinstance(tensor, Computed) else []
    element = storage.at if isinstance(storage, Computed) and _is_fill(storage) else storage.load
    copy = Computed.of(storage.shape, element, origins)
    copy.name, copy.is_constant = RESULT, False
    return reshaped(copy, tensor.shape, origins)


def _give_results_their_own_memory(graph: Graph) -> None:
    seen: set[Tensor] = set()
    for position in sorted(range(len(graph.results)), key=lambda n: n not in graph.updates):
        storage = storage_of(result := graph.results[position])
        is_unchanged = storage is graph.updates.get(position)
        if (storage in seen or _is_given(storage)) and not is_unchanged:
            graph.results[position] = _copy(result)
        seen.add(storage)


def _written_over(target: Tensor, value: Tensor, function: ir.Operation) -> Tensor:
    with ir.InsertionPoint(function), function.location:
        kernel, sizes = function_writer.write_overwriting_kernel(
            target, ir.SymbolTable(function.parent)
        )
    origins = value.origins if isinstance(value, Computed) else []
    call = Call(builder.name_of(kernel), [target, value], origins, sizes, updates={0: 0})
    return call.add_result(target.shape, target.dtype, is_constant=False)
