"""Predicts a candidate's time, as the logarithm of its ratio to the default's.

A schedule's defaults are its analytic estimate of the optimum, so with nothing learned a candidate
is taken to be the slower the further it is from them. Boosted trees learn where that is wrong.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from mlirpipe.records.database import Trial
from mlirpipe.records.decisions import Choice, Choices

MOST_TRIALS = 3000
_FEWEST_TRIALS = 8
_DISTANCE = "distance from default"
_COST_OF_DISTANCE = 0.01
_WORST_RATIO = 2.0
"""Slower candidates, and failed ones, are clipped to this: their order does not matter."""
_TREES = 60
_PARAMETERS = {
    "objective": "regression",
    "learning_rate": 0.15,
    "num_leaves": 24,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "lambda_l2": 1.0,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


def candidate_features(choices: Choices, defaults: Choices) -> dict[str, float]:
    features = {_DISTANCE: 0.0}
    for name, value in choices.items():
        features[f"knob {name}"] = as_number(value)
        change = as_number(value) - as_number(defaults.get(name, value))
        features[f"change of {name}"] = change
        features[_DISTANCE] += min(abs(change), 1.0)
    return features


def changed_knobs(trial: Trial) -> Choices:
    """The knobs that `trial` did not leave at their defaults."""
    return {name: v for name, v in trial.choices.items() if trial.features.get(f"change of {name}")}


def as_number(value: Choice) -> float:
    if isinstance(value, str):
        return zlib.crc32(value.encode()) % 4096
    return math.copysign(math.log2(1 + abs(value)), value)


class CostModel:
    """One model serves all kernels, so that each starts from the trials of similar ones."""

    def __init__(self, trials: Sequence[Trial], seed: int) -> None:
        trials = trials[-MOST_TRIALS:]
        names = sorted({name for trial in trials for name in trial.features})
        self._columns = {name: column for column, name in enumerate(names)}
        self._trees: Any = None
        if len(trials) < _FEWEST_TRIALS:
            return
        # Loaded after torch, it finds torch's libgomp and needs no other.
        lightgbm = import_module("lightgbm")
        rows = [trial.features for trial in trials]
        ratios = np.array([min(trial.ratio, _WORST_RATIO) for trial in trials])
        data = lightgbm.Dataset(self._matrix(rows), np.log(ratios), init_score=_estimates(rows))
        self._trees = lightgbm.train(_PARAMETERS | {"seed": seed}, data, _TREES)

    @property
    def has_learned(self) -> bool:
        return self._trees is not None

    def predict(self, rows: Sequence[Mapping[str, float]]) -> np.ndarray:
        if not self.has_learned:
            return _estimates(rows)
        return _estimates(rows) + self._trees.predict(self._matrix(rows), num_threads=1)

    def _matrix(self, rows: Sequence[Mapping[str, float]]) -> np.ndarray:
        matrix = np.full((len(rows), len(self._columns)), np.nan)
        for position, row in enumerate(rows):
            known = [name for name in row if name in self._columns]
            matrix[position, [self._columns[name] for name in known]] = [row[n] for n in known]
        return matrix


def _estimates(rows: Sequence[Mapping[str, float]]) -> np.ndarray:
    return _COST_OF_DISTANCE * np.array([row.get(_DISTANCE, 0.0) for row in rows])
