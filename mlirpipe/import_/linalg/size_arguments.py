"""Gives a function an `index` argument for each symbol that it needs, and computes its sizes."""

import functools
from collections.abc import Iterable

from torch_mlir import ir
from torch_mlir.dialects import arith

from mlirpipe.import_.sizes.symbols import Symbols
from mlirpipe.sizes import Atom, Floor, Size, Symbol, Symbolic, symbol, symbols_in


class SizeArguments:
    """The function numbers its symbols from 0, so that like subgraphs are alike."""

    def __init__(self, block: ir.Block, symbols: Symbols, may_shift: bool) -> None:
        self._block, self._symbols, self._may_shift = block, symbols, may_shift
        self.extents: dict[Symbolic, None] = {}
        self._values: dict[Size | Atom, ir.Value] = {}
        self._stand_ins: dict[int, ir.Value] = {}
        """The arguments follow the tensors, so they can be added only at the end."""

    def note(self, shape: Iterable[Size]) -> None:
        self.extents.update((size, None) for size in shape if isinstance(size, Symbolic))

    def value(self, size: Size) -> ir.Value:
        """Computed at the insertion point, which must be the end of the function."""
        if isinstance(size, int):
            return arith.constant(ir.IndexType.get(), size)
        if size not in self._values:
            terms = [
                [*map(self._atom, monomial), *[self.value(c)] * (c != 1 or not monomial)]
                for monomial, c in size.terms.items()
            ]
            products = [functools.reduce(arith.muli, factors) for factors in terms]
            self._values[size] = functools.reduce(arith.addi, products)
        return self._values[size]

    def finish(self) -> tuple[tuple[Size, ...], dict[int, Size]]:
        """Each argument in the graph's symbols, and each of those in the function's own.

        The compiler knows only that symbols are at least 1. Where it takes more to see that no
        extent is empty, an argument counts from the symbol's lower bound.
        """
        numbers = sorted({*self._stand_ins, *symbols_in(*self.extents)})
        doubtful = symbols_in(*(size for size in self.extents if self._may_shift and not size > 0))
        shifts = {n: self._symbols.least(n) - 1 if n in doubtful else 0 for n in numbers}
        for number, shift in shifts.items():
            value = self._block.add_argument(ir.IndexType.get(), ir.Location.unknown())
            if (stand_in := self._stand_ins.get(number)) is not None:
                with ir.InsertionPoint(stand_in.owner):
                    stand_in.replace_all_uses_with(arith.addi(value, self.value(shift)))
        passed = tuple(symbol(number) - shift for number, shift in shifts.items())
        return passed, {n: symbol(own) + shifts[n] for own, n in enumerate(numbers)}

    def _atom(self, atom: Atom) -> ir.Value:
        if atom not in self._values:
            if isinstance(atom, Symbol):
                value = self._stand_ins[atom.number] = self.value(0)
            elif isinstance(atom, Floor):
                value = arith.floordivsi(self.value(atom.numerator), self.value(atom.divisor))
            else:
                value = functools.reduce(arith.maxsi, map(self.value, atom.parts))
            self._values[atom] = value
        return self._values[atom]
