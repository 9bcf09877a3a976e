"""A Gaussian process over one kernel's trials, which predicts a time and its uncertainty.

Boosted trees need hundreds of trials to tell which knobs matter, and give no uncertainty. A kernel
gets tens of trials.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from mlirpipe.records.decisions import Choices
from mlirpipe.tuning.search.cost_model import as_number

_MOST_TRIALS = 64
_WORST_LOSS = 0.4
"""Log times are clipped this far above the best, so that very slow outliers do not dominate."""
_LEAST_DEVIATION = 0.04
_NOISES = (0.05, 0.15, 0.4, 1.0)
"""The noise levels to try, as shares of the variance between candidates."""
_WEIGHTS = (0.01, 0.03, 0.1, 0.3, 1.0)
"""The inverse length scales to try for each knob."""
_USUAL_WEIGHT = 0.1
_ABSENT = -100.0
"""The value of a knob that a candidate does not have, which is far from every real one."""


class GaussianProcess:
    def __init__(self, measured: Sequence[tuple[float, Choices]]) -> None:
        """`measured` has each candidate with its time as a multiple of the default's."""
        ranked = sorted(measured, key=lambda pair: pair[0])
        kept = ranked[: _MOST_TRIALS // 2]
        kept += ranked[len(kept) :: max(1, math.ceil(len(ranked) / len(kept)) - 1)]
        self._names = sorted({name for _, choices in kept for name in choices})
        self._known = self._matrix([choices for _, choices in kept])
        costs = np.log([ratio for ratio, _ in kept])
        costs = np.minimum(costs, costs[0] + _WORST_LOSS)
        self._mean, self._deviation = costs.mean(), max(costs.std(), _LEAST_DEVIATION)
        self._costs = (costs - self._mean) / self._deviation
        self._weights, self._noise = self._fitted()
        self._inverse = np.linalg.inv(self._covariance(self._known))

    def predict(self, candidates: Sequence[Choices]) -> np.ndarray:
        """The logarithm of each one's ratio."""
        correlation = self._correlation(self._matrix(candidates), self._known)
        return self._mean + self._deviation * (correlation @ (self._inverse @ self._costs))

    def uncertainty(
        self, candidates: Sequence[Choices], pending: Sequence[Choices] = ()
    ) -> np.ndarray:
        """The standard deviation of each prediction, once `pending` have been tried too."""
        known = np.vstack([self._known, self._matrix(pending)])
        inverse = np.linalg.inv(self._covariance(known)) if pending else self._inverse
        correlation = self._correlation(self._matrix(candidates), known)
        explained = np.einsum("ij,jk,ik->i", correlation, inverse, correlation)
        return self._deviation * np.sqrt(np.maximum(1 - explained, 0))

    def _fitted(self) -> tuple[np.ndarray, float]:
        """The likeliest weights and noise, found one at a time."""
        differences = _differences(self._known, self._known)

        def negative_log_posterior(weights: np.ndarray, noise: float) -> float:
            covariance = np.exp(-differences @ weights) + noise * np.eye(len(self._known))
            fit = self._costs @ np.linalg.solve(covariance, self._costs)
            prior = np.square(np.log(weights / _USUAL_WEIGHT)).sum() / 2
            return fit + np.linalg.slogdet(covariance)[1] + prior

        weights = np.full(len(self._names), _USUAL_WEIGHT)
        noise = min(_NOISES, key=functools.partial(negative_log_posterior, weights))
        for knob in np.eye(len(weights), dtype=bool):
            others = (np.where(knob, each, weights) for each in _WEIGHTS)
            weights = min(others, key=functools.partial(negative_log_posterior, noise=noise))
        return weights, noise

    def _covariance(self, rows: np.ndarray) -> np.ndarray:
        return self._correlation(rows, rows) + self._noise * np.eye(len(rows))

    def _correlation(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.exp(-_differences(rows, others) @ self._weights)

    def _matrix(self, candidates: Sequence[Choices]) -> np.ndarray:
        rows = [
            [as_number(each[name]) if name in each else _ABSENT for name in self._names]
            for each in candidates
        ]
        return np.array(rows, dtype=float).reshape(len(candidates), len(self._names))


def _differences(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each pair's distance in each knob, from 0 to 1. Unequal values are at least 0.5 apart."""
    gaps = np.abs(rows[:, None] - others[None])
    return 0.5 * (gaps > 0) + 0.5 * (1 - np.exp(-gaps))
