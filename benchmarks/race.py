"""Races mlirpipe against eager PyTorch, Inductor, ONNX Runtime and OpenVINO on two threads.

    python benchmarks/race.py [RACE ...] [--models NAME ...] [--publish]

The races are `models`, `batch`, `unseen` (other models, with odd sizes), `families` (twenty
architectures), `avx2` (the same without AVX-512) and `live` (under torch.compile, with live
weights). Keep the machine quiet.

Times are medians over 11 rounds, or 5 for `batch` and the families. The speed-up is the median
ratio within a round, against the peer for which that is lowest. A race is run again, up to five
times, if that is more than 2% from the ratio of the medians, and the last run stands. The error is
mlirpipe's largest. `--publish` writes the table of `models`, and its chart of median times.

`avx2` limits the peers by the variables that it asks for. ONNX Runtime has no such setting, so it
is fair only on a CPU with nothing wider. On one with AVX-512, OpenVINO can crash when so limited,
so another process tries each model first.
"""

import functools
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import families
import models
import peers
import publishing
import timing
import torch
from models import Case
from peers import OURS
from timing import Times

_ATTEMPTS, _AGREEMENT = 5, 0.02


@dataclass(frozen=True)
class Race:
    names: Sequence[str]
    build: Callable[[str], Case]
    engines: Mapping[str, peers.Engine]
    """The last is the one that is judged."""
    rounds: int = 11


RACES = {
    "models": Race(models.NAMES, models.build, peers.FROZEN),
    "batch": Race(models.NAMES, functools.partial(models.build, batch=8), peers.FROZEN, rounds=5),
    "unseen": Race(models.UNSEEN, models.build_unseen, peers.FROZEN),
    "families": Race(families.NAMES, families.build, peers.WITH_FALLBACKS, rounds=5),
    "avx2": Race(families.NAMES, families.build, peers.ON_AVX2, rounds=5),
    "live": Race(models.NAMES, models.build, peers.LIVE),
}


def prepare(case: Case, race: Race, folder: Path) -> tuple[dict[str, peers.Run], float]:
    """Each engine that can run the model, its results checked, and the error of the last."""
    runs, exact, error = {}, case.model(*case.args), 0.0
    for name, engine in race.engines.items():
        try:
            runs[name] = engine(case, folder)
        except Exception as failure:
            if name == OURS:
                raise
            print(f"{name} cannot run {case.name}: {failure}", file=sys.stderr)
            continue
        error = timing.check(f"{name} on {case.name}", runs[name](), exact)
    return runs, error


def run_race(title: str, names: Sequence[str], folder: Path) -> tuple[publishing.Table, dict]:
    race, results, speedups = RACES[title], {}, []
    against = "Against the fastest peer"
    header = ["Model", *(f"{name}, ms" for name in race.engines), against, "Quartiles", "Error"]
    table = publishing.Table(title, header)
    for name in names:
        case = race.build(name)
        runs, error = prepare(case, race, folder)
        *rivals, judged = runs
        times = results[case.name] = steady_times(runs, race.rounds, rivals, judged)
        del runs
        rival = timing.fastest_rival(times, judged, rivals)
        speedups.append(timing.speedup(times, judged, rival))
        medians = [
            f"{1e3 * statistics.median(times[engine]):.1f}" if engine in times else "fails"
            for engine in race.engines
        ]
        ratios = f"{speedups[-1]:.2f}x", timing.quartiles(times, judged, rival)
        table.add([case.name, *medians, *ratios, f"{error:.0e}"])
    mean = f"**{statistics.geometric_mean(speedups):.2f}x**"
    table.add(["geometric mean", *[""] * len(race.engines), mean, "", ""])
    return table, results


def steady_times(
    runs: Mapping[str, peers.Run], rounds: int, rivals: Sequence[str], judged: str
) -> Times:
    """A race is run again if noise has parted its speed-up from the ratio of the times shown."""
    for _ in range(_ATTEMPTS):
        times = timing.interleave(runs, rounds)
        medians = {name: statistics.median(each) for name, each in times.items()}
        shown = min(medians[rival] for rival in rivals) / medians[judged]
        speedup = timing.speedup(times, judged, timing.fastest_rival(times, judged, rivals))
        if abs(shown / speedup - 1) <= _AGREEMENT:
            return times
    print(f"still noisy: {speedup:.2f}x by rounds, {shown:.2f}x by medians", file=sys.stderr)
    return times


def draw(results: Mapping[str, Times], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes, engines = figure.subplots(), list(peers.FROZEN)[1:]
    colours = ["#c9ced6", "#9aa3b0", "#667080", "#1f6fd6"]
    for place, (engine, colour) in enumerate(zip(engines, colours, strict=True)):
        heights = [timing.speedup(times, engine, "eager") for times in results.values()]
        offsets = [n + (place - 1.5) * 0.21 for n in range(len(results))]
        bars = axes.bar(offsets, heights, 0.2, label=engine, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("times as fast as eager")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(path, metadata={"Date": None})


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("races", nargs="*", default=["models", "batch"])
    parser.add_argument("--models", nargs="+", help="only these")
    parser.add_argument("--folder", type=Path, default=publishing.FOLDER)
    flags = parser.parse_args()
    if flags.publish and flags.models:
        parser.error("only whole races are published")
    if unknown := set(flags.races) - RACES.keys():
        parser.error(f"unknown race '{unknown.pop()}'")
    torch.set_num_threads(peers.THREADS)
    flags.folder.mkdir(parents=True, exist_ok=True)
    for title in flags.races:
        names = [name for name in RACES[title].names if name in (flags.models or [name])]
        table, results = run_race(title, names, flags.folder)
        if flags.publish and title == "models":
            table.publish()
            draw(results, publishing.DOCS / "speed.svg")


if __name__ == "__main__":
    main()
