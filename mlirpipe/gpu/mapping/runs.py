"""Finds neighbouring accesses that one wide instruction can do."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType

from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir.expr import Expr, Load, find
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.sizes import Size, constant_term, is_multiple, symbol, symbols_in, typical, value_of

VECTOR_BYTES = 16
MAX_WIDTH = 8
"""The most elements in one access. Sixteen int8s would each take a register, for little gain."""
Factors = Mapping[int, int]
"""By a symbol's number, a factor that a test at run time has found it to have."""
NO_FACTORS: Factors = MappingProxyType({})


def full_width(dtype: str) -> int:
    return min(VECTOR_BYTES // dtypes.BYTES[dtype], MAX_WIDTH)


def widths(widest: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if width <= widest]


def divides(width: int, size: Size, factors: Factors = NO_FACTORS) -> bool:
    if factors:
        size = value_of(size, {n: symbol(n) * factors.get(n, 1) for n in symbols_in(size)})
    return is_multiple(size, width)


def is_aligned(address: Index, width: int, factors: Factors = NO_FACTORS) -> bool:
    return all(divides(width, part, factors) for part in (address.offset, *address.terms.values()))


def is_run(addresses: Sequence[Index], factors: Factors = NO_FACTORS) -> bool:
    """Whether `addresses` are consecutive, and the first is aligned to their count."""
    first = addresses[0]
    following = all(address == first + lane for lane, address in enumerate(addresses))
    return following and is_aligned(first, len(addresses), factors)


def group_into_runs(
    addresses: Iterable[Index], widest: int, factors: Factors = NO_FACTORS
) -> dict[Index, tuple[Index, int]]:
    """For each address, the start and the width of the widest run that holds it."""
    present = dict.fromkeys(addresses)

    def run_of(address: Index) -> tuple[Index, int]:
        for width in widths(widest)[:-1]:
            start = address - constant_term(address.offset) % width
            is_whole = all(start + lane in present for lane in range(width))
            if is_whole and is_aligned(start, width, factors):
                return start, width
        return address, 1

    return {address: run_of(address) for address in present}


def main_loads(expr: Expr) -> list[Load]:
    """The loads that move the most data."""
    moved = {load: (len(load.axes), typical(load.tensor.nbytes)) for load in find(expr, Load)}
    most = max(moved.values(), default=None)
    return [load for load in moved if moved[load] == most]


def main_load(expr: Expr) -> Load | None:
    return next(iter(main_loads(expr)), None)


def run_width(
    address_at: Callable[[Index], Index | None],
    extent: Size,
    widest: int,
    factors: Factors = NO_FACTORS,
) -> int:
    """The widest aligned access, up to `widest`, that works at each of `extent` positions."""
    for width in widths(widest)[:-1]:
        if not divides(width, extent, factors):
            continue
        start = Axis(extent // width).index * width
        found = [address for lane in range(width) if (address := address_at(start + lane))]
        if len(found) == width and is_run(found, factors):
            return width
    return 1


def stride_along(load: Load | None, axis: Axis) -> int:
    """How far one step from the middle of `axis` moves the load; 0 if not at all."""
    if load is None or load.address.data:
        return 1 if load is not None and load.address.stride(axis) == 1 else 0
    middle = {other: other.extent // 2 for other in load.axes}

    def address(step: int) -> Size:
        point = {a: Index({}, at - step * (a is axis)) for a, at in middle.items()}
        return load.address.substitute(point).offset

    return abs(typical(address(0) - address(1)))
