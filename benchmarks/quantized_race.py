"""Races int8 BERT and ResNet-50 against the int8 of ONNX Runtime and OpenVINO.

    python benchmarks/quantized_race.py [--rounds N]

The peers run what ONNX Runtime's quantiser makes of the same model, with a scale for each channel:
static, in the QDQ format, and for BERT also dynamic. Each is compared with the fastest of all.

The input is 128 tokens, or one image of 224 by 224 pixels.
"""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import models
import peers
import publishing
import recipes
import timing
import torch
from peers import OURS

import mlirpipe

RECIPES = {"bert": ("int8", recipes.DYNAMIC), "resnet50": (recipes.PT2E,)}
PEERS = {"ONNX Runtime": peers.onnx_runtime_function, "OpenVINO": peers.openvino_function}
_ERROR_SLACK = 1.25
"""Ours may be so much further from f32 than eager is on the same recipe. Quantised activations
magnify rounding, so the two cannot be held close to each other."""


def quantized_onnx(case: models.Case, kind: str, calls: Sequence[tuple] = ()) -> Path:
    """A static form is calibrated on `calls`, or else on the case's own inputs."""
    import onnx
    from onnxruntime import quantization as ort

    path = publishing.FOLDER / f"{case.name}-int8-{kind}.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    model = onnx.load(peers.onnx_file(case, publishing.FOLDER))
    del model.graph.value_info[:]  # The quantiser transposes weights, and would trip over these.
    options = {"per_channel": True, "weight_type": ort.QuantType.QInt8}
    if kind == "dynamic":
        ort.quantize_dynamic(model, path, **options)
        return path

    class Reader(ort.CalibrationDataReader):
        feeds = iter([{model.graph.input[0].name: x.numpy()} for (x,) in calls or [case.args]])

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    # A transformer's norms and sums would not bear it.
    is_transformer = any(node.op_type == "Softmax" for node in model.graph.node)
    kinds = ["MatMul", "Gemm", "Conv"] if is_transformer else None
    options |= {"activation_type": ort.QuantType.QUInt8, "op_types_to_quantize": kinds}
    ort.quantize_static(model, path, Reader(), **options)
    return path


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=list(RECIPES))
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    header = ["Model", "Engine", "ms", "Against the fastest peer", "Error against f32"]
    table = publishing.Table("quantized race", header)
    for name in flags.models:
        case, runs = models.build(name), {}
        for kind in ("static", "dynamic") if name == "bert" else ("static",):
            for peer, load in PEERS.items():
                runs[f"{peer}, {kind}"] = partial(load(quantized_onnx(case, kind)), *case.args)
        rivals, exact = list(runs), case.model(*case.args)
        for recipe in RECIPES[name]:
            model = recipes.quantized(case.model, recipe, [case.args])
            compiled = mlirpipe.compile(model, case.args, fallback=False)
            engine = f"{OURS}, {recipe}"
            eager_error = timing.largest_error(model(*case.args), exact)
            timing.check(engine, compiled(*case.args), exact, _ERROR_SLACK * eager_error)
            runs[engine] = partial(compiled, *case.args)
        times = timing.interleave(runs, flags.rounds)
        for engine, run in runs.items():
            ratio = timing.against_fastest(times, engine, rivals)
            milliseconds = 1e3 * statistics.median(times[engine])
            error = timing.largest_error(run(), exact)
            table.add([name, engine, f"{milliseconds:.1f}", ratio, f"{error:.2f}"])


if __name__ == "__main__":
    main()
