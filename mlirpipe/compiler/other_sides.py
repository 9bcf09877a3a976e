"""Compiles the other sides of a model's conditions on sizes, which a saved program cannot do.

Each size is moved away from the example until no program serves it. The model is traced there, and
if it takes such inputs, the new program's conditions are explored in turn.
"""

import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from mlirpipe.compiler.variants import Variant
from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture.dynamic_shapes import Place, Shapes
from mlirpipe.import_.capture.tracing import needs_data
from mlirpipe.import_.graph.graph import Graph
from mlirpipe.import_.graph.layouts import dense_in, memory_order
from mlirpipe.import_.graph.rewrites.equalities import MANY_INPUTS, like_sizes
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import sizes_for
from mlirpipe.runtime.program.program import Program, describe_call
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import value_of

MOST_PROGRAMS = 12
"""The most that saving adds. Each takes about as long to compile as the example did."""
_PROGRAMS_FOR_A_SIDE = 2
"""A side of a condition that needs more would need one for every size, as with `len(x)`."""
_NEARBY = 64
"""Every size this close to the example's is tried, which finds conditions on remainders."""
_MOST_ELEMENTS = 1 << 30
"""Larger inputs are not tried, since tracing allocates them, though it never touches them."""


class _Probe(NamedTuple):
    shapes: Shapes
    side: Hashable
    """Equal for probes that break the same conditions in the same direction."""


class OtherSides:
    """`capture` gives the graphs that may serve some arguments, the most general first."""

    def __init__(
        self, capture: Callable[[Arguments], Iterator[Graph]], compile: Callable[[Graph], Variant]
    ) -> None:
        self._capture, self._compile = capture, compile
        self._variants: list[Variant] = []
        self._most = 0
        self._refused: set[Hashable] = set()
        self._left: list[str] = []
        """For each range that no program serves, and that the model may take, a call in it."""

    def added_to(self, variants: list[Variant]) -> list[Variant]:
        self._variants, self._most = list(variants), len(variants) + MOST_PROGRAMS
        for variant in variants:
            self._untie(variant.program)
        for variant in variants:
            self._explore(variant.program, _moving_symbols(variant.program))
            self._explore(variant.program, _moving_dimensions(variant.program))
        position = len(variants)
        while position < len(self._variants):
            program = self._variants[position].program
            self._explore(program, _moving_symbols(program))
            position += 1
        return self._variants

    def warn_of_gaps(self, name: str) -> None:
        if calls := " and ".join(dict.fromkeys(self._left)):
            message = (
                f"mlirpipe: the saved {name} refuses some sizes that the model may take, such as "
                f"{calls}; call the compiled model with those that you need before saving"
            )
            warnings.warn(message, stacklevel=3)

    def _untie(self, program: Program) -> None:
        """Where many inputs were assumed to keep one shape, add a program that lets them differ."""
        counts = Counter(spec.shape for spec in _specs(program) if not spec.is_static)
        if max(counts.values(), default=0) >= MANY_INPUTS:
            graph = next(self._capture(_arguments(program, _shapes(program))))
            if like_sizes(graph) and not graph.moves:
                graph.ties_like_inputs = False
                self._variants.append(self._compile(graph))

    def _explore(self, program: Program, probes: Iterator[_Probe]) -> None:
        compiled, closed, examples = Counter[Hashable](), set[Hashable](), _shapes(program)
        for shapes, side in probes:
            sizes = (zip(*pair, strict=True) for pair in zip(shapes, examples, strict=True))
            is_emptied = any(new < min(old, 1) for pairs in sizes for new, old in pairs)
            if side in closed or is_emptied or self._serves(program, shapes):
                continue
            is_affordable = (
                compiled[side] < _PROGRAMS_FOR_A_SIDE
                and len(self._variants) < self._most
                and max(map(math.prod, shapes)) <= _MOST_ELEMENTS
            )
            outcome = self._add(program, shapes) if is_affordable else False
            compiled[side] += 1
            if not outcome:
                closed.add(side)
            if outcome is False:
                self._left.append(_describe(program, shapes))

    def _add(self, program: Program, shapes: Shapes) -> bool | None:
        """Whether a program now serves the shapes, or None if the model does not take them."""
        arguments = _arguments(program, shapes)
        if (call := (*arguments[:2], shapes)) in self._refused:
            return None
        graphs = self._capture(arguments)
        while not self._serves(program, shapes):
            try:
                graph = next(graphs)
            except (CompileError, InputError) as error:
                self._refused.add(call)
                return False if needs_data(str(error)) or _is_our_refusal(error) else None
            if graph.moves:
                return False
            try:
                self._variants.append(self._compile(graph))
            except CompileError:
                return False
        return True

    def _serves(self, like: Program, shapes: Shapes) -> bool:
        inputs = [spec._replace(shape=s) for spec, s in zip(_specs(like), shapes, strict=True)]
        alike = (v for v in self._variants if _kind(v.program) == _kind(like))
        return any(sizes_for(variant.program, inputs) is not None for variant in alike)


def _is_our_refusal(error: BaseException | None) -> bool:
    """Whether mlirpipe refused. If the model's own code raised, eager would raise too."""
    while isinstance(error, CompileError):
        error = error.__cause__
    return error is None


def _moving_symbols(program: Program) -> Iterator[_Probe]:
    numbers = re.findall(r"\b\d+", str([guard.margin for guard in program.guards]))
    limits = {int(number) + step for number in numbers for step in (-1, 0, 1, 2)}
    for source in program.sources:
        sizes, start = list(program.example_sizes), program.example_sizes[source.symbol]
        values = {*range(_NEARBY), *range(start - _NEARBY, start + _NEARBY), *limits}
        for value in sorted(values | {1 << n for n in range(21)}, key=lambda v: abs(v - start)):
            sizes[source.symbol] = value
            try:
                broken = tuple(value_of(guard.margin, sizes) < 0 for guard in program.guards)
                yield _Probe(_shapes(program, sizes), (source.symbol, value > start, broken))
            except ZeroDivisionError:
                continue


def _moving_dimensions(program: Program) -> Iterator[_Probe]:
    """Probes that change a size which the program has fixed, or has tied to another."""
    specs, shapes = _specs(program), _shapes(program)
    places: dict[Any, list[Place]] = defaultdict(list)
    for position, spec in enumerate(specs):
        for dim, size in enumerate(spec.shape):
            places[(dim, size) if isinstance(size, int) else size].append((position, dim))
    fixed = [group for key, group in places.items() if isinstance(key, tuple)]
    tied = [
        [place] for group in places.values() if group[1:] and group not in fixed for place in group
    ]
    for number, group in enumerate(fixed + tied if len(specs) < MANY_INPUTS else fixed):
        start = shapes[group[0][0]][group[0][1]]
        # A tied size may also be 1, and broadcast.
        for value in (start + 1, start + 2, start + 3, *[1] * (group in tied)):
            moved = tuple(
                tuple(value if (position, dim) in group else n for dim, n in enumerate(shape))
                for position, shape in enumerate(shapes)
            )
            yield _Probe(moved, (number, value > start))


def _specs(program: Program) -> list[TensorSpec]:
    return [TensorSpec.from_layout(spec) for spec in program.inputs if spec]


def _shapes(program: Program, sizes: list[int] | None = None) -> Shapes:
    values = sizes or program.example_sizes
    return tuple(tuple(value_of(n, values) for n in spec.shape) for spec in _specs(program))


def _kind(program: Program) -> tuple[Any, ...]:
    assert program.signature is not None
    types = [(spec.dtype, spec.device, len(spec.shape)) for spec in _specs(program)]
    return program.signature.arguments, program.signature.keywords, types


def _resized(program: Program, shapes: Shapes) -> list[TensorSpec]:
    examples = (spec.at(program.example_sizes) for spec in _specs(program))
    pairs = zip(examples, shapes, strict=True)
    return [dense_in(spec._replace(shape=shape), memory_order(spec)) for spec, shape in pairs]


def _arguments(program: Program, shapes: Shapes) -> Arguments:
    structure, keywords, _ = _kind(program)
    return Arguments(structure, keywords, [spec.empty() for spec in _resized(program, shapes)], [])


def _describe(program: Program, shapes: Shapes) -> str:
    structure, keywords, _ = _kind(program)
    return describe_call(structure, keywords, _resized(program, shapes))
