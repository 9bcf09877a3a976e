"""Compares the tuner's search and its budget with their baselines, by replaying recorded trials.

    python benchmarks/search.py record [--threads 2]    # about an hour; it can be resumed
    python benchmarks/search.py

`record` tries 96 candidates of each kernel: 72 at random and 24 by guided search. A replay chooses
among those alone and is told their recorded times, so timing noise favours no side. Every search
proposes from the whole space, and gets the recorded candidate that is nearest.

The table has the trials that find 90% of the recording's gain: the median of five seeds, and their
range. Round robin replaces only the budget, and random search only the search. The number of trials
that a kernel gets at a time was fitted to these recordings, so they may flatter the tuner.
"""

import contextlib
import math
import pickle
import random
import runpy
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import models
import peers
import publishing
import torch

from mlirpipe.api.autotune import subject_of
from mlirpipe.compiler.variants import Options
from mlirpipe.records.database import OK, Database, Trial
from mlirpipe.records.decisions import Choices
from mlirpipe.tuning import session
from mlirpipe.tuning.measuring.bench import Timing
from mlirpipe.tuning.search import task as task_module
from mlirpipe.tuning.search.budget import BUILDS_EACH, Priority, by_headroom, in_turn, share_out
from mlirpipe.tuning.search.strategies import SEARCHES
from mlirpipe.tuning.search.task import WORTHWHILE, Task
from mlirpipe.tuning.workers.faults import Fault

MODELS, TARGETS = ("classifier", "electra", "convnext"), ("cpu", "sm_80")
RECORDED = {"random": 72, "guided": 96}
"""The trials that each kernel has had when that search ends."""
SEEDS, GOAL = 5, 0.9


def _model(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    if name in models.UNSEEN:
        case = models.build_unseen(name)
        return case.model, case.args
    return runpy.run_path(str(publishing.DOCS.parent / "examples/models.py"))[name]()


def record(name: str, target: str, stem: Path) -> None:
    subject, _ = subject_of(*_model(name), None, Options(target))
    database = Database(stem.with_suffix(".db")).create()
    for search, each in RECORDED.items():
        settings = session.Settings(None, search=search, seed=SEEDS)
        run = session._Session(subject, database, settings, time.monotonic())
        with contextlib.closing(run.workers):
            for task in run.tasks:
                while task.is_open and len(task.trials) < each:
                    run._try(run._propose({task: BUILDS_EACH}))
                # The best of many timings is partly luck, which a second timing does not share.
                if search == "guided" and not run.target.is_estimated:
                    run._try([(task, t.decisions) for t in task.trials if t.ratio < WORTHWHILE])
    for task in run.tasks:
        task.trials = list({trial.decisions: trial for trial in task.trials}.values())
        timed = [trial.default_seconds for trial in task.trials if trial.outcome == OK]
        task.default_seconds = statistics.median(timed or [task.workload.seconds])
    stem.with_suffix(".pickle").write_bytes(pickle.dumps(run.tasks))


class _Replayed(Task):
    """A task whose only candidates are the recorded ones."""

    def __init__(self, recorded: Task, rng: random.Random) -> None:
        super().__init__(recorded.use, recorded.key, recorded.workload, recorded.roofline)
        self.default_seconds, self.knobs = recorded.default_seconds, recorded.knobs
        self._untried = [(trial.choices, trial) for trial in recorded.trials]
        rng.shuffle(self._untried)  # Breaks the ties between equally near ones.
        self.knob_predictor = self  # The search asks it what a suggestion will turn into.
        if not self._untried:
            self.space.close(())

    def learn(self, trace: object) -> None:
        pass

    def nearest(self, suggestion: Choices, rng: random.Random) -> Choices:
        return max(self._untried, key=lambda pair: len(pair[0].items() & suggestion.items()))[0]

    def replay(self, suggestion: Choices | None, rng: random.Random) -> Trial:
        # A draw from the recording itself would hand random search what guided search has found.
        suggestion = suggestion or {name: rng.choice(each) for name, each in self.knobs.items()}
        choices = self.nearest(suggestion, rng)
        _, trial = self._untried.pop([each for each, _ in self._untried].index(choices))
        if not self._untried:
            self.space.close(())
        if trial.outcome != OK:
            return self.tell(trial.decisions, Fault(trial.outcome, trial.reason))
        seconds = self.default_seconds
        return self.tell(trial.decisions, Timing(trial.ratio * seconds, seconds))


def _saved(tasks: Sequence[Task]) -> float:
    """The seconds that the best trials save. As in tuning, a gain under 1% is not adopted."""
    gains = [(task, 1 - task.best_ratio) for task in tasks if task.best_ratio < WORTHWHILE]
    return sum(task.use.calls * task.default_seconds * gain for task, gain in gains)


def _progress(
    recorded: Sequence[Task], search: str, priority: Priority, seed: int, earlier: Sequence[Trial]
) -> Iterator[float]:
    """After each trial, the share that has been found of all that the recording could save."""
    searcher, whole = SEARCHES[search](seed), _saved(recorded)
    tasks, history = [_Replayed(task, searcher.rng) for task in recorded], list(earlier)
    searcher.rng.shuffle(tasks)
    while shares := share_out(tasks, 2 * BUILDS_EACH, priority):
        searcher.learn(history)
        for task, count in shares.items():
            for suggestion in searcher.suggestions(task, count):
                if not task.space.is_spent:
                    history.append(task.replay(suggestion, searcher.rng))
                    yield _saved(tasks) / whole


def trials_to_goal(
    recorded: Sequence[Task],
    search: str = "guided",
    priority: Priority = by_headroom,
    earlier: Sequence[Trial] = (),
    goal: float = GOAL,
) -> list[int]:
    """For each seed."""
    runs = (_progress(recorded, search, priority, seed, earlier) for seed in range(SEEDS))
    return [next(n for n, share in enumerate(run, 1) if share >= goal) for run in runs]


def compare(recordings: dict[tuple[str, str], list[Task]]) -> None:
    header = ["Tuner", "Round robin", "Random search", "With the other models' trials"]
    table = publishing.Table("replay", ["Model", "Target", "Gain", *header], is_timed=False)
    ratios = []
    for (name, target), tasks in recordings.items():
        others = [each for key, each in recordings.items() if key[1] == target and key[0] != name]
        earlier = [trial for each in others for task in each for trial in task.trials]
        ways = {}, {"priority": in_turn}, {"search": "random"}, {"earlier": earlier}
        counts = [trials_to_goal(tasks, **way) for way in ways]
        ratios.append([statistics.median(each) / statistics.median(counts[0]) for each in counts])
        seconds = sum(task.use.calls * task.default_seconds for task in tasks)
        cells = (f"{statistics.median(each):.0f} ({min(each)} to {max(each)})" for each in counts)
        table.add([name, target, f"{seconds / (seconds - _saved(tasks)):.3f}x", *cells])
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    table.add(["geometric mean of the ratios", "", "", *(f"**{mean:.2f}**" for mean in means)])


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("action", nargs="?", choices=["record", "replay"], default="replay")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--threads", type=int, default=peers.THREADS)
    parser.add_argument("--folder", type=Path, default=publishing.FOLDER / "trials")
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    task_module._NEAR = math.inf  # Every run must be able to reach every recorded trial.
    stems = {(m, t): flags.folder / f"{m}-{t}" for t in flags.targets for m in flags.models}
    if flags.action == "record":
        for (name, target), stem in stems.items():
            record(name, target, stem)
        return
    compare(
        {key: pickle.loads(stem.with_suffix(".pickle").read_bytes()) for key, stem in stems.items()}
    )


if __name__ == "__main__":
    main()
