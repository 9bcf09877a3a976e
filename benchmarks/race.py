"""Races mlirpipe against eager PyTorch, Inductor, ONNX Runtime and OpenVINO on two threads.

    python benchmarks/race.py [RACE ...] [--models NAME ...] [--publish]

The races are `models`, `batch`, `unseen` (other models, with odd sizes), `families` (twenty
architectures), `live` (under torch.compile, with live weights) and `tuned` (after
`tune_models.py`). Keep the machine quiet.
"""

import functools
import statistics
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
    "live": Race(models.NAMES, models.build, peers.LIVE),
    "tuned": Race(models.NAMES, models.build, peers.FROZEN | {peers.TUNED: peers.tuned}),
}


def prepare(case: Case, race: Race, folder: Path) -> tuple[dict[str, peers.Run], float]:
    """Each engine ready to run, its results checked, and the error of the last."""
    runs, exact, error = {}, case.model(*case.args), 0.0
    for name, engine in race.engines.items():
        runs[name] = engine(case, folder)
        error = timing.largest_error(runs[name](), exact)
        if not error <= timing.ERROR_LIMIT:
            raise SystemExit(f"{name} is off by {error:.1e} on {case.name}")
    return runs, error


def run_race(title: str, names: Sequence[str], folder: Path) -> tuple[publishing.Table, dict]:
    race, results, speedups = RACES[title], {}, []
    *others, judged = race.engines
    rivals = [name for name in others if name != OURS]
    header = ["Model", *(f"{name}, ms" for name in race.engines), "Against the fastest peer"]
    header += ["Against untuned"] * (OURS in others)
    table = publishing.Table(title, [*header, "Error"])
    for name in names:
        case = race.build(name)
        runs, error = prepare(case, race, folder)
        times = results[case.name] = timing.interleave(runs, race.rounds)
        del runs
        ratios = [min(timing.speedup(times, judged, rival) for rival in rivals)]
        ratios += [timing.speedup(times, judged, OURS)] if OURS in others else []
        speedups.append(ratios)
        medians = [f"{1e3 * statistics.median(each):.1f}" for each in times.values()]
        table.add([case.name, *medians, *(f"{ratio:.2f}x" for ratio in ratios), f"{error:.0e}"])
    means = [f"**{statistics.geometric_mean(each):.2f}x**" for each in zip(*speedups, strict=True)]
    table.add(["geometric mean", *[""] * len(race.engines), *means, ""])
    return table, results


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
        if flags.publish:
            table.publish()
        if flags.publish and title == "models":
            draw(results, publishing.DOCS / "speed.svg")


if __name__ == "__main__":
    main()
