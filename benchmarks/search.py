"""Compares the tuner's search, and its way of sharing out the budget, with their baselines.

    python benchmarks/search.py [search] [budget] [--from-lowest] [--publish]

`search` tunes each of ten kernels for 50 guided or 150 random trials, with five seeds. `budget`
tunes a whole model for equal times by headroom and by round robin. Every run starts from an empty
database. What the runs adopt is timed afresh, in turns, so a lucky timing wins nothing.

The default schedules leave little to find. With `--from-lowest` every knob starts at its lowest
option instead, as in a new schedule whose author knows no good values.
"""

import inspect
import itertools
import operator
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import models
import peers
import publishing
import torch
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.api.autotune import subject_of
from mlirpipe.compiler.records import recorded_kernels
from mlirpipe.compiler.variants import Options
from mlirpipe.cpu.schedules import cpu_schedule
from mlirpipe.records.database import Database
from mlirpipe.schedule.schedule import Knob, Schedule
from mlirpipe.tuning import session
from mlirpipe.tuning.measuring.subject import Kernels, LinkedModel, TunableModel
from mlirpipe.tuning.search import budget
from mlirpipe.tuning.session import Settings

SEEDS = range(5)
TRIALS = {"guided": 50, "random": 150}
BUDGET_MODEL, BUDGET_SECONDS, BUDGET_SEEDS = "mobilenet_v2", 45, range(3)
_RACE_SECONDS = 10


class _Run(NamedTuple):
    kernels: Kernels
    """Those that it adopted."""
    trials: int


class _Function(nn.Module):
    def __init__(self, function, *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*self.layers, *inputs)


def _channels_last(convolution: nn.Conv2d) -> nn.Module:
    return _Function(lambda f, x: f(x.permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1), convolution)


def _ten_kernels() -> dict[str, tuple[nn.Module, list[tuple[int, ...]]]]:
    gated = _Function(lambda f, g, x: F.silu(f(x)) * g(x), nn.Linear(192, 512), nn.Linear(192, 512))
    return {
        "linear with GELU": (nn.Sequential(nn.Linear(256, 1024), nn.GELU()), [(64, 256)]),
        "ragged linear": (nn.Linear(333, 211), [(101, 333)]),
        "few rows": (nn.Linear(1024, 1000), [(5, 1024)]),
        "gated MLP": (gated, [(50, 192)]),
        "matmul of inputs": (_Function(torch.mm), [(150, 300), (300, 250)]),
        "batch matmul": (_Function(lambda a, b: a @ b.mT), [(12, 70, 48)] * 2),
        "1x1 convolution": (_channels_last(nn.Conv2d(24, 144, 1)), [(1, 56, 56, 24)]),
        "3x3 convolution": (_channels_last(nn.Conv2d(48, 48, 3, padding=1)), [(1, 21, 21, 48)]),
        "strided 5x5": (_channels_last(nn.Conv2d(3, 40, 5, 2, 2)), [(1, 97, 97, 3)]),
        "attention": (_Function(F.scaled_dot_product_attention), [(1, 4, 100, 40)] * 3),
    }


@mlirpipe.register_schedule("lowest-options")
def _lowest_options(s: Schedule) -> None:
    def knob(name: str, options: Sequence[int], default: int | None = None) -> Knob:
        every = [*options] if default is None else [*options, default]
        return Schedule.knob(s, name, every, min(every))

    s.knob = knob
    inspect.unwrap(cpu_schedule)(s)


def _tuned(subject: TunableModel, settings: Settings) -> _Run:
    builder = subject.parts[0].outlined.builder
    with tempfile.TemporaryDirectory() as folder:
        database = Database(Path(folder) / "tuning.db").create()
        report = session.run(subject, builder.target, database, settings, time.monotonic())
        sources = [placed.use.source for placed in subject.kernels.values()]
        kernels = recorded_kernels(sources, builder, database.path)
    name = f"{settings.search}, {settings.priority.__name__}, seed {settings.seed}"
    found = f"{report.trials} trials in {report.elapsed_seconds:.0f} s, {len(kernels)} adopted"
    print(f"{name}: {found}", file=sys.stderr, flush=True)
    return _Run(kernels, report.trials)


def _speedups(
    subject: TunableModel, groups: Mapping[str, Sequence[_Run]]
) -> dict[str, list[float]]:
    """Of each run's model over the untuned one: the median over the rounds of a race."""
    untuned = LinkedModel(subject, {})
    lineups = {
        name: [LinkedModel(subject, run.kernels) for run in runs] for name, runs in groups.items()
    }
    order = [untuned, *itertools.chain(*lineups.values())]
    times: dict[LinkedModel, list[float]] = {linked: [] for linked in order}
    end = time.monotonic() + _RACE_SECONDS
    while time.monotonic() < end:
        random.shuffle(order)
        for linked in order:
            linked.time()
            times[linked].append(sum(linked.time().values()))

    def speedup(linked: LinkedModel) -> float:
        return statistics.median(map(operator.truediv, times[untuned], times[linked]))

    return {name: list(map(speedup, group)) for name, group in lineups.items()}


def compare_searches(title: str, options: Options) -> publishing.Table:
    header = [f"{search.capitalize()}, {trials} trials" for search, trials in TRIALS.items()]
    table, rows = publishing.Table(title, ["Kernel", *header, "Trials made"]), []
    for name, (model, shapes) in _ten_kernels().items():
        subject, _ = subject_of(model, tuple(map(torch.randn, shapes)), None, options)
        runs = {
            search: [_tuned(subject, Settings(None, trials, search, seed)) for seed in SEEDS]
            for search, trials in TRIALS.items()
        }
        rows.append(list(map(statistics.geometric_mean, _speedups(subject, runs).values())))
        made = (f"{statistics.mean(run.trials for run in each):.0f}" for each in runs.values())
        table.add([name, *(f"{gain:.3f}x" for gain in rows[-1]), " and ".join(made)])
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    table.add(["geometric mean", *(f"**{mean:.3f}x**" for mean in means), ""])
    return table


def compare_budgets(title: str, options: Options) -> publishing.Table:
    case = models.build(BUDGET_MODEL)
    subject, _ = subject_of(case.model, case.args, None, options)
    groups = {
        name: [
            _tuned(subject, Settings(BUDGET_SECONDS, seed=n, priority=how)) for n in BUDGET_SEEDS
        ]
        for name, how in (("by headroom", budget.by_headroom), ("round robin", budget.in_turn))
    }
    table = publishing.Table(title, ["Budget", *(f"Seed {n}" for n in BUDGET_SEEDS), "Mean"])
    for name, gains in _speedups(subject, groups).items():
        table.add([name, *(f"{gain:.3f}x" for gain in [*gains, statistics.geometric_mean(gains)])])
    return table


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("parts", nargs="*", default=["search", "budget"])
    parser.add_argument("--from-lowest", action="store_true", help="start from poor schedules")
    flags, options, suffix = parser.parse_args(), Options(), ""
    if flags.from_lowest:
        pipeline = mlirpipe.Pipeline.default("cpu")
        pipeline = pipeline.insert_before("mlirpipe-cpu-schedule", "lowest-options")
        options, suffix = Options(pipeline=pipeline), " from lowest"
    torch.set_num_threads(peers.THREADS)
    for part in flags.parts:
        torch.manual_seed(0)
        table = {"search": compare_searches, "budget": compare_budgets}[part](
            part + suffix, options
        )
        if flags.publish:
            table.publish()


if __name__ == "__main__":
    main()
