"""Replaces each symbol that the guards tie to others, so that equal sizes are spelt alike."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.fx.node import map_aggregate

from mlirpipe.import_.graph.graph import Body, Graph, spec
from mlirpipe.import_.sizes.sym_numbers import Formula, formula
from mlirpipe.import_.sizes.symbols import equality
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size, Symbol, Symbolic, is_static, symbol, symbols_in, value_of

MANY_INPUTS = 4
"""From this many on, inputs of one shape are assumed to stay alike, as the layers of a cache do."""


def tie_like_inputs(graph: Graph) -> None:
    """Dynamo gives each input its own symbols, and then no two layers would be alike."""
    for sizes in like_sizes(graph) if graph.ties_like_inputs else ():
        graph.symbols.are_equal(*sizes)


def like_sizes(graph: Graph) -> list[tuple[Size, Size]]:
    """The pairs of sizes to tie, which are not known to be equal yet."""
    groups: dict[Any, list[tuple[Size, ...]]] = defaultdict(list)
    in_shapes = {source.symbol for source in graph.interface().sources if source.dim is not None}
    for size in dict.fromkeys(graph.int_inputs.values()):
        if not is_static(size) and in_shapes.isdisjoint(symbols_in(size)):
            groups[graph.symbols.example(size)].append((size,))
    for item in map(spec, graph.inputs):
        if isinstance(item, TensorSpec) and not item.is_static:
            fixed = tuple(isinstance(size, int) for size in item.shape)
            groups[item.at(graph.symbols.examples).shape, fixed].append(item.shape)
    many = [group for group in groups.values() if len(group) >= MANY_INPUTS]
    pairs = (
        p for first, *others in many for other in others for p in zip(first, other, strict=True)
    )
    return [pair for pair in pairs if not graph.symbols.knows(equality(*pair))]


def substitute_equalities(graph: Graph) -> bool:
    """Returns whether there were any."""
    symbols = graph.symbols
    if not symbols.equalities:
        return False
    free = {source.symbol for source in graph.interface().sources}
    values: list[Size] = [*map(symbol, range(len(symbols.examples)))]
    for difference in symbols.equalities:
        if solved := _solve(value_of(difference, values), free):
            step = [solved[1] if n == solved[0] else symbol(n) for n in range(len(values))]
            values = [value_of(value, step) for value in values]
            free.remove(solved[0])
    symbols.equalities.clear()
    if all(value == symbol(number) for number, value in enumerate(values)):
        return False
    symbols.substitute(values)
    _substitute(graph, functools.cache(lambda size: value_of(size, values)))
    return True


def _solve(difference: Size, free: set[int]) -> tuple[int, Size] | None:
    """The last of the `free` symbols that `difference == 0` gives, and its value."""
    for number in sorted(free.intersection(symbols_in(difference)), reverse=True):
        sign = difference.terms.get((Symbol(number),))
        if sign in (1, -1):
            value = symbol(number) - sign * difference
            if number not in symbols_in(value):
                return number, value
    return None


def _substitute(graph: Graph, of_size: Callable[[Size], Size]) -> None:
    def new(item: Any) -> Any:
        if isinstance(item, Body):
            _substitute(item.graph, of_size)
        if isinstance(item, Formula):
            return formula(item.function, tuple(map(new, item.operands)))
        return of_size(item) if isinstance(item, Symbolic) else item

    for node in graph.nodes.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), new)
        node.meta["spec"] = map_aggregate(spec(node), new)
    graph.outputs = [*map(new, graph.outputs)]
