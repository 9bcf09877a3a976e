"""Whole numbers of tiles, warps or cache lines."""


def ceil_div(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
