"""Finds the layers and the unrolled loops of a subgraph, so that each is lowered only once.

A repeat is found by its steps alone, whatever modules they came from. Its edges go where the
passes would store a tensor anyway, so its kernels are those that one long function would have.

A stretch with no such place stays in `@main`. `import_model`, and a pipeline with other passes
before its schedules, have every layer written out.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from mlirpipe.import_.graph.periods import Run, periodic_runs
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg.edges import Edges
from mlirpipe.import_.linalg.primitives import Value
from mlirpipe.import_.linalg.steps import Call, Function, Kinds, Step, needed, structure_of
from mlirpipe.sizes import symbol

FEWEST_CALLS = 3
FEWEST_STEPS_SAVED = 32
"""Fewer are lowered in less time than a function of their own takes."""
_MOST_LOST = 0.01
"""Of the bytes that a repeat reads and writes, the share that its edges may add."""
_STARTS = 1
"""The position of the offsets among the arguments of `extract_slice`."""


def find_repeats(main: Function, first_free_symbol: int) -> list[Call]:
    """Calls that can take the place of some of the steps of `main`."""
    finder = _Finder(main)
    alike: dict[Hashable, list[_Instance]] = defaultdict(list)
    for run in periodic_runs(list(map(finder.kind_of, finder.edges.work)), FEWEST_CALLS):
        for instance in finder.instances(run) if run.repeated >= FEWEST_STEPS_SAVED else ():
            alike[instance.key].append(instance)
    return [
        call
        for instances in alike.values()
        if len(instances) > 1 and finder.loses_little(instances[0])
        for call in finder.calls(instances, first_free_symbol)
    ]


@dataclass
class _Instance:
    """One period of a run."""

    key: Hashable
    steps: list[Step]
    """Its own, the views and constants that they read, and its arguments, operands first."""
    arguments: list[Step]
    results: list[Step]
    updates: dict[int, Step]
    scopes: list[str]


class _Finder:
    def __init__(self, main: Function) -> None:
        self.edges, self._kinds = Edges(needed(main.results), main.results), Kinds()
        self._places = {step: place for place, step in enumerate(self.edges.work)}
        self._last_reader = {
            step: self._places[readers[-1]]
            for step, readers in self.edges.readers.items()
            if readers
        }
        self._returned: dict[Step | None, list[Step]] = defaultdict(list)
        for result in dict.fromkeys(main.results):
            self._returned[self.edges.source(result)].append(result)
        self._targets = {main.results[n]: target for n, target in main.updates.items()}

    def kind_of(self, step: Step) -> int:
        return self._kinds.of(step, _STARTS if self._may_move(step) else None)

    def _may_move(self, step: Step) -> bool:
        """Whether it is a slice whose offsets a call can pass, as in `x[:, t]`."""
        if step.op is not linalg_ops.extract_slice or step in self.edges.constants:
            return False
        return all(isinstance(start, int) for start in step.primitive.args[_STARTS])

    def instances(self, run: Run) -> Iterator[_Instance]:
        start = run.start + self._best_phase(run)
        starts = range(start, run.stop - run.period + 1, run.period)
        # Passes see how a mask or a table of positions is made only if that is in the function.
        # Its kernels still run once: see `index_ir/repeats.py`.
        *_, one, other = (self._instance(n, n + run.period, set()) for n in starts[:FEWEST_CALLS])
        shared = self.edges.light.intersection(one.arguments, other.arguments)
        redone = {step for step in needed(shared) if step.op}
        return (self._instance(first, first + run.period, redone) for first in starts)

    def _best_phase(self, run: Run) -> int:
        """Where to cut a period: so that fusion loses least, and then so that least is passed."""
        second = run.start + run.period
        lost, passed = [0] * (run.period + 1), [0] * (run.period + 1)
        for place in range(run.start, second + run.period):
            step = self.edges.work[place]
            first = max(0, place + 1 - second)
            stop = min(run.period, self._last_reader.get(step, place) + 1 - second)
            for changes, nbytes in ((lost, self.edges.lost_bytes(step)), (passed, step.nbytes)):
                if first < stop:
                    changes[first] += nbytes
                    changes[stop] -= nbytes
        costs = list(zip(itertools.accumulate(lost), itertools.accumulate(passed), strict=True))
        return min(range(run.period), key=costs.__getitem__)

    def _instance(self, start: int, stop: int, redone: set[Step]) -> _Instance:
        own = self.edges.work[start:stop]
        results = [step for step in own if self._last_reader.get(step, start) >= stop]
        # A result of the whole subgraph is made here, in its final layout.
        returned = [result for step in own for result in self._returned.get(step, ())]
        results = list(dict.fromkeys(results + returned))
        updates = {n: self._targets[r] for n, r in enumerate(results) if r in self._targets}
        steps, arguments = self._walk([*own, *results, *updates.values()], redone.union(own))
        key, numbers, scopes = structure_of(steps, self.kind_of, set(arguments))
        edges = [(numbers[step], self._order(step)) for step in (*arguments, *results)]
        in_place = [(position, numbers[target]) for position, target in updates.items()]
        return _Instance((key, *edges, *in_place), steps, arguments, results, updates, scopes)

    def _walk(self, roots: Sequence[Step], own: set[Step]) -> tuple[list[Step], list[Step]]:
        """The steps that `roots` need, in an order that follows from their structure alone.

        Also returns those of them that are made elsewhere.
        """
        done: dict[Step, None] = {}
        arguments, stack = [], list(reversed(roots))
        while stack:
            step = stack[-1]
            is_inside = step in own or step in self.edges.base
            if missing := [each for each in step.operands if is_inside and each not in done]:
                stack += reversed(missing)
                continue
            if not is_inside and step not in done:
                arguments.append(step)
            done[stack.pop()] = None
        return list(done), arguments

    def _order(self, step: Step) -> tuple[int, ...] | None:
        is_returned = step in self._returned.get(self.edges.source(step), ())
        return None if is_returned else self.edges.order(step)

    def loses_little(self, instance: _Instance) -> bool:
        lost = sum(map(self.edges.lost_bytes, instance.arguments + instance.results))
        stored = (step for step in instance.steps if step not in self.edges.base)
        return lost <= _MOST_LOST * sum(s.nbytes - self.edges.lost_bytes(s) for s in stored)

    def calls(self, instances: Sequence[_Instance], first_free_symbol: int) -> Iterator[Call]:
        first = instances[0]
        moving = [
            (place, dim)
            for place, step in enumerate(first.steps)
            if self._may_move(step)
            for dim in range(len(step.shape))
            if len({_start(each, place, dim) for each in instances}) > 1
        ]
        symbols = {where: number for number, where in enumerate(moving, first_free_symbol)}
        function = self._function(first, symbols)
        for each in instances:
            # Symbols count from 1.
            offsets = {number: _start(each, *where) + 1 for where, number in symbols.items()}
            operands, results = (
                [(s, self._order(s)) for s in x] for x in (each.arguments, each.results)
            )
            yield Call(function, operands, results, each.scopes, offsets)

    def _function(self, instance: _Instance, symbols: dict[tuple[int, int], int]) -> Function:
        """A copy of the instance's steps. `symbols` has one for each slice and dim that moves."""
        copies, arguments = dict[Step, Step](), dict[Step, Step]()
        origin = instance.results[0].origin
        for step in instance.arguments:
            stored = step.stored_in(self._order(step), origin)
            value = Value(stored.shape, step.primitive.dtype)
            arguments[step] = Step(value, weight=step.weight)
            copies[step] = arguments[step].read_from(self._order(step), step.shape, origin)
        for place, step in enumerate(instance.steps):
            if step in arguments:
                continue
            value = step.primitive
            if self._may_move(step):
                source, starts, strides = value.args
                starts = [
                    symbol(symbols[place, dim]) - 1 if (place, dim) in symbols else start
                    for dim, start in enumerate(starts)
                ]
                value = replace(value, args=(source, starts, strides))
            copies[step] = Step(value, tuple(map(copies.__getitem__, step.operands)), step.origin)
        results = [copies[r].stored_in(self._order(r), r.origin) for r in instance.results]
        updates = {position: arguments[target] for position, target in instance.updates.items()}
        return Function(list(arguments.values()), results, updates, instance.scopes)


def _start(instance: _Instance, place: int, dim: int) -> int:
    return instance.steps[place].primitive.args[_STARTS][dim]
