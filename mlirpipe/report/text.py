"""Numbers and tables as people read them."""

from collections.abc import Sequence

from mlirpipe.scopes import scope_name as scope_name
from mlirpipe.scopes import scope_pattern as scope_pattern


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{_three_digits(seconds / size)} {unit}"
    return f"{_three_digits(seconds * 1e6)} us"


def amount(count: float | None, unit: str = "") -> str:
    """`count` with a decimal prefix; a question mark when it is unknown."""
    if count is None:
        return "?"
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{_three_digits(count / size)} {prefix}{unit}"
    return f"{count:.0f} {unit}".strip()


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def rate(gflops: float | None) -> str:
    return "-" if gflops is None else _three_digits(gflops)


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """The columns numbered in `left` are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = enumerate(zip(row, widths, strict=True))
        padded = (
            cell.ljust(width) if n in left else cell.rjust(width) for n, (cell, width) in cells
        )
        return f"  {'  '.join(padded)}".rstrip()

    return "\n".join(map(line, rows))


def _three_digits(number: float) -> str:
    return f"{number:,.{0 if number >= 99.95 else 1 if number >= 9.995 else 2}f}"
