"""A program's sizes and guards in Python: for the compiler, and to say why a call is refused.

A call itself does all this in its native entry.
"""

from collections.abc import Sequence
from typing import Any

from mlirpipe.runtime.program.program import Program, Source
from mlirpipe.sizes import symbols_in, value_of


def symbol_from(source: Source, item: Any) -> int:
    number = item if source.dim is None else item.shape[source.dim]
    return (number - source.offset) // source.scale


def sizes_for(program: Program, inputs: Sequence[Any]) -> list[int] | None:
    """The value of each symbol, or None if the program is not for these shapes."""
    return None if _shape_complaint(program, inputs) else _symbols(program, inputs)


def complaint(program: Program, inputs: Sequence[Any]) -> str:
    """Why the program does not serve inputs whose number, dtypes and devices are right."""
    if found := _shape_complaint(program, inputs):
        return found
    wanted = [spec and spec.at(_symbols(program, inputs)).strides for spec in program.inputs]
    return f"the program's results depend on its inputs' strides, which must be {wanted}"


def _symbols(program: Program, inputs: Sequence[Any]) -> list[int]:
    sizes = list(map(int, program.example_sizes))
    for source in program.sources:
        sizes[source.symbol] = symbol_from(source, inputs[source.register])
    return sizes


def _shape_complaint(program: Program, inputs: Sequence[Any]) -> str | None:
    specs = [(n, spec) for n, spec in enumerate(program.inputs) if spec]
    for position, spec in specs:
        if len(inputs[position].shape) != len(spec.shape):
            return _mismatch(position, spec.shape, inputs[position], [])
    sizes = _symbols(program, inputs)
    for source in program.sources:
        if sizes[source.symbol] < 1:
            what = "it" if source.dim is None else f"its dimension {source.dim}"
            limit = f"at {'least' if source.scale > 0 else 'most'} {source.scale + source.offset}"
            return f"for input {source.register}, {what} must be {limit}"
    try:
        for position, spec in specs:
            if tuple(inputs[position].shape) != tuple(value_of(n, sizes) for n in spec.shape):
                return _mismatch(position, spec.shape, inputs[position], sizes)
        broken = next((g for g in program.guards if value_of(g.margin, sizes) < 0), None)
    except ZeroDivisionError:
        return "it would divide by a size of zero"
    return f"it needs {broken.text}{_where(broken.margin, sizes)}" if broken else None


def _mismatch(position: int, shape: Sequence[Any], tensor: Any, sizes: Sequence[int]) -> str:
    wanted = f"{list(shape)}{_where(shape, sizes)}"
    return f"input {position} must have the shape {wanted}, not {list(tensor.shape)}"


def _where(size: Any, sizes: Sequence[int]) -> str:
    values = [f"s{n} = {sizes[n]}" for n in sorted(symbols_in(size)) if sizes]
    return f", where {' and '.join(values)}" if values else ""
