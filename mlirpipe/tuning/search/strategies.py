"""Says which candidates of a task to try next."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from mlirpipe.records.database import Trial
from mlirpipe.records.decisions import Choice, Choices
from mlirpipe.tuning.search.cost_model import CostModel
from mlirpipe.tuning.search.gaussian_process import GaussianProcess
from mlirpipe.tuning.search.space import Suggestion
from mlirpipe.tuning.search.task import Task
from mlirpipe.tuning.search.transfer import best_of_each_kernel, borrowed

_PARENTS = 6
_POPULATION = 64
_GENERATIONS = 3
_SURVIVORS = 12
_CROSSOVER = 0.3
"""The share of children that have two parents."""
_MUTATIONS = (1, 1, 2, 3)
"""How many of a child's knobs change: one of these, at random."""
_AT_RANDOM = 0.1
"""The share of random suggestions (epsilon-greedy), from which the model learns its errors."""
_AT_RANDOM_AT_FIRST = 0.5
"""That share before the model has learned: it knows only the default, which may be poor."""
_EXPLORATION = 2.5
"""Candidates are ranked by a lower confidence bound, this many standard deviations down."""
_MOST_OWN_SHARE, _FEW_TRIALS = 0.9, 6
"""The Gaussian process outweighs the boosted trees as the kernel's own trials add up."""

_Scored = list[tuple[float, Choices]]
_Candidate = frozenset[tuple[str, Choice]]


class RandomSearch:
    """The baseline: each knob takes any of the options that still lead somewhere new."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)

    def learn(self, trials: Sequence[Trial]) -> None:
        pass

    def suggestions(self, task: Task, count: int) -> list[Suggestion]:
        return [None] * count


class GuidedSearch(RandomSearch):
    """Evolves the best candidates so far, and ranks their offspring with the cost model."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._model = CostModel([], 0)
        self._winners: list[Trial] = []
        self._lent: dict[Task, set[_Candidate]] = defaultdict(set)
        """For each task, what was already suggested from similar kernels, so none is repeated."""

    def learn(self, trials: Sequence[Trial]) -> None:
        self._model = CostModel(trials, self.rng.getrandbits(31))
        self._winners = best_of_each_kernel(trials)

    def suggestions(self, task: Task, count: int) -> list[Suggestion]:
        measured = [(1.0, task.default_choices), *((t.ratio, t.choices) for t in task.trials)]
        gaussian_process = GaussianProcess(measured)
        scored = self._evolve(task, measured, gaussian_process)
        at_random = _AT_RANDOM if self._model.has_learned else _AT_RANDOM_AT_FIRST
        suggestions: list[Suggestion] = [*self._loans(task, measured)[:count]]
        self._lent[task].update(map(_frozen, filter(None, suggestions)))
        while len(suggestions) < count:
            if not scored or self.rng.random() < at_random:
                suggestions.append(None)
                continue
            # Pending candidates lower their neighbours' uncertainty, so a batch is diverse.
            deviations = gaussian_process.uncertainty(
                [each for _, each in scored], list(filter(None, suggestions))
            )
            lower_bounds = np.array([cost for cost, _ in scored]) - _EXPLORATION * deviations
            suggestions.append(scored.pop(lower_bounds.argmin())[1])
        return suggestions

    def _loans(self, task: Task, measured: _Scored) -> list[Choices]:
        seen = self._lent[task] | {_frozen(choices) for _, choices in measured}
        return _unseen(borrowed(task, self._winners), seen)

    def _evolve(self, task: Task, measured: _Scored, gaussian_process: GaussianProcess) -> _Scored:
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
            costs += own_share * (gaussian_process.predict(new) - costs)
            lower_bounds = costs - _EXPLORATION * gaussian_process.uncertainty(new)
            ranked = sorted(
                [*ranked, *zip(lower_bounds, costs, new, strict=True)], key=lambda r: r[0]
            )
            parents = [choices for *_, choices in ranked[:_SURVIVORS]]
        return [(cost, choices) for _, cost, choices in ranked[:_POPULATION]]

    def _child(self, task: Task, parents: Sequence[Choices]) -> Choices:
        # Tournament selection: parents are sorted, so the lower of two draws is the better.
        mother = parents[min(self.rng.randrange(len(parents)) for _ in range(2))]
        father = self.rng.choice(parents) if self.rng.random() < _CROSSOVER else mother
        child = {n: self.rng.choice([v, father.get(n, v)]) for n, v in mother.items()}
        free = [name for name in child if len(task.knobs[name]) > 1]
        for name in self.rng.sample(free, min(len(free), self.rng.choice(_MUTATIONS))):
            child[name] = self.rng.choice([o for o in task.knobs[name] if o != child[name]])
        return task.knob_predictor.nearest(child, self.rng)


def _frozen(choices: Choices) -> _Candidate:
    return frozenset(choices.items())


def _unseen(candidates: Iterable[Choices], seen: set[_Candidate]) -> list[Choices]:
    new = {_frozen(each): each for each in candidates if _frozen(each) not in seen}
    seen.update(new)
    return list(new.values())


SEARCHES = {"guided": GuidedSearch, "random": RandomSearch}
