"""Says which candidates of a task to try next."""

import random
from collections.abc import Iterable, Sequence

from mlirpipe.compiler.database import Trial
from mlirpipe.passes.choices import Choice, Choices
from mlirpipe.tuning.cost_model import CostModel
from mlirpipe.tuning.space import Wish
from mlirpipe.tuning.task import Task

_PARENTS = 6
_POPULATION = 64
_GENERATIONS = 3
_SURVIVORS = 12
_AT_RANDOM = 0.1
"""The share of wishes that ignore the model, so that it also learns what it does not expect."""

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
        ranked = self._evolve(task)
        return [
            ranked.pop(0) if ranked and self.chance.random() > _AT_RANDOM else None
            for _ in range(count)
        ]

    def _evolve(self, task: Task) -> list[Choices]:
        """Untried candidates, the most promising first."""
        measured = [(1.0, task.default_choices), *((t.ratio, t.choices) for t in task.trials)]
        parents = [choices for _, choices in sorted(measured, key=lambda m: m[0])[:_PARENTS]]
        seen = {_frozen(choices) for _, choices in measured}
        scored: list[tuple[float, Choices]] = []
        for _ in range(_GENERATIONS):
            offspring = (self._child(task, parents) for _ in range(_POPULATION))
            if not (new := _unseen(offspring, seen)):
                break
            costs = self._model.predict([task.features(child) for child in new])
            scored = sorted([*scored, *zip(costs, new, strict=True)], key=lambda s: s[0])
            parents = [choices for _, choices in scored[:_SURVIVORS]]
        return [choices for _, choices in scored]

    def _child(self, task: Task, parents: Sequence[Choices]) -> Choices:
        # Of two draws the earlier, so that better parents have more children.
        mother = parents[min(self.chance.randrange(len(parents)) for _ in range(2))]
        father = self.chance.choice(parents) if self.chance.random() < 0.3 else mother
        child = {n: self.chance.choice([v, father.get(n, v)]) for n, v in mother.items()}
        free = [name for name in child if len(task.knobs[name]) > 1]
        for name in self.chance.sample(free, min(len(free), self.chance.choice([1, 1, 2]))):
            child[name] = self.chance.choice([o for o in task.knobs[name] if o != child[name]])
        return child


def _frozen(choices: Choices) -> _Candidate:
    return frozenset(choices.items())


def _unseen(candidates: Iterable[Choices], seen: set[_Candidate]) -> list[Choices]:
    new = {_frozen(each): each for each in candidates if _frozen(each) not in seen}
    seen.update(new)
    return list(new.values())


SEARCHES = {"guided": GuidedSearch, "random": RandomSearch}
