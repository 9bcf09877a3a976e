"""Races `quantize="bf16"` against OpenVINO's default, which is bf16 where the CPU has it.

    python benchmarks/bf16_race.py [--models NAME ...] [--rounds N] [--target LEVEL]

The models are the six of race.py, or with `--models` any of its families too. Errors are against
eager in f32.
"""

import statistics
from functools import partial
from pathlib import Path

import families
import models
import peers
import publishing
import timing
import torch

import mlirpipe

RIVAL = "OpenVINO"
_ERROR_OVER_RIVAL = 1.5
"""How much larger than the rival's our error may be. Two orders of rounding differ by less."""


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--models", nargs="+", choices=[*models.NAMES, *families.NAMES])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--folder", type=Path, default=publishing.FOLDER)
    parser.add_argument("--target", default="cpu", help="x86-64-v4-amx, to use AMX")
    flags = parser.parse_args()
    if (default := peers.openvino_default_precision()) != "bf16":
        raise SystemExit(f"OpenVINO's default on this CPU is {default}, not bf16")
    torch.set_num_threads(peers.THREADS)
    flags.folder.mkdir(parents=True, exist_ok=True)
    header = ["Model", f"{RIVAL}, ms", f"{peers.OURS}, ms", "Speed-up", "Its error", "Our error"]
    table, speedups = publishing.Table("bf16 race", header), []
    for name in flags.models or models.NAMES:
        case = (models if name in models.NAMES else families).build(name)
        exact = case.model(*case.args)
        options = {"database": flags.folder / "untuned.db", "target": flags.target}
        rival = peers.openvino_function(peers.onnx_file(case, flags.folder), in_f32=False)
        ours = mlirpipe.compile(case.model, case.args, quantize="bf16", fallback=False, **options)
        runs = {RIVAL: partial(rival, *case.args), peers.OURS: partial(ours, *case.args)}
        errors = [timing.largest_error(runs[RIVAL](), exact)]
        errors.append(timing.check(name, runs[peers.OURS](), exact, _ERROR_OVER_RIVAL * errors[0]))
        times = timing.interleave(runs, flags.rounds)
        speedups.append(timing.speedup(times, peers.OURS, RIVAL))
        medians = (f"{1e3 * statistics.median(each):.1f}" for each in times.values())
        ratio = timing.against_fastest(times, peers.OURS, [RIVAL])
        table.add([name, *medians, ratio, *(f"{error:.1e}" for error in errors)])
    table.add(["geometric mean", "", "", f"**{statistics.geometric_mean(speedups):.2f}x**", "", ""])


if __name__ == "__main__":
    main()
