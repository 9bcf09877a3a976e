"""The engines that the benchmarks race. Each turns a case into a function of no arguments."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import timing
import torch
from models import Case

import mlirpipe

Run = Callable[[], Sequence]
Engine = Callable[[Case, Path], Run]
THREADS = 2
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
"""What limits eager, Inductor and OpenVINO. ONNX Runtime has no such setting."""

# Neither peer may report on its use. OpenVINO does without when it cannot import the package.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def eager(case: Case, _folder: Path) -> Run:
    return lambda: case.model(*case.args)


def inductor(case: Case, _folder: Path) -> Run:
    import torch._inductor.config

    torch.compiler.reset()
    compiled = torch.compile(case.model, dynamic=False)
    with torch._inductor.config.patch(freezing=True):
        compiled(*case.args)
    return lambda: compiled(*case.args)


def onnx_file(case: Case, folder: Path) -> Path:
    path = folder / f"{case.name}.onnx"
    if not path.exists():
        torch.onnx.export(case.model, case.args, path, verbose=False)
    return path


def onnx_runtime(case: Case, folder: Path) -> Run:
    return partial(onnx_runtime_function(onnx_file(case, folder)), *case.args)


def onnx_runtime_function(path: Path) -> Callable[..., Sequence]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *args: session.run(None, {n: a.numpy() for n, a in zip(names, args, strict=True)})


def openvino(case: Case, folder: Path) -> Run:
    import openvino

    try:
        function = openvino_function(onnx_file(case, folder))
    except RuntimeError:
        # It cannot read the loop that ONNX makes of an embedding bag, but has its own importer.
        converted = folder / f"{case.name}.xml"
        model = openvino.convert_model(torch.export.export(case.model, case.args))
        openvino.save_model(model, converted, compress_to_fp16=False)
        function = openvino_function(converted)
    return partial(function, *case.args)


def openvino_on_avx2(case: Case, folder: Path) -> Run:
    """Limited so, it crashes on some models. Another process takes that risk first."""
    timing.in_new_process(_try_openvino, onnx_file(case, folder), case.args)
    return openvino(case, folder)


def _try_openvino(path: Path, args: Sequence[torch.Tensor]) -> None:
    with contextlib.suppress(RuntimeError):
        openvino_function(path)(*args)


def openvino_default_precision() -> str:
    import openvino

    return openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()


def openvino_function(path: Path, in_f32: bool = True) -> Callable[..., Sequence]:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
        # Pinning would also pin this thread, and with it every other engine.
        "ENABLE_CPU_PINNING": False,
    }
    if in_f32:
        settings |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    infer = partial(request.infer, share_inputs=True, share_outputs=True)
    return lambda *args: infer([arg.numpy() for arg in args]).to_tuple()


def _compiled(case: Case, database: Path, fallback: bool = False, target: str = "cpu") -> Run:
    options = {"database": database, "fallback": fallback, "target": target}
    compiled = mlirpipe.compile(case.model, case.args, **options)
    return lambda: compiled(*case.args)


def ours(case: Case, folder: Path) -> Run:
    return _compiled(case, folder / "untuned.db")


def ours_on_avx2(case: Case, folder: Path) -> Run:
    if any(os.environ.get(name) != value for name, value in AVX2_ONLY.items()):
        settings = " ".join(map("=".join, AVX2_ONLY.items()))
        raise SystemExit(f"the peers must be limited too: set {settings}")
    return _compiled(case, folder / "untuned.db", fallback=True, target="x86-64-v3")


def live_inductor(case: Case, _folder: Path) -> Run:
    torch.compiler.reset()
    compiled = torch.compile(case.model, dynamic=False)
    return lambda: compiled(*case.args)


def live_ours(case: Case, folder: Path) -> Run:
    options = {"database": folder / "untuned.db", "fallback": False}
    compiled = torch.compile(case.model, backend="mlirpipe", dynamic=False, options=options)
    return lambda: compiled(*case.args)


OURS = "mlirpipe"
FROZEN: dict[str, Engine] = {
    "eager": eager,
    "Inductor": inductor,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    OURS: ours,
}
WITH_FALLBACKS = FROZEN | {OURS: lambda case, folder: _compiled(case, folder / "untuned.db", True)}
ON_AVX2 = FROZEN | {"OpenVINO": openvino_on_avx2, OURS: ours_on_avx2}
LIVE: dict[str, Engine] = {"Inductor": live_inductor, OURS: live_ours}
