"""Says which candidates of a task to try next."""

import random
from collections.abc import Iterable, Sequence

import numpy as np

from mlirpipe.records.database import Trial
from mlirpipe.records.decisions import Choice, Choices
from mlirpipe.tuning.search.cost_model import CostModel
from mlirpipe.tuning.search.neighbours import Neighbours
from mlirpipe.tuning.search.space import Wish
from mlirpipe.tuning.search.task import Task

_PARENTS = 6
_POPULATION = 64
_GENERATIONS = 3
_SURVIVORS = 12
_AT_RANDOM = 0.1
"""The share of wishes that ignore the model, so that it also learns what it does not expect."""
_AT_RANDOM_AT_FIRST = 0.5
"""With nothing learned, the model knows only the default, which may be a poor one."""
_OPTIMISM = 2.5
"""A candidate is ranked as if it were this many standard deviations better than predicted."""
_MOST_OWN_SHARE, _FEW_TRIALS = 0.9, 6
"""As a kernel's own trials grow, they count for more than what the trees know of all kernels."""

_Scored = list[tuple[float, Choices]]
_Candidate = frozenset[tuple[str, Choice]]


class RandomSearch:
    """The baseline: each knob takes any of the options that still lead somewhere new."""

    def __init__(self, seed: int) -> None:
        self.chance = random.Random(seed)

    def learn(self, trials: Sequence[Trial]) -> None:
        pass

    def wishes(self, task: Task, count: int) -> list[Wish]:
        return [None] * count


class GuidedSearch(RandomSearch):
    """Evolves the best candidates so far, with the cost model as the judge of their offspring."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._model = CostModel([], 0)

    def learn(self, trials: Sequence[Trial]) -> None:
        self._model = CostModel(trials, self.chance.getrandbits(31))

    def wishes(self, task: Task, count: int) -> list[Wish]:
        measured = [(1.0, task.default_choices), *((t.ratio, t.choices) for t in task.trials)]
        neighbours = Neighbours(measured)
        scored = self._evolve(task, measured, neighbours)
        at_random = _AT_RANDOM if self._model.has_learned else _AT_RANDOM_AT_FIRST
        wishes: list[Wish] = []
        for _ in range(count):
            if not scored or self.chance.random() < at_random:
                wishes.append(None)
                continue
            # What is about to be tried leaves less doubt of its neighbours, which spreads a batch.
            doubts = neighbours.doubt([each for _, each in scored], list(filter(None, wishes)))
            hopes = np.array([cost for cost, _ in scored]) - _OPTIMISM * doubts
            wishes.append(scored.pop(hopes.argmin())[1])
        return wishes

    def _evolve(self, task: Task, measured: _Scored, neighbours: Neighbours) -> _Scored:
        """The most promising of the untried candidates, with their predicted costs."""
        parents = [choices for _, choices in sorted(measured, key=lambda m: m[0])[:_PARENTS]]
        seen = {_frozen(choices) for _, choices in measured}
        ranked: list[tuple[float, float, Choices]] = []
        for _ in range(_GENERATIONS):
            offspring = (self._child(task, parents) for _ in range(_POPULATION))
            if not (new := _unseen(offspring, seen)):
                break
            costs = self._model.predict([task.features(child) for child in new])
            own_share = _MOST_OWN_SHARE * len(measured) / (len(measured) + _FEW_TRIALS)
            costs += own_share * (neighbours.predict(new) - costs)
            hopes = costs - _OPTIMISM * neighbours.doubt(new)
            ranked = sorted([*ranked, *zip(hopes, costs, new, strict=True)], key=lambda r: r[0])
            parents = [choices for *_, choices in ranked[:_SURVIVORS]]
        return [(cost, choices) for _, cost, choices in ranked[:_POPULATION]]

    def _child(self, task: Task, parents: Sequence[Choices]) -> Choices:
        # Of two draws the earlier, so that better parents have more children.
        mother = parents[min(self.chance.randrange(len(parents)) for _ in range(2))]
        father = self.chance.choice(parents) if self.chance.random() < 0.3 else mother
        child = {n: self.chance.choice([v, father.get(n, v)]) for n, v in mother.items()}
        free = [name for name in child if len(task.knobs[name]) > 1]
        for name in self.chance.sample(free, min(len(free), self.chance.choice([1, 1, 2, 3]))):
            child[name] = self.chance.choice([o for o in task.knobs[name] if o != child[name]])
        return task.outline.nearest(child, self.chance)


def _frozen(choices: Choices) -> _Candidate:
    return frozenset(choices.items())


def _unseen(candidates: Iterable[Choices], seen: set[_Candidate]) -> list[Choices]:
    new = {_frozen(each): each for each in candidates if _frozen(each) not in seen}
    seen.update(new)
    return list(new.values())


SEARCHES = {"guided": GuidedSearch, "random": RandomSearch}
