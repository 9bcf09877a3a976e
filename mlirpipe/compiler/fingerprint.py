"""Spells out all that compiling a graph can depend on but its weights' values, in any process.

Only what is known to be plain data is spelt. Anything else makes the graph `Uncacheable`.
"""

import dataclasses
import types
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload

from mlirpipe.compiler.weights import Given
from mlirpipe.import_.graph.constants import Constants, Snapshot
from mlirpipe.import_.graph.graph import ARITHMETIC_MODULES, Graph, Weight, weight
from mlirpipe.import_.graph.identity import is_plain, storage_of
from mlirpipe.import_.graph.scopes import op_name
from mlirpipe.import_.graph.strides import reads_layout
from mlirpipe.import_.linalg.bodies import BODIES
from mlirpipe.sizes import Symbolic

_PLAIN = (
    *(type(None), bool, int, float, complex, str, types.EllipsisType, Symbolic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_NOT_COMPILED = ("signature", "moves")
"""The fields of a graph that only pass through the compiler."""


class Uncacheable(Exception):
    """The program could differ in another process in a way that no key shows."""


class Fingerprint:
    """Taking it marks the graph's state in `snapshot`, which must have admitted the graph."""

    def __init__(self, graph: Graph, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._numbers: dict[fx.Node, int] = {}
        self._storages: dict[Any, int] = {}
        self.weights: list[Weight] = []
        self.recipes: dict[int, Given] = {}
        """By position, of those of `weights` that are not state."""
        self.positions: dict[str, int] = {}
        """By key, the first of those with these elements."""
        # Only `mlirpipe.compile` gives a graph a signature, and it needs its program to have one.
        self.text = repr([self._graph(graph), graph.signature is None])

    def _graph(self, graph: Graph) -> list[Any]:
        Constants(graph, self._snapshot)
        needed, parts = {*graph.writes, *graph.results}, []
        for node in graph.nodes.nodes:
            self._numbers[node] = len(self._numbers)
            # The strides of such an op's input are found by running PyTorch's own kernels.
            if reads_layout(node):
                raise Uncacheable(node)
            if not weight(node) or node.users or node in needed:
                parts.append(self._spell((node, node.target, node.args, node.kwargs, node.meta)))
        fields = {name: item for name, item in vars(graph).items() if name not in _NOT_COMPILED}
        # The example's sizes are left out, since a program serves all that pass its guards.
        symbols = graph.symbols
        known = len(symbols.examples), symbols.from_data, symbols.guards
        return [parts, self._spell(fields | {"nodes": known})]

    def _spell(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        match value:
            case fx.Node():
                return {"node": self._numbers[value]}
            case tuple():
                return tuple([self._spell(item) for item in value])
            case list():
                return [self._spell(item) for item in value]
            case dict():
                return {"dict": self._spell(list(value.items()))}
            case set() | frozenset():
                return {"set": sorted(repr(self._spell(item)) for item in value)}
            case slice():
                return {"slice": self._spell([value.start, value.stop, value.step])}
            case OpOverload() if value in BODIES:
                return {"op": op_name(value), "body": BODIES[value].digest}
            case OpOverload() | HigherOrderOperator() if not _has_users_decomposition(value):
                return {"op": op_name(value)}
            case types.BuiltinFunctionType() | types.FunctionType() if (
                value.__module__ in ARITHMETIC_MODULES
            ):
                return {"function": (value.__module__, value.__qualname__)}
            case type() if value is float:
                return {"function": "float"}
            case Weight():
                return {"weight": self._weight(value)}
            case Graph():
                return {"body": (self._graph(value), repr(value.signature))}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {type(value).__qualname__: self._spell(vars(value))}
        raise Uncacheable(type(value))

    def _weight(self, item: Weight) -> Any:
        """Its values are left out. Equal weights are stored once, so which are equal counts."""
        snapshot, tensor = self._snapshot, item.tensor
        if not is_plain(tensor) or tensor.is_meta or tensor.is_conj() or tensor.is_neg():
            raise Uncacheable(item.name)
        self.weights.append(item)
        facts: list[Any] = [item.name, isinstance(tensor, torch.nn.Parameter), item.is_state]
        if snapshot.keeps(tensor):
            tensor = snapshot.copy(item)
            number = self._storages.setdefault(storage_of(tensor), len(self._storages))
            facts += [number, tensor.storage_offset()]
        if item.is_state:
            return facts
        name = snapshot.name(item)
        # The compiler would read the snapshot for some things, and the model for others.
        if name in snapshot.changed:
            raise Uncacheable(name)
        position = len(self.weights) - 1
        recipe = self.recipes[position] = Given(snapshot.key(item), name, tensor.detach())
        return [*facts, name, self.positions.setdefault(recipe.key, position)]


def _has_users_decomposition(op: OpOverload | HigherOrderOperator) -> bool:
    """Then what is compiled is Python code, which may be edited between two runs."""
    if not isinstance(op, OpOverload) or op.namespace in ("aten", "prims"):
        return False
    return op._can_decompose() or op in decomposition_table
