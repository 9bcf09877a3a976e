"""Times engines in turns, so that the machine's drift falls on all of them alike."""

import multiprocessing
import operator
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

ERROR_LIMIT = 1e-4
_BURST_SECONDS, _LONG_CALL_SECONDS = 0.15, 0.5
_NAP_SECONDS, _MOST_NAPS = 0.02, 50

Times = dict[str, list[float]]
"""By engine, its time in each round."""


def largest_error(actual: Sequence, exact: Sequence[torch.Tensor]) -> float:
    """The largest relative L2 error of an output."""
    pairs = zip(map(torch.as_tensor, actual), exact, strict=True)
    return (
        torch.stack([(a.double() - e.double()).norm() / e.double().norm() for a, e in pairs])
        .max()
        .item()
    )


def check(
    name: str, actual: Sequence, exact: Sequence[torch.Tensor], limit: float = ERROR_LIMIT
) -> float:
    """The largest error. A wrong result ends the benchmark."""
    if not (error := largest_error(actual, exact)) <= limit:
        raise SystemExit(f"{name} is off by {error:.1e}")
    return error


def quartiles(times: Times, name: str, rival: str) -> str:
    """Of the ratios whose median is `speedup`."""
    low, _, high = statistics.quantiles(map(operator.truediv, times[rival], times[name]))
    return f"{low:.2f} to {high:.2f}"


def fastest_rival(times: Times, name: str, rivals: Iterable[str]) -> str:
    """The one over which the speed-up is lowest."""
    return min(rivals, key=lambda rival: speedup(times, name, rival))


def against_fastest(times: Times, name: str, rivals: Iterable[str]) -> str:
    """The speed-up over the fastest rival, with its quartiles."""
    rival = fastest_rival(times, name, rivals)
    spread = "" if rival == name or len(times[name]) < 2 else f" ({quartiles(times, name, rival)})"
    return f"{speedup(times, name, rival):.2f}x{spread}"


def interleave(runs: Mapping[str, Callable[[], object]], rounds: int) -> Times:
    times: Times = {name: [] for name in runs}
    for number in range(rounds):
        for name in in_turns(list(runs), number):
            times[name].append(_burst(runs[name]))
    return times


def in_turns(names: list[str], round_number: int) -> Iterator[str]:
    """Each round starts with another engine, and each engine with the cores to itself."""
    first = round_number % len(names)
    for name in names[first:] + names[:first]:
        _wait_for_idle_threads()
        yield name


def in_new_process(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def speedup(times: Times, name: str, rival: str) -> float:
    """The median over the rounds of the ratio within a round."""
    return statistics.median(r / t for r, t in zip(times[rival], times[name], strict=True))


def _wait_for_idle_threads() -> None:
    """Thread pools spin after a call, and would take a core from the next engine."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 5:
            return


def _burst(run: Callable[[], object]) -> float:
    """The first call wakes the threads and fills the caches, and counts only if it is long."""
    first = seconds_of(run)
    if first > _LONG_CALL_SECONDS:
        return first
    seconds: list[float] = []
    while sum(seconds) < _BURST_SECONDS:
        seconds.append(seconds_of(run))
    return statistics.median(seconds)


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
