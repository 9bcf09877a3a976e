"""Tunes each benchmark model from an empty database. `race.py tuned` then races the results.

python benchmarks/tune_models.py [--budget 300] [--models NAME ...] [--publish]
"""

import time
from pathlib import Path

import models
import peers
import publishing
import torch

import mlirpipe


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("--budget", type=float, default=300, help="seconds for each model")
    parser.add_argument("--models", nargs="+", default=models.NAMES)
    parser.add_argument("--folder", type=Path, default=publishing.FOLDER)
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    header = ["Model", "Kernels", "Seconds", "Trials", "Trials a second", "Schedules adopted"]
    table = publishing.Table("tuning", header)
    for name in flags.models:
        case = models.build(name)
        database = peers.tuning_database(case, flags.folder)
        database.unlink(missing_ok=True)
        start = time.monotonic()
        report = mlirpipe.tune(case.model, case.args, budget=flags.budget, database=database)
        seconds = time.monotonic() - start
        timed = report.trials - sum(len(task.failures) for task in report.tasks)
        adopted = sum(bool(task.choices) for task in report.tasks)
        table.add(
            [name, len(report.tasks), round(seconds), timed, f"{timed / seconds:.1f}", adopted]
        )
    if flags.publish:
        table.publish()


if __name__ == "__main__":
    main()
