"""Makes one kernel of those that differ only in where they read, as an unrolled loop's steps do."""

from collections import defaultdict
from collections.abc import Sequence

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Expr, Load, sizes_in
from mlirpipe.index_ir.tensor import Tensor, reshaped
from mlirpipe.passes.forming.grouping import Group
from mlirpipe.sizes import Size, symbol, symbols_in

_FEWEST_STEPS = 6
"""The fewest offsets that count as a loop. Fewer are more likely a split into q, k and v."""


def stepped_through(groups: Sequence[Group]) -> set[Tensor]:
    """The tensors, other than weights, that many kernels read, each from another offset."""
    starts: dict[Tensor, set[Size]] = defaultdict(set)
    for group in groups:
        for tensor, start in _starts(group).items():
            starts[tensor].add(start)
    return {tensor for tensor, found in starts.items() if len(found) >= _FEWEST_STEPS}


def with_offsets_as_symbols(group: Group, stepped: set[Tensor]) -> dict[int, Size]:
    """Make `group` read those tensors from run-time offsets. Returns the value of every symbol."""
    starts = {t: start for t, start in _starts(group).items() if t in stepped} if stepped else {}
    if not starts:
        return {}
    shapes = [each.shape for tensor in group for each in (tensor, *tensor.operands)]
    used = symbols_in(shapes, [sizes_in(tensor.body) for tensor in group])
    numbers = {tensor: n for n, tensor in enumerate(starts, max(used, default=-1) + 1)}

    def moved(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in starts:
            return None
        shift = symbol(numbers[node.tensor]) - 1 - starts[node.tensor]
        return flat[node.tensor].load([node.address + shift])

    flat = {tensor: reshaped(tensor, [tensor.size], group[-1].origins[:1]) for tensor in starts}
    for tensor in group:
        tensor.body = scalar.rewrite(tensor.body, {}, moved)
    return {n: symbol(n) for n in used} | {numbers[t]: start + 1 for t, start in starts.items()}


def _starts(group: Group) -> dict[Tensor, int]:
    """The first address of each tensor, other than a weight, that `group` reads linearly."""
    loads: dict[Tensor, list[Load]] = defaultdict(list)
    for load in (load for tensor in group for load in tensor.loads):
        if not load.tensor.is_constant and load.tensor not in group:
            loads[load.tensor].append(load)
    return {
        tensor: min(load.address.bounds[0] for load in found)
        for tensor, found in loads.items()
        if all(load.address.is_linear and not load.address.sizes for load in found)
    }
