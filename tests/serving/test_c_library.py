"""`export_library`, called from C."""

import copy
import io
import platform
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from eager import assert_near, tensors_in
from torch import nn

import mlirpipe
from mlirpipe.runtime.cpu.architectures import X86_64
from mlirpipe.runtime.cpu.image import DTYPES
from mlirpipe.runtime.cpu.native import language
from mlirpipe.runtime.cpu.native.c_host import Status
from mlirpipe.runtime.library import export as library

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
HERE = Path(__file__).parent
TENSOR = struct.Struct("<Qii8q")
CODES = {getattr(torch, name): code | bits << 8 for name, (code, bits) in DTYPES.items()}


class Failed(NamedTuple):
    status: Status
    message: str


class Program:
    """`caller.c`, linked with a model."""

    def __init__(self, compiled, folder, source=HERE / "caller.c", flags=(), compiler="cc"):
        compiled.export_library(folder)
        self.folder, self.path, self.weights = folder, folder / "caller", folder / "model.weights"
        files = ["-I", folder, source, folder / "model.o", "-lpthread", "-lm", "-o", self.path]
        subprocess.run(
            [compiler, "-Wall", "-Werror", "-Wl,--fatal-warnings", *flags, *files], check=True
        )

    def start(self, calls, threads=2, callers=1, resets=(), prefix=()):
        with open(self.folder / "calls", "wb") as file:
            for number, tensors in enumerate(calls):
                file.write(bytes([number in resets]))
                for tensor in tensors:
                    shape = [*tensor.shape, *[0] * (8 - tensor.ndim)]
                    file.write(TENSOR.pack(0, CODES[tensor.dtype], tensor.ndim, *shape))
                    file.write(_bytes_of(tensor.clone(memory_format=torch.contiguous_format)))
        files = self.weights, self.folder / "calls", self.folder / "results"
        command = [*prefix, self.path, *files, str(threads), str(callers)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    def run(self, calls, outputs, callers=1, **options):
        """For each call of each caller: the outputs and then the inputs, or a failure."""
        done = self.start(calls, callers=callers, **options)
        assert (done.returncode, done.stderr) == (0, "")
        files = [io.BytesIO((self.folder / f"results.{n}").read_bytes()) for n in range(callers)]
        return [_result(file, outputs + len(call)) for file in files for call in calls]


def _bytes_of(tensor):
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _result(file, count):
    if status := file.read(1)[0]:
        return Failed(Status(status), file.readline().decode())
    tensors = []
    for _ in range(count):
        _, code, rank, *shape = TENSOR.unpack(file.read(TENSOR.size))
        tensors.append(torch.empty(shape[:rank], dtype=next(d for d in CODES if CODES[d] == code)))
        file.readinto(_bytes_of(tensors[-1]))
    return tensors


def assert_same_bits(results, compiled, calls):
    for result, call in zip(results, copy.deepcopy(calls), strict=True):
        expected = [*tensors_in(compiled(*call)), *call]
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(50, 64), nn.Parameter(torch.randn(300, 64))
        self.layer = nn.TransformerEncoderLayer(64, 2, 96, 0.0, batch_first=True)

    def forward(self, ids):
        hidden = self.layer(self.table(ids) + self.places[: ids.shape[1]])
        return {"hidden": hidden, "first": hidden[:, 0], "narrow": hidden.mT.half()}


@pytest.fixture(scope="module")
def encoder():
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=300)},)
    model = Encoder().eval().requires_grad_(False)
    return model, mlirpipe.compile(model, (torch.randint(50, (3, 9)),), dynamic_shapes=sizes)


def some_ids():
    return [(torch.randint(50, shape),) for shape in ((2, 5), (3, 211), (5, 2), (2, 300))]


def test_run_time_sizes_give_pythons_bits_from_any_threads(encoder, tmp_path):
    (model, compiled), calls = encoder, some_ids()
    program = Program(compiled, tmp_path / "modèle 1")
    for threads, callers in ((1, 1), (3, 1), (2, 4)):
        results = program.run(calls, 3, threads=threads, callers=callers)
        assert_same_bits(results, compiled, calls * callers)
    assert_near(results[1][:2], tensors_in(model(*calls[1]))[:2])
    needed = subprocess.check_output(["nm", "-g", program.folder / "model.o"], text=True).split()
    assert not [name for name in needed if name.startswith(("GOMP", "omp", "Py", "mlirpipe"))]


def test_a_bad_call_gets_a_status_and_a_message(encoder, tmp_path):
    good = torch.randint(50, (2, 7))
    bad = [good + 50, torch.zeros(2, 301, dtype=int), good.int(), good[0], good[:0]]
    *failures, last = Program(encoder[1], tmp_path).run([(x,) for x in (*bad, good)], 3)
    assert [each.status for each in failures] == [Status.OUT_OF_RANGE] + [Status.BAD_INPUT] * 4
    assert "embedding of 50 rows" in failures[0].message
    assert "300" in failures[1].message and "int64[s0, s1]" in failures[2].message
    assert_same_bits([last], encoder[1], [(good,)])


def test_damaged_weights_and_the_wrong_cpu_are_refused(encoder, tmp_path, monkeypatch):
    program = Program(encoder[1], tmp_path)
    whole = program.weights.read_bytes()
    flipped = [
        whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in (0, 9001, len(whole) - 1)
    ]
    for contents in (b"", whole[:-4096], whole + b"\0", *flipped):
        program.weights.write_bytes(contents)
        assert program.start([]).returncode == Status.DAMAGED
    program.weights.unlink()
    assert program.start([]).returncode == Status.CANNOT_READ
    # No CPU sets bit 16 of this word.
    monkeypatch.setitem(X86_64.feature_bits[0], "sse3", 1 << 16)
    done = Program(encoder[1], tmp_path).start([])
    assert done.returncode == Status.WRONG_CPU and "needs a CPU with sse3" in done.stderr


class Decoder(nn.Module):
    """State, a size from a mask, a written input, a branch, a loop and a convolution's layout."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 2, 140, 8))
        self.register_buffer("calls", torch.zeros((), dtype=int))

    def forward(self, new, at, total):
        self.calls += 1
        self.keys.index_copy_(2, at, new)
        visible = torch.arange(140) <= at[:, None]
        mixed = nn.functional.scaled_dot_product_attention(new, self.keys, self.keys, visible)
        mixed = torch.cond(mixed.sum() > 0, torch.sin, torch.cos, (mixed,))
        _, mixed = torch.while_loop(
            lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), (at[0] * 1, mixed)
        )
        total += mixed.sum()
        return mixed[..., 1:], self.calls


def test_state_and_control_flow(tmp_path):
    calls = [(torch.randn(1, 2, 1, 8), torch.tensor([at]), torch.ones(2)) for at in range(5)]
    compiled, eager = mlirpipe.compile(Decoder(), calls[0], fallback=False), Decoder()
    too_far = calls[0][0], torch.tensor([140]), torch.ones(2)
    program = Program(compiled, tmp_path)
    results = program.run([*calls[:2], too_far, *calls[2:], *calls], 2, resets=[6])
    assert results.pop(2).status == Status.OUT_OF_RANGE
    assert_same_bits(results[:5], compiled, calls)
    torch.testing.assert_close(results[5:], results[:5], rtol=0, atol=0)
    for result, call in zip(results, calls, strict=False):
        torch.testing.assert_close(result, [*eager(*call), *call])


def test_the_example(encoder, tmp_path):
    model = encoder[0]
    compiled = mlirpipe.compile(model, (torch.randint(50, (1, 3)),))
    compiled.save(tmp_path / "encoder.mlp")
    example = HERE.parents[1] / "examples" / "c" / "embed.c"
    program = Program(mlirpipe.load(tmp_path / "encoder.mlp"), tmp_path, example)
    printed = subprocess.check_output([program.path, program.weights, "3", "1", "4"], text=True)
    expected = model(torch.tensor([[3, 1, 4]]))["hidden"][0, 0, :4]
    assert_near(torch.tensor(list(map(float, printed.split()))), expected)


def test_what_c_cannot_run_is_refused_by_name(tmp_path):
    x = torch.randn(3, 4)
    for compiled, reason in (
        (mlirpipe.compile(torch.special.i0e, (x,)), "would have to run aten.special_i0e"),
        (mlirpipe.compile(torch.exp, (x,), target="sm_80"), "only CPU programs"),
        (mlirpipe.compile(lambda x: x[1:], (x.t(),)), "row-major"),
        (mlirpipe.compile(lambda x: x.exp().view(3, 4, *[1] * 7), (x,)), "at most 8 dimensions"),
    ):
        with pytest.raises(mlirpipe.Error, match=reason):
            compiled.export_library(tmp_path)
    with pytest.raises(mlirpipe.Error, match="identifier"):
        compiled.export_library(tmp_path, name="a b")
    assert not list(tmp_path.iterdir())


def test_the_threads_are_clean_under_thread_sanitizer(encoder, tmp_path, monkeypatch):
    """The runtime's loads and stores are made to report themselves, as a compiler's would."""
    reported = {
        language.load: "call void @__tsan_read8(i64 {0})\n" + language.load.text,
        language.store: "call void @__tsan_write8(i64 {0})\n" + language.store.text,
        language.atomic_load: "{r} = call i64 @__tsan_atomic64_load(i64 {0}, i32 2)",
        language.atomic_add: "{r} = call i64 @__tsan_atomic64_fetch_add(i64 {0}, i64 {1}, i32 4)",
        language.atomic_swap: "{r} = call i64 @__tsan_atomic64_exchange(i64 {0}, i64 {1}, i32 4)",
    }
    names = ("read8", "write8", "atomic64_load", "atomic64_fetch_add", "atomic64_exchange")
    apply, translate = language._Function._apply, library.translation

    def translation(*arguments):
        unit = translate(*arguments)
        unit.imported.update(f"__tsan_{each}" for each in names)
        return unit

    def applying(self, primitive, *operands):
        return apply(self, language.Primitive(reported.get(primitive, primitive.text)), *operands)

    monkeypatch.setattr(language._Function, "_apply", applying)
    monkeypatch.setattr(library, "translation", translation)
    # The sanitizer needs memory at fixed addresses.
    options = {"threads": 3, "callers": 3, "prefix": ["setarch", platform.machine(), "-R"]}
    calls, program = some_ids(), Program(encoder[1], tmp_path, flags=["-fsanitize=thread"])
    assert_same_bits(program.run(calls, 3, **options), encoder[1], calls * 3)

    # Told that the counters are plain words, it does find a race.
    reported[language.atomic_add] = "call void @__tsan_write8(i64 {0})\n" + language.atomic_add.text
    program = Program(encoder[1], tmp_path, flags=["-fsanitize=thread"])
    assert "data race" in program.start(calls, **options).stderr
