"""Whole numbers of tiles, warps or cache lines."""

from typing import TypeVar

from mlirpipe.sizes import Polynomial

_Whole = TypeVar("_Whole", int, Polynomial)


def ceil_div(size: _Whole, unit: _Whole) -> _Whole:
    return (size + unit - 1) // unit


def round_up(size: _Whole, unit: _Whole) -> _Whole:
    return ceil_div(size, unit) * unit


def even_piece(count: int, most: int) -> int:
    """The size of the fewest equal pieces, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))
