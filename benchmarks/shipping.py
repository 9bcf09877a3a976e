"""Times a shipped model from the start of its process, and what a call costs besides its kernels.

    python benchmarks/shipping.py [--publish]

It needs a C compiler. It also checks an int8 ResNet-50 from C against Python, bit for bit.
"""

import ctypes
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import models
import peers
import pretrained
import psutil
import publishing
import recipes
import timing
import torch
import transformers as hf

import mlirpipe
from mlirpipe.runtime.cpu.linker import object_code
from mlirpipe.runtime.cpu.native.python_calls import FINISH
from mlirpipe.runtime.program.arguments import Arguments

STARTS, ROUNDS = 9, 21
IDS = list(range(2000, 2016))
FROM_PYTHON = """
import sys
import {library}, mlirpipe
ids = {library}.asarray([list(map(int, sys.argv[2:]))])
print(*mlirpipe.load(sys.argv[1])(ids)[0][0, 0, :4].tolist(), flush=True)
assert ("torch" in sys.modules) == ("{library}" == "torch")
sys.stdin.read()
"""
_IDLE = "define i64 @entry(ptr %table) {{\n{}ret i64 0\n}}"
_STORE = (
    "%at = getelementptr ptr, ptr %table, i64 {}\n%to = load ptr, ptr %at\nstore i64 1, ptr %to\n"
)


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", ctypes.c_void_p), ("dtype", ctypes.c_int32), ("rank", ctypes.c_int32)),
        ("shape", ctypes.c_int64 * 8),
    )


def through_c(compiled, folder: Path, x: torch.Tensor) -> peers.Run:
    """A call of the exported library, on its own threads. It must give Python's bits."""
    compiled.export_library(folder)
    files = [folder / "model.o", "-lpthread", "-lm", "-o", folder / "model.so"]
    subprocess.run(["cc", "-shared", *files], check=True)
    library, model = ctypes.CDLL(str(folder / "model.so")), ctypes.c_void_p()
    assert not library.model_open(bytes(folder / "model.weights"), ctypes.byref(model), None)
    library.model_set_threads(model, peers.THREADS)
    expected = Arguments.of((compiled(x),), {}).tensors
    code = x.is_floating_point() * 2 | x.element_size() * 8 << 8
    given, outputs = Tensor(x.data_ptr(), code, x.dim(), (*x.shape,)), (Tensor * len(expected))()

    def run() -> None:
        library.model_free_outputs(outputs)
        assert not library.model_run(model, ctypes.byref(given), outputs, None)

    run()
    for output, tensor in zip(outputs, expected, strict=True):
        assert ctypes.string_at(output.data, tensor.nbytes) == tensor.contiguous().numpy().tobytes()
    return run


def first_result(command: list, expected: torch.Tensor) -> tuple[float, float, float]:
    """Seconds, peak bytes, and the bytes that are private while another such process runs."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"OMP_NUM_THREADS": str(peers.THREADS)}
    running, seconds = [], []
    for _ in range(2):
        start = time.perf_counter()
        running.append(subprocess.Popen([*command, *map(str, IDS)], **options))
        printed = running[-1].stdout.readline()
        seconds.append(time.perf_counter() - start)
        assert torch.equal(torch.tensor(list(map(float, printed.split()))), expected)
        time.sleep(0.05)
    status = Path(f"/proc/{running[0].pid}/status").read_text()
    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    private = psutil.Process(running[1].pid).memory_full_info().uss
    assert not any(each.communicate() and each.returncode for each in running)
    return seconds[0], peak, private


def shipped(folder: Path) -> publishing.Table:
    model, ids = pretrained.load(pretrained.MINILM), torch.randint(30000, (8, 64))
    compiled = mlirpipe.compile(model, (ids,), dynamic_shapes=True, fallback=False)
    timing.check("MiniLM", [compiled(ids)[0]], [model(ids)[0]])
    compiled.save(saved := folder / "model.mlp")
    runs = {"C": through_c(compiled, folder, ids), "torch": partial(compiled, ids)}
    loaded = mlirpipe.load(saved)
    times = timing.interleave(runs | {"mapped": partial(loaded, ids)}, ROUNDS)

    # The example, made to wait so that its memory can be read.
    example = (publishing.DOCS.parent / "examples" / "c" / "embed.c").read_text()
    waiting = 'printf("\\n"), fflush(stdout), getchar(), model_free_outputs('
    source = example.replace("%.9g\\n", "%.9g ").replace("model_free_outputs(", waiting)
    files = ["-I", folder, "-xc", "-", "-xnone", folder / "model.o", "-o", folder / "embed"]
    subprocess.run(["cc", "-O2", *files, "-lpthread", "-lm"], input=source.encode(), check=True)

    weights = (folder / "model.weights").stat().st_size
    header = ["From", "First result, ms", f"Peak, MB ({weights / 1e6:.0f} of weights)"]
    table = publishing.Table("shipping", [*header, "Second process, MB", "Call, against compile's"])
    python = FROM_PYTHON.format
    for name, command, run in (
        ("C", [folder / "embed", folder / "model.weights"], "C"),
        ("Python with NumPy", [sys.executable, "-c", python(library="numpy"), saved], None),
        ("Python with torch", [sys.executable, "-c", python(library="torch"), saved], "mapped"),
    ):
        expected = compiled(torch.tensor([IDS]))[0][0, 0, :4]
        starts = [first_result(command, expected) for _ in range(STARTS)]
        seconds, peak, private = map(statistics.median, zip(*starts, strict=True))
        ratio = timing.against_fastest(times, run, ["torch"]) if run else ""
        table.add(
            [name, f"{seconds * 1e3:.0f}", f"{peak / 1e6:.0f}", f"{private / 1e6:.0f}", ratio]
        )
    return table


def microseconds(calls: dict) -> dict[str, float]:
    rounds = [{n: timeit.timeit(call, number=500) for n, call in calls.items()} for _ in range(101)]
    return {name: statistics.median(each[name] for each in rounds) * 2000 for name in calls}


def decoding_step_without_kernels() -> dict[str, peers.Run]:
    """The whole call, and all the Python that it runs: for the thread count and the result."""
    model = pretrained.load(pretrained.SMOLLM)
    cache, ids = hf.StaticCache(model.config, max_cache_len=512), torch.tensor([[7]])
    model(pretrained.prompt(pretrained.SMOLLM, 16), past_key_values=cache)
    compiled = mlirpipe.compile(model, (ids,), {"past_key_values": cache}, fallback=False)
    variant, call = compiled._first, partial(compiled, ids, past_key_values=cache)
    assert not variant.program.summary.fallbacks and len(variant.program.plans) == 2
    # Each kernel is replaced by one that does nothing, or stores a valid count of visible keys.
    for plan in variant.program.plans:
        for step in plan.steps:
            place = len(step.reads) if step.writes and step.writes[0].nbytes == 8 else None
            code = _IDLE.format(_STORE.format(place) if place is not None else "")
            idle = dataclasses.replace(plan.kernels[step.kernel], code=object_code(code, 0))
            plan.kernels[step.kernel] = idle
    compiled._programs.clear()
    arguments, entry = Arguments.of((ids,), {"past_key_values": cache}), variant.entry()
    compiled._programs.add(compiled._key(arguments), entry, variant)
    finish, outputs = entry.native[FINISH], entry.run(arguments.tensors)
    return {
        "a decoding step, without its kernels": call,
        "the Python in that step": lambda: (
            entry.adapter.thread_count(),
            finish(outputs, arguments.mutables.copy()),
        ),
    }


def print_overheads() -> None:
    table = publishing.Table("overhead", ["Call", "Microseconds"])
    x = torch.randn(4, 8)
    tiny = mlirpipe.compile(lambda x: (x * 2 + 1).relu(), (x,))
    timing.check("the tiny function", [tiny(x)], [(x * 2 + 1).relu()])
    calls = {
        "`(x * 2 + 1).relu()` of 32 elements, compiled": lambda: tiny(x),
        "eager's `x * 2`": lambda: x * 2,
        "eager's `x.relu()`": lambda: x.relu(),
        **decoding_step_without_kernels(),
    }
    torch.set_num_threads(1)  # Waking threads is a cost of kernels.
    found = microseconds(calls)
    torch.set_num_threads(peers.THREADS)
    for name, value in found.items():
        table.add([name, f"{value:.2f}"])


@torch.no_grad()
def main() -> None:
    flags = publishing.command_line(__doc__).parse_args()
    torch.set_num_threads(peers.THREADS)
    with tempfile.TemporaryDirectory() as folder:
        table = shipped(Path(folder))
        print_overheads()
        case = models.build("resnet50")
        quantized = recipes.quantized(case.model, recipes.PT2E, [case.args])
        through_c(mlirpipe.compile(quantized, case.args), Path(folder, "resnet"), *case.args)
        print("An int8 ResNet-50 gives Python's bits from C.")
    if flags.publish:
        table.publish()


if __name__ == "__main__":
    main()
