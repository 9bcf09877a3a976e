"""Reads a program's symbols from a call's inputs, and checks that the program serves them."""

from collections.abc import Callable, Sequence
from operator import attrgetter, eq
from typing import Any

from mlirpipe.runtime.program import Program, Source
from mlirpipe.runtime.sizes import evaluator, symbols_in, value_of

_shape = attrgetter("shape")


def symbol_from(source: Source, item: Any) -> int:
    number = item if source.dim is None else item.shape[source.dim]
    return (number - source.offset) // source.scale


class Binder:
    """The caller has checked the inputs' number, dtypes and devices."""

    def __init__(self, program: Program) -> None:
        self._program = program
        specs = {position: spec for position, spec in enumerate(program.inputs) if spec}
        numbers = {s: n for n, s in enumerate(dict.fromkeys(s.shape for s in specs.values()))}
        self._tensors, self._shapes = list(specs), [numbers[s.shape] for s in specs.values()]
        margins = dict.fromkeys(guard.margin for guard in program.guards)
        self._evaluate: Any = evaluator([list(margins), *numbers])
        reads = [str(int(size)) for size in program.example_sizes]
        for source in program.sources:
            dim = "" if source.dim is None else f".shape[{source.dim:d}]"
            reads[source.symbol] = (
                f"(inputs[{source.register:d}]{dim} - {source.offset:d}) // {source.scale:d}"
            )
        self._read: Callable[[Any], list[int]] = eval(f"lambda inputs: [{', '.join(reads)}]", {})

    def sizes(self, inputs: Sequence[Any]) -> list[int] | None:
        """The value of each symbol, or None if the program is not for these shapes."""
        try:
            sizes = self._read(inputs)
            margins, *shapes = self._evaluate(sizes)
        except (IndexError, ZeroDivisionError):
            return None
        if (sizes and min(sizes) < 1) or (margins and min(margins) < 0):
            return None
        given = map(_shape, map(inputs.__getitem__, self._tensors))
        return sizes if all(map(eq, given, map(shapes.__getitem__, self._shapes))) else None

    def has_strides(self, inputs: Sequence[Any], sizes: Sequence[int]) -> bool:
        """Whether the inputs are laid out as the program expects, where that matters."""
        if not self._program.needs_strides:
            return True
        for spec, tensor in zip(self._program.inputs, inputs, strict=True):
            if spec is None or tensor.stride() == spec.strides:
                continue
            steps = zip(tensor.shape, tensor.stride(), spec.at(sizes).strides, strict=True)
            if not sizes or any(size > 1 and given != wanted for size, given, wanted in steps):
                return False
        return True

    def complaint(self, inputs: Sequence[Any]) -> str:
        """Why `sizes` is None."""
        specs = [(n, spec) for n, spec in enumerate(self._program.inputs) if spec]
        for position, spec in specs:
            if inputs[position].dim() != len(spec.shape):
                return _mismatch(position, spec.shape, inputs[position], [])
        sizes = self._read(inputs)
        for source in self._program.sources:
            if sizes[source.symbol] < 1:
                what = "it" if source.dim is None else f"its dimension {source.dim}"
                limit = (
                    f"at {'least' if source.scale > 0 else 'most'} {source.scale + source.offset}"
                )
                return f"for input {source.register}, {what} must be {limit}"
        for position, spec in specs:
            if inputs[position].shape != spec.at(sizes).shape:
                return _mismatch(position, spec.shape, inputs[position], sizes)
        broken = next(g for g in self._program.guards if value_of(g.margin, sizes) < 0)
        return f"it needs {broken.text}{_where(broken.margin, sizes)}"


def _mismatch(position: int, shape: Sequence[Any], tensor: Any, sizes: Sequence[int]) -> str:
    wanted = f"{list(shape)}{_where(shape, sizes)}"
    return f"input {position} must have the shape {wanted}, not {list(tensor.shape)}"


def _where(size: Any, sizes: Sequence[int]) -> str:
    values = [f"s{n} = {sizes[n]}" for n in sorted(symbols_in(size)) if sizes]
    return f", where {' and '.join(values)}" if values else ""
