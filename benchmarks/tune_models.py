"""Measures what tuning gains on five models that no default schedule was fitted to.

    python benchmarks/tune_models.py [--budget 300] [--models NAME ...]

Each is tuned from an empty database. It is then tuned for a tenth as long, from nothing and from a
copy of the next model's database. The results race the untuned model ten minutes or more later.

The budget includes importing and compiling the model. A shared host's FMA rate drifts, so the
roofline is given twice: with the best rate that the CPU has shown, as a profile has it, and scaled
by the rate just before each round. Neither allows for the products that Winograd spares.
"""

import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import families
import peers
import publishing
import timing
import torch
from models import Case

import mlirpipe
from mlirpipe.api.compiled import Compiled
from mlirpipe.compiler import targets
from mlirpipe.tuning.measuring import peaks

LATER_SECONDS, ROUNDS = 600, 41
UNTUNED, TUNED, BRIEF, HELPED = "untuned", "tuned", "brief", "helped"


def database(folder: Path, name: str, way: str) -> Path:
    return folder / f"{name}-{way}.db"


def roofline_shares(program: Compiled, case: Case) -> list[str]:
    """With the best FMA rate that this CPU has shown, and with the rate just before each round."""
    target, total = targets.resolve("cpu"), program.profile(*case.args).total
    least_seconds = total.seconds * total.roofline_share
    best_rate, shares = peaks.peaks_of(target).flops_per_second, []
    for _ in range(ROUNDS):
        rate = peaks._flop_rate(target, peers.THREADS)
        (seconds,) = timing.interleave({TUNED: partial(program, *case.args)}, 1)[TUNED]
        shares.append((least_seconds / seconds, least_seconds / seconds * best_rate / rate))
    return [f"{statistics.median(column):.0%}" for column in zip(*shares, strict=True)]


def race(case: Case, folder: Path) -> tuple[timing.Times, list[str]]:
    """The times of each way of tuning, and the shares of its roofline that the tuned model has."""
    programs = {
        way: mlirpipe.compile(case.model, case.args, database=database(folder, case.name, way))
        for way in (UNTUNED, TUNED, BRIEF, HELPED)
    }
    for way, program in programs.items():
        timing.check(f"{case.name}, {way}", program(*case.args), case.model(*case.args))
    runs = {way: partial(program, *case.args) for way, program in programs.items()}
    return timing.interleave(runs, ROUNDS), roofline_shares(programs[TUNED], case)


def measure(cases: list[Case], budget: float, folder: Path) -> None:
    def tune(case: Case, way: str, seconds: float) -> int:
        path = database(folder, case.name, way)
        return mlirpipe.tune(case.model, case.args, budget=seconds, database=path).trials

    trials = {case.name: (tune(case, TUNED, budget), time.monotonic()) for case in cases}
    for case, other in zip(cases, [*cases[1:], cases[0]], strict=True):
        shutil.copy(database(folder, other.name, TUNED), database(folder, case.name, HELPED))
        for way in (BRIEF, HELPED):
            tune(case, way, budget / 10)
    brief = f"{budget / 10:.0f} s"
    header = ["Model", "Untuned, ms", "Trials", f"Tuned for {budget:.0f} s", "Quartiles"]
    header += ["Of the best roofline", "Of the round's roofline"]
    header += [f"For {brief}", f"For {brief}, with another's database"]
    table, rows = publishing.Table("tuning", header), []
    for case in cases:
        count, finished = trials[case.name]
        time.sleep(max(0.0, finished + LATER_SECONDS - time.monotonic()))
        times, shares = race(case, folder)
        rows.append([timing.speedup(times, way, UNTUNED) for way in (TUNED, BRIEF, HELPED)])
        tuned, *others = (f"{gain:.3f}x" for gain in rows[-1])
        before = f"{1e3 * statistics.median(times[UNTUNED]):.1f}"
        spread = timing.quartiles(times, TUNED, UNTUNED)
        table.add([case.name, before, count, tuned, spread, *shares, *others])
    tuned, *others = (f"**{statistics.geometric_mean(c):.3f}x**" for c in zip(*rows, strict=True))
    table.add(["geometric mean", "", "", tuned, "", "", "", *others])


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--budget", type=float, default=300, help="seconds for each model")
    parser.add_argument("--models", nargs="+", choices=families.NAMES, default=families.HELD_OUT)
    flags = parser.parse_args()
    if len(set(flags.models)) < 2:
        parser.error("each model needs another, whose database it borrows")
    torch.set_num_threads(peers.THREADS)
    with tempfile.TemporaryDirectory() as folder:
        measure(list(map(families.build, flags.models)), flags.budget, Path(folder))


if __name__ == "__main__":
    main()
