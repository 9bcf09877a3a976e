"""Whole numbers of tiles, warps or cache lines."""

from typing import TypeVar

from mlirpipe.sizes import Polynomial

_Whole = TypeVar("_Whole", int, Polynomial)


def ceil_div(size: _Whole, unit: _Whole) -> _Whole:
    return (size + unit - 1) // unit


def round_up(size: _Whole, unit: _Whole) -> _Whole:
    return ceil_div(size, unit) * unit
