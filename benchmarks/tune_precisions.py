"""Tunes five trained models' precisions within a tolerance, and races the result.

    python benchmarks/tune_precisions.py [tune] [race] [steering] [--models NAME ...] [--publish]

`tune` searches for at most five minutes, and keeps the result for the other parts. `race` times it
in turns with our f32, each uniform precision of 8 bits or more, and the peers in each of
theirs. `steering` counts the trials that a search needs which knows no layer's flops or time.

The error is that of the logits, or of BERT's last hidden state. The peers' int8 comes from ONNX
Runtime's quantiser. The search of `steering` has the sensitivities, but starts with every uniform
kind, since nothing tells it which are slow. Only the table of `race` is published.
"""

import json
import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import peers
import publishing
import timing
import torch
from models import Case
from precision_models import SUBJECTS, Subject
from quantized_race import quantized_onnx

import mlirpipe

TOLERANCE, BUDGET = 0.02, 300
PARTS = ("tune", "race", "steering")
UNIFORM = ["none", "bf16", "int8", "int8-channels", "int8-coarse"]
TUNED, F32 = "tuned", "none"
_AS_FAST = 0.98
"""A speed-up over the guided search's result that counts as having reached it."""
_BASELINE_TRIALS = 3
"""As a multiple of the guided search's."""


def _kept(name: str) -> Path:
    return publishing.FOLDER / f"{name}-precisions.json"


def _tuned(subject: Subject, **options: object) -> dict:
    database = publishing.FOLDER / "precisions.db"
    options |= {"tolerance": TOLERANCE, "database": database, "progress": True}
    report = mlirpipe.tune(subject.model, workload=subject.workload, **options)
    print(report, flush=True)
    return report.to_dict()


def _compiled(subject: Subject, precisions: dict[str, str] | str) -> Callable:
    return mlirpipe.compile(subject.model, subject.workload[0], quantize=precisions, fallback=False)


def _peers(name: str, subject: Subject) -> dict[str, Callable]:
    """Static int8 is calibrated on the workload. A form that a peer cannot take is left out."""
    case = Case(f"trained-{name}", subject.model, subject.workload[0])
    plain = peers.onnx_file(case, publishing.FOLDER)
    dynamic = partial(quantized_onnx, case, "dynamic")
    static = cache(partial(quantized_onnx, case, "static", subject.workload))
    loaders = {
        "ONNX Runtime, f32": partial(peers.onnx_runtime_function, plain),
        "ONNX Runtime, dynamic int8": lambda: peers.onnx_runtime_function(dynamic()),
        "ONNX Runtime, static int8": lambda: peers.onnx_runtime_function(static()),
        "OpenVINO, f32": partial(peers.openvino_function, plain),
        "OpenVINO, default": partial(peers.openvino_function, plain, in_f32=False),
        "OpenVINO, static int8": lambda: peers.openvino_function(static(), in_f32=False),
    }
    found = {}
    for engine, load in loaders.items():
        try:
            found[engine] = load()
        except Exception as error:
            print(f"{engine} cannot load {name}: {str(error)[:200]}")
    return found


def race(name: str, subject: Subject, kept: dict, rounds: int) -> tuple[list, list[float]]:
    """A row of the table, and its ratios."""
    ours = {kind: _compiled(subject, kind) for kind in UNIFORM}
    ours[TUNED], rivals = _compiled(subject, kept["precisions"]), _peers(name, subject)
    exact = [subject.model(*args) for args in subject.workload]

    def worst(engine: Callable, calls: list, wanted: list) -> float:
        return max(timing.largest_error(engine(*a), w) for a, w in zip(calls, wanted, strict=True))

    engines = ours | rivals
    errors = {label: worst(engine, subject.workload, exact) for label, engine in engines.items()}
    if not (errors[F32] <= timing.ERROR_LIMIT and errors[TUNED] <= TOLERANCE):
        raise SystemExit(f"{name} is off by {errors[F32]:.1e}, and tuned by {errors[TUNED]:.1e}")
    unseen = worst(ours[TUNED], subject.unseen, [subject.model(*args) for args in subject.unseen])
    runs = {label: partial(engine, *subject.workload[0]) for label, engine in engines.items()}
    times = timing.interleave(runs, rounds)
    for label in engines:
        milliseconds = 1e3 * statistics.median(times[label])
        print(f"  {name}, {label}: {milliseconds:.1f} ms, error {errors[label]:.2g}", flush=True)

    def fastest(labels: list[str], most_error: float) -> str:
        return timing.fastest_rival(times, TUNED, [x for x in labels if errors[x] <= most_error])

    kind = fastest(UNIFORM, TOLERANCE)
    rival = fastest(list(rivals), TOLERANCE)
    as_exact = fastest(list(ours), max(errors[rival], errors[F32]))
    pairs = (TUNED, F32), (TUNED, kind), (TUNED, rival), (as_exact, rival)
    ratios = [timing.speedup(times, *pair) for pair in pairs]
    row = [
        *(name, f"{kept['elapsed_seconds']:.0f}", f"{1e3 * statistics.median(times[TUNED]):.1f}"),
        f"{errors[TUNED]:.4f}, {unseen:.4f}",
        f"{ratios[0]:.2f}x",
        f"{ratios[1]:.2f}x `{kind}`",
        f"{ratios[2]:.2f}x {rival}, at {errors[rival]:.2g}",
        f"{ratios[3]:.2f}x",
    ]
    print(" ", *row, sep=" | ", flush=True)
    return row, ratios


def steering(name: str, subject: Subject, kept: dict, rounds: int) -> list:
    chosen, curve = kept["findings"]["chosen"], kept["findings"]["curve"]
    most = _BASELINE_TRIALS * curve.index(chosen)
    others = _tuned(subject, search="random", trials=most, budget=None)["findings"]["curve"]
    guided = partial(_compiled(subject, chosen["precisions"]), *subject.workload[0])
    for number, point in enumerate(others):
        if point["error"] is None or point["error"] > TOLERANCE:
            continue
        other = partial(_compiled(subject, point["precisions"]), *subject.workload[0])
        times = timing.interleave({"guided": guided, "other": other}, rounds)
        if timing.speedup(times, "other", "guided") >= _AS_FAST:
            return [name, curve.index(chosen), number]
    return [name, curve.index(chosen), f"over {len(others) - 1}"]


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    if unknown := set(parts := flags.parts or PARTS).difference(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}")
    torch.set_num_threads(peers.THREADS)
    publishing.FOLDER.mkdir(parents=True, exist_ok=True)
    raced, steered = [], []
    for name in flags.models:
        subject = SUBJECTS[name]()
        if "tune" in parts or not _kept(name).exists():
            _kept(name).write_text(json.dumps(_tuned(subject, budget=BUDGET)))
        kept = json.loads(_kept(name).read_text())
        raced += [race(name, subject, kept, flags.rounds)] if "race" in parts else []
        steered += [steering(name, subject, kept, flags.rounds)] if "steering" in parts else []
    if raced:
        against = ["Against f32", "Against the fastest uniform", "Against the fastest peer"]
        header = ["Model", "Tuned for, s", "ms", "Error: tuned on, unseen", *against]
        table = publishing.Table("precisions", [*header, "At no more than its error"])
        for row, _ in raced:
            table.add(row)
        means = map(statistics.geometric_mean, zip(*(ratios for _, ratios in raced), strict=True))
        table.add(["geometric mean", "", "", "", *(f"**{mean:.2f}x**" for mean in means)])
        if flags.publish:
            table.publish()
    if steered:
        table = publishing.Table("steering", ["Model", "Trials, guided", "Without flops"])
        for row in steered:
            table.add(row)


if __name__ == "__main__":
    main()
