"""Finds neighbouring accesses that one wide instruction can do."""

from collections.abc import Callable, Iterable, Sequence

from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir.expr import Expr, Load, find
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.sizes import Size, constant_term, is_multiple, typical

VECTOR_BYTES = 16
MAX_WIDTH = 8
"""The most elements in one access. Sixteen int8s would each take a register, for little gain."""


def full_width(dtype: str) -> int:
    return min(VECTOR_BYTES // dtypes.BYTES[dtype], MAX_WIDTH)


def widths(widest: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if width <= widest]


def is_aligned(address: Index, width: int) -> bool:
    return all(is_multiple(part, width) for part in (address.offset, *address.terms.values()))


def is_run(addresses: Sequence[Index]) -> bool:
    """Whether `addresses` are consecutive, and the first is aligned to their count."""
    first = addresses[0]
    following = all(address == first + lane for lane, address in enumerate(addresses))
    return following and is_aligned(first, len(addresses))


def group_into_runs(addresses: Iterable[Index], widest: int) -> dict[Index, tuple[Index, int]]:
    """For each address, the start and the width of the widest run that holds it."""
    present = dict.fromkeys(addresses)

    def run_of(address: Index) -> tuple[Index, int]:
        for width in widths(widest)[:-1]:
            start = address - constant_term(address.offset) % width
            if is_aligned(start, width) and all(start + lane in present for lane in range(width)):
                return start, width
        return address, 1

    return {address: run_of(address) for address in present}


def main_load(expr: Expr) -> Load | None:
    """The load that moves the most data."""
    return max(
        find(expr, Load),
        key=lambda load: (len(load.axes), typical(load.tensor.nbytes)),
        default=None,
    )


def run_width(address_at: Callable[[Index], Index | None], extent: Size, widest: int) -> int:
    """The widest aligned access, up to `widest`, that works at each of `extent` positions."""
    for width in widths(widest)[:-1]:
        if not is_multiple(extent, width):
            continue
        start = Axis(extent // width).index * width
        found = [address for lane in range(width) if (address := address_at(start + lane))]
        if len(found) == width and is_run(found):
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
