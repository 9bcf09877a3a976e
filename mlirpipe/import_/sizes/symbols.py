"""The symbols in one graph's sizes, and what the import has assumed of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from mlirpipe.runtime.program.program import Guard
from mlirpipe.sizes import Largest, Size, Symbolic, largest, symbol, symbols_in, value_of

DEPENDS_ON_DATA = "a tensor's shape depends on the data"


class Unsupported(Exception):
    """An op cannot be compiled. The text is the reason that the user reads."""


class Symbols:
    """A condition is given as its margin: a size that is not negative where the condition holds.

    What cannot be proved is answered for the example, and becomes a guard of the program.
    """

    def __init__(self) -> None:
        self.examples: list[int] = []
        self.from_data: set[int] = set()
        """The symbols that no guard can check, as they are known only in the middle of a call."""
        self.guards: list[Guard] = []
        self.equalities: list[Size] = []
        """Sizes that the guards force to be 0, which `substitute_equalities` has yet to use."""
        self.may_fix = False
        """Whether an op that cannot serve every size gets a guard, rather than falling back."""
        self._facts: list[Size] = []
        self._known: dict[Size, bool] = {}

    def new(self, example: int, from_data: bool = False) -> Symbolic:
        if from_data:
            self.from_data.add(len(self.examples))
        self.examples.append(example)
        return symbol(len(self.examples) - 1)

    def example(self, size: Size) -> int:
        return value_of(size, self.examples)

    def depends_on_data(self, size: Size) -> bool:
        return bool(self.from_data) and not self.from_data.isdisjoint(symbols_in(size))

    def least(self, number: int) -> int:
        """The lower bound of a symbol."""
        gaps = (symbol(number) - fact for fact in self._facts)
        return max([1, *(gap for gap in gaps if isinstance(gap, int))])

    def knows(self, margin: Size) -> bool:
        if isinstance(margin, int):
            return margin >= 0
        if margin not in self._known:
            self._known[margin] = self.example(margin) >= 0 and self._proves(margin)
        return self._known[margin]

    def holds(self, margin: Size, text: str) -> bool:
        if self.knows(margin) or self.knows(-margin - 1):
            return self.knows(margin)
        if self.depends_on_data(margin):
            raise Unsupported(DEPENDS_ON_DATA)
        answer = self.example(margin) >= 0
        guard = Guard(margin, text) if answer else Guard(-margin - 1, f"not ({text})")
        self.guards.append(guard)
        self.assume(guard.margin)
        parts = _conjuncts(guard.margin)
        self.equalities += [part for part in parts if self.example(part) == 0 and self.knows(-part)]
        return answer

    def are_equal(self, left: Size, right: Size) -> bool:
        return left == right or self.holds(equality(left, right), f"{left} == {right}")

    def fixed(self, size: Size) -> int:
        """The one value of `size` that the program will serve."""
        value = self.example(size)
        if not (self.may_fix or self.knows(equality(size, value))):
            raise Unsupported("it needs a size that varies to be fixed")
        self.are_equal(size, value)
        return value

    def exclude_one(self, numbers: Iterable[int]) -> None:
        """Guard these symbols to be over 1, since a dimension of size 1 may have any stride."""
        for number in sorted(set(numbers) - self.from_data):
            self.holds(symbol(number) - 2, f"s{number} > 1")

    def assume(self, margin: Size) -> None:
        """Take as true what a guard or an op checks."""
        self._facts += _conjuncts(margin)
        self._known.clear()

    def substitute(self, values: Sequence[Size]) -> None:
        """Replace each symbol by its value, which is the same size wherever the guards hold."""
        bounds = [Guard(value - 1, f"{value} >= 1") for value in values]
        guards = [Guard(value_of(g.margin, values), g.text) for g in self.guards] + bounds
        self.guards = [
            guard for guard in guards if not all(p >= 0 for p in _conjuncts(guard.margin))
        ]
        # An int input may still give a symbol that has left the shapes.
        replaced = ((symbol(n), value) for n, value in enumerate(values) if value != symbol(n))
        self.guards += [Guard(equality(old, new), f"{old} == {new}") for old, new in replaced]
        facts = [value_of(fact, values) for fact in self._facts] + [g.margin for g in bounds]
        self._facts = [fact for fact in dict.fromkeys(facts) if not fact >= 0]
        self._known.clear()

    def larger(self, left: Size, right: Size) -> Size:
        if self.knows(left - right):
            return left
        return right if self.knows(right - left) else largest(left, right)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """An op that turns out not to compile leaves no guards behind."""
        guards, facts, equalities = map(len, (self.guards, self._facts, self.equalities))
        try:
            yield
        except Exception:
            del self.guards[guards:], self._facts[facts:], self.equalities[equalities:]
            self._known.clear()
            raise

    def _proves(self, margin: Size) -> bool:
        if margin >= 0 or margin in self._facts:
            return True
        if (parts := _conjuncts(margin)) != [margin]:
            return all(map(self.knows, parts))
        if any(map(self.knows, _alternatives(margin, 1))):
            return True
        numbers = symbols_in(margin)
        if value_of(margin, {n: symbol(n) + self.least(n) - 1 for n in numbers}) >= 0:
            return True
        related = (fact for fact in self._facts if set(symbols_in(fact)) <= set(numbers))
        return any(margin >= fact for fact in related)


def equality(left: Size, right: Size) -> Size:
    """The margin of `left == right`."""
    return -largest(left - right, right - left)


def _alternatives(margin: Size, sign: int) -> list[Size]:
    """For `a + max(b, c)`, `[a + b, a + c]`. With `sign` -1, the same for `a - max(b, c)`."""
    for monomial, factor in margin.terms.items() if isinstance(margin, Symbolic) else ():
        if len(monomial) == 1 and isinstance(monomial[0], Largest) and factor * sign > 0:
            rest = margin - Symbolic({monomial: factor})
            return [rest + factor * part for part in monomial[0].parts]
    return []


def _conjuncts(margin: Size) -> list[Size]:
    """Simpler margins that all hold exactly where `margin` does."""
    return [each for part in _alternatives(margin, -1) for each in _conjuncts(part)] or [margin]
