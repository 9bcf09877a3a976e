"""Each layer's time and noise in each kind: first predicted, and then corrected by trials."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence

from mlirpipe.precisions import BF16, INT4, INT8, INT8_CHANNELS, INT8_COARSE, KINDS, NONE
from mlirpipe.schedule.target import Peaks
from mlirpipe.scopes import module_of, selects
from mlirpipe.tuning.precision import savings
from mlirpipe.tuning.precision.assignment import Assignment, Cost, Costs
from mlirpipe.tuning.precision.savings import Work
from mlirpipe.tuning.precision.sensitivity import Noise

_SAME_SPEED = 0.05
"""Predicted times that are closer than this do not tell which kind is faster."""
_FORM_NOISE = {None: 0, BF16: 1e-6, INT8: 5e-6, INT8_CHANNELS: 1e-5, INT8_COARSE: 1e-4, INT4: 1e-3}
"""Roughly what rounding one operand adds, for where gradients cannot be had."""


class Forecast:
    def __init__(
        self,
        works: Sequence[Work],
        measured: Noise,
        selected: Collection[str],
        pinned: Collection[str],
        peaks: Peaks,
    ) -> None:
        """`works` are of the model as it is. Patterns say which layers are open, and which not."""
        products = (module_of(next(iter(work.scopes), "")) for work in works if work.is_product)
        self.layers = [
            layer
            for layer in dict.fromkeys([*products, *measured])
            if selects(selected, [layer]) and not selects(pinned, [layer])
        ]
        typical = {kind: _typical_noise(measured, kind) for kind in KINDS}
        self._noise = {layer: measured.get(layer, typical) for layer in self.layers}
        self._seconds: dict[str, dict[str, float]] = {}
        self.whole: dict[str, Cost] = {}
        """What is predicted for the whole model in each kind."""
        nbytes = sum(work.weight_bytes for work in works)
        for kind in KINDS:
            times = [savings.predicted_seconds(work, kind, peaks, nbytes) for work in works]
            changed = [work._replace(seconds=t) for work, t in zip(works, times, strict=True)]
            self._seconds[kind] = savings.by_layer(changed, self._noise)
            self.whole[kind] = Cost(sum(times), sum(each[kind] for each in self._noise.values()))

    def promising_kinds(self) -> list[str]:
        """From `none` on, each is noisier and faster than the one before."""
        found = [NONE]
        for kind in sorted(KINDS, key=lambda kind: self.whole[kind].noise):
            if self.whole[kind].seconds < (1 - _SAME_SPEED) * self.whole[found[-1]].seconds:
                found.append(kind)
        return found

    def in_effect(self, layer: str, kind: str) -> str:
        """The kind that a layer really gets, as attention gets bf16 for int8."""
        noise = self._noise[layer]
        return next(k for k in KINDS if noise[k] == noise[kind]) if any(noise.values()) else kind

    def costs(
        self,
        kinds: Sequence[str],
        trials: Iterable[tuple[Assignment, Sequence[Work]]],
        errors: Mapping[str, float],
    ) -> Costs:
        """`errors` are the L2 errors of uniform kinds. An untried kind follows the nearest."""
        times: dict[str, dict[str, list[float]]] = {layer: {} for layer in self.layers}
        for chosen, works in trials:
            for layer, seconds in savings.by_layer(works, self._noise).items():
                times[layer].setdefault(self.in_effect(layer, chosen[layer]), []).append(seconds)

        def cost(layer: str, asked: str) -> Cost:
            kind = self.in_effect(layer, asked)
            near = self._nearest(kind, times[layer])
            own, others = (self._seconds[each][layer] for each in (kind, near))
            seconds = statistics.median(times[layer][near]) * (own / others if others else 1)
            return Cost(seconds, self._surprise(kind, errors) * self._noise[layer][kind])

        return {layer: {kind: cost(layer, kind) for kind in kinds} for layer in self.layers}

    def _nearest(self, kind: str, among: Collection[str]) -> str:
        gaps = {each: abs(self.whole[each].seconds - self.whole[kind].seconds) for each in among}
        return kind if kind in among else min(gaps, key=gaps.__getitem__)

    def _surprise(self, kind: str, errors: Mapping[str, float]) -> float:
        """The measured noise as a multiple of the predicted."""
        near = self._nearest(kind, errors)
        found, predicted = errors[near] ** 2 - errors[NONE] ** 2, self.whole[near].noise
        return found / predicted if predicted and 0 < found < math.inf else 1


def _typical_noise(measured: Noise, kind: str) -> float:
    """For a layer that no gradient was taken of."""
    if not measured:
        return sum(_FORM_NOISE[form] for form in KINDS[kind])
    return statistics.median(each[kind] for each in measured.values())
