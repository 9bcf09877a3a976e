"""The least time that a machine needs for an event's flops and bytes."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirpipe.compiler import targets
from mlirpipe.report import text
from mlirpipe.report.events import Event
from mlirpipe.runtime.program import Program
from mlirpipe.schedule.target import Peaks
from mlirpipe.tuning.measuring.peaks import peaks_of


@dataclass(frozen=True)
class Roofline:
    hardware: str
    peaks: Peaks
    weights_stay_in_cache: bool

    def least_seconds(self, event: Event) -> float:
        return max(self.limits(event).values())

    def bound(self, events: Sequence[Event]) -> str | None:
        """The limit that sets most of the events' least time."""
        seconds = defaultdict[str, float](float)
        for limits in map(self.limits, events):
            tightest = max(limits, key=limits.__getitem__)
            seconds[tightest] += limits[tightest]
        return max(seconds, key=seconds.__getitem__) if any(seconds.values()) else None

    def limits(self, event: Event) -> dict[str, float]:
        """Only what cannot stay in the cache from one use to the next must come from memory."""
        activations = event.bytes - event.weight_bytes
        from_memory = 0 if self.weights_stay_in_cache else event.weight_bytes
        from_memory += activations if activations > self.peaks.cache_bytes else 0
        return {
            "compute": (event.flops or 0) / self._flop_rate(event),
            "memory": from_memory / self.peaks.bytes_per_second,
            "cache": event.bytes / self.peaks.cache_bytes_per_second,
        }

    def _flop_rate(self, event: Event) -> float:
        if event.plan is None:
            return self.peaks.flops_per_second
        return self.peaks.for_products_in(event.plan.kernels[event.name])

    def to_dict(self) -> dict[str, Any]:
        return {"hardware": self.hardware, **dataclasses.asdict(self.peaks)}

    def __str__(self) -> str:
        peaks = self.peaks
        rates = [text.amount(peaks.flops_per_second, "FLOP/s")]
        if peaks.half_flops_per_second != peaks.flops_per_second:
            rates.append(f"{text.amount(peaks.half_flops_per_second, 'FLOP/s')} on tensor cores")
        if peaks.int8_speedup > 1:
            rates[0] += f" (times {peaks.int8_speedup:g} in int8, by its instructions)"
        rates.append(f"{text.amount(peaks.bytes_per_second, 'B/s')} from memory")
        rates.append(f"{text.amount(peaks.cache_bytes_per_second, 'B/s')} from cache")
        basis = "measured" if peaks.measured else "data sheet"
        return f"{', '.join(rates)} ({basis}; {self.hardware})"


def roofline_of(program: Program, target_name: str, emulate: bool) -> Roofline:
    target = targets.resolve(target_name, emulate)
    peaks, hardware = peaks_of(target), target.hardware
    if target_name == "cpu":
        threads = torch.get_num_threads()
        hardware = f"{threads} thread{'s' * (threads != 1)} of {hardware}"
    weights = {id(weight): weight.nbytes for plan in program.plans for weight in plan.weights}
    return Roofline(hardware, peaks, sum(weights.values()) <= peaks.cache_bytes)
