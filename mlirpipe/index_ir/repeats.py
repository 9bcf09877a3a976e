"""Functions marked `mlirpipe.repeated`, each of which stands for several layers.

The ops in one have the scopes of its first layer, which its own location lists. The location of
each call lists that call's scopes, in the same order.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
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
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import Origin, origins
from mlirpipe.sizes import Size, value_of

Key = TypeVar("Key", bound=Hashable)
Renaming = Callable[[Origin], Origin]


def renaming_in(function: ir.Operation, call: ir.Operation) -> Renaming:
    """From the origin of an op in a repeated function to what it is in this call."""
    return renaming(origins(function.location), origins(call.location))


def renaming(written: Sequence[Origin], called: Sequence[Origin]) -> Renaming:
    """Replaces each scope of `written` by the one at its place in `called`."""
    scopes = {old.scope: new.scope for old, new in zip(written, called, strict=False)}
    return lambda origin: origin._replace(scope=scopes.get(origin.scope, origin.scope))


def split_calls(function: ir.Operation, key_of: Callable[[ir.Operation], Key]) -> Key:
    """Leave a repeated function only the calls with the commonest key, and return that key.

    The others call copies of it. Call it from a `GraphPass`, which then visits the copies too.
    """
    alike: dict[Key, list[ir.Operation]] = defaultdict(list)
    for call in functions.calls_by_callee(function.parent)[builder.name_of(function)]:
        alike[key_of(call)].append(call)
    kept, *others = sorted(alike, key=lambda key: -len(alike[key]))
    symbols = ir.SymbolTable(function.parent)
    for key in others:
        name = symbols.insert(function.clone(ip=ir.InsertionPoint(function))).value
        for call in alike[key]:
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(name)
    return kept


def split_by_scope(
    function: ir.Operation, select: Callable[[str | None], Key]
) -> Callable[[str | None], Key]:
    """Split a repeated function where `select` tells its calls' scopes apart.

    Returns what it then says for the function's calls, given the scope of one of its ops.
    """
    own = [origin.scope for origin in origins(function.location)]
    kept = split_calls(
        function, lambda call: tuple(select(o.scope) for o in origins(call.location))
    )
    selected = dict(zip(own, kept, strict=False))
    return lambda scope: selected[scope] if scope in selected else select(scope)


def alike_in_all_calls(function: ir.Operation) -> set[ir.Operation]:
    """The ops of a repeated function that read only what all its calls pass alike."""
    calls = functions.calls_by_callee(function.parent)[builder.name_of(function)]
    passed = zip(body(function).arguments, *(call.operands for call in calls), strict=True)
    varying = {argument for argument, *values in passed if len(set(values)) > 1}
    found = set()
    for op in body(function).operations:
        if any(value in varying for inner in walk(op) for value in inner.operands):
            varying.update(op.results)
        else:
            found.add(op.operation)
    return found


def kernel_calls(graph: Graph, module: ir.Module) -> Graph | None:
    """An outlined graph with each repeat written out, and with no reshapes between its calls.

    None if it does any work outside kernels.
    """
    repeated = [
        each for each in functions.entry_points(module) if attrs.REPEATED in each.attributes
    ]
    bodies = {
        builder.name_of(each): _Body(functions.read_function(each), origins(each.location))
        for each in repeated
    }
    main = _Body(graph, [])
    if not all(each.is_outlined for each in (main, *bodies.values())):
        return None
    made = main.copy(graph.arguments, None, [], bodies)
    pairs = zip(made, graph.results, strict=True)
    return replace(graph, results=[reshaped(new, old.shape, []) for new, old in pairs])


class _Body:
    """The calls of one function, in an order that they can run in."""

    def __init__(self, graph: Graph, scopes: Sequence[Origin]) -> None:
        tensors = in_order(graph.results)
        storages = {tensor: storage_of(tensor) for tensor in tensors}
        self.is_outlined = not any(isinstance(each, Computed) for each in storages.values())
        calls = dict.fromkeys(each.call for each in tensors if isinstance(each, CallResult))
        self._calls = {call: [storages[operand] for operand in call.operands] for call in calls}
        changed = (read[n] for call, read in self._calls.items() for n in call.updates.values())
        self._results = [storages[result] for result in graph.results]
        self._private = {*self._results, *changed}
        self._made: dict[Hashable, Sequence[Tensor]] = {}
        self._arguments, self._scopes = graph.arguments, scopes

    def copy(
        self,
        operands: Sequence[Tensor],
        sizes: Sequence[Size] | None,
        scopes: Sequence[Origin],
        bodies: dict[str, "_Body"],
    ) -> Sequence[Tensor]:
        """Its results for one call of it, from calls of their own."""
        copies = dict(zip(self._arguments, operands, strict=True))
        rename = renaming(self._scopes, scopes)

        def outer(inner: Sequence[Size]) -> list[Size]:
            return [size if sizes is None else value_of(size, sizes) for size in inner]

        for call, read in self._calls.items():
            given = [copies.get(tensor, tensor) for tensor in read]
            passed = outer(call.sizes)
            if call.callee in bodies:
                results = bodies[call.callee].copy(given, passed, call.origins, bodies)
            elif (key := (call, *given, *passed)) in self._made:
                results = self._made[key]
            else:
                new = Call(call.callee, given, [*map(rename, call.origins)], passed)
                new.updates = call.updates
                results = [
                    new.add_result(outer(r.shape), r.dtype, r.is_constant) for r in call.results
                ]
                # What every layer computes alike, such as a mask, is computed for the first alone.
                if not call.updates and self._private.isdisjoint(call.results):
                    self._made[key] = results
            copies.update(zip(call.results, results, strict=True))
        return [copies.get(tensor, tensor) for tensor in self._results]
