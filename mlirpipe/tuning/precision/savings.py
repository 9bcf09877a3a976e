"""The time that each layer takes in each kind of precision."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mlirpipe.precisions import BF16, INT4, INT8, INT8_CHANNELS, INT8_COARSE, KINDS, NONE
from mlirpipe.schedule.target import Peaks
from mlirpipe.scopes import module_of
from mlirpipe.tuning.measuring.roofline import limits

_WEIGHT_BITS = {None: 32, BF16: 16, INT8: 8.5, INT8_CHANNELS: 8, INT4: 4.5}
_INPUT_BLOCKS_COST, _WEIGHT_BLOCKS_COST = 1.15, 1.08
"""By how much a scale for each block slows products of bytes, as measured with VNNI."""
_WIDENING_COST = 1.15
"""A rough factor by which bf16 slows products on a CPU that must widen each operand first."""
_PRODUCTS = ("matmul", "convolution", "attention")


class Work(NamedTuple):
    """One call of a kernel."""

    kernel: str
    scopes: tuple[str, ...]
    """The first does most of its work."""
    seconds: float
    flops: int
    bytes: int
    weight_bytes: int

    @property
    def is_product(self) -> bool:
        return self.kernel.startswith(_PRODUCTS)


def predicted_seconds(work: Work, kind: str, peaks: Peaks, model_bytes: int) -> float:
    """The time of a kernel of f32 in `kind`, if it stays as far from its roofline."""

    def cost(kind: str) -> float:
        weights, inputs = KINDS[kind]
        if not work.weight_bytes or work.kernel.startswith("attention"):
            weights, inputs = None, inputs and BF16
        rate = peaks.flops_per_second
        if inputs == BF16:
            rate = peaks.half_flops_per_second * peaks.bf16_speedup
            rate /= _WIDENING_COST if weights and rate == peaks.flops_per_second else 1
        elif inputs in (INT8, INT8_COARSE):
            rate = peaks.half_flops_per_second * max(2, peaks.int8_speedup)
            rate /= _INPUT_BLOCKS_COST if inputs == INT8 else 1
            rate /= _WEIGHT_BLOCKS_COST if weights != INT8_CHANNELS else 1
        narrow = int(work.weight_bytes * _WEIGHT_BITS[weights] / 32)
        moved = work.bytes - work.weight_bytes + narrow
        # Kernels overlap these only in part, so their sum ranks kinds better than the longest.
        return sum(limits(peaks, work.flops / rate, moved, narrow, model_bytes).values())

    return work.seconds * cost(kind) / cost(NONE) if work.is_product else work.seconds


def steadied(runs: Sequence[Sequence[Work]]) -> list[Work]:
    """The first run, each call with the median time of all its kernel's calls of that size."""
    samples = defaultdict(list)
    for work in (work for run in runs for work in run):
        samples[work.kernel, work.flops, work.bytes].append(work.seconds)
    medians = {key: statistics.median(seconds) for key, seconds in samples.items()}
    return [w._replace(seconds=medians[w.kernel, w.flops, w.bytes]) for w in runs[0]]


def by_layer(works: Sequence[Work], layers: Collection[str]) -> dict[str, float]:
    """Each layer's seconds. A kernel counts under the first layer that it holds ops of.

    So rounding a layer's inputs counts against that layer. Fused layers share a kernel's time.
    """
    seconds = dict.fromkeys(layers, 0.0)
    leading = {module_of(work.scopes[0]) for work in works if work.is_product and work.scopes}
    for work in works:
        held = [
            each for each in dict.fromkeys(map(module_of, work.scopes or [""])) if each in layers
        ]
        owners = held[:1] + [each for each in held[1:] if work.is_product and each not in leading]
        for owner in owners:
            seconds[owner] += work.seconds / len(owners)
    return seconds
