"""Saved programs with NumPy's arrays, their mapped weights, and their levels of CPU."""

import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from eager import assert_near
from test_threads_and_forks import in_a_child
from torch import nn

import mlirpipe
from mlirpipe.runtime.cpu import architectures
from mlirpipe.runtime.files import archive, mapping

FIXTURES = Path(__file__).parents[1] / "report" / "fixtures"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(600, 700).requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, total):
        self.calls += 1
        y = self.layer(x).relu()
        total += self.calls
        return {"y": y, "first": y[:, 0], "x": x.t()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Model(), tmp_path_factory.mktemp("saved") / "model.mlp"
    sizes = {"x": {0: torch.export.Dim("rows", min=2)}, "total": None}
    example = (torch.randn(5, 600),), {"total": torch.zeros(2)}
    mlirpipe.compile(model, *example, dynamic_shapes=sizes).save(path)
    return model.layer, path


def without_torch(script):
    start = "import sys; sys.modules['torch'] = None\nimport os, numpy as np, mlirpipe\n"
    command = [sys.executable, "-c", start + textwrap.dedent(script)]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_arrays_threads_and_forks_with_no_torch(saved, tmp_path):
    x = torch.randn(90, 600)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=saved[0](x).relu().numpy())
    without_torch(f"""
        from concurrent.futures import ThreadPoolExecutor
        loaded = mlirpipe.load({str(saved[1])!r})
        data = dict(np.load({str(tmp_path / "data.npz")!r}))

        def call(rows):
            total = np.zeros(2, np.float32)
            result = loaded(data["x"][:rows], total=total)
            assert np.allclose(result["y"], data["y"][:rows], atol=1e-5)
            assert np.array_equal(result["first"], result["y"][:, 0])
            assert np.shares_memory(result["first"], result["y"])
            assert np.array_equal(result["x"], data["x"][:rows].T)
            return total[0]

        assert [call(90), call(2), call(33)] == [1, 2, 3]
        list(ThreadPoolExecutor(3).map(call, range(2, 90, 5)))
        if not (child := os.fork()):
            call(90)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        from mlirpipe.cli.main import main
        sys.exit(main(["run", {str(saved[1])!r}]))
    """)


def test_fallbacks_and_gpus_are_refused_by_name_with_no_torch():
    printed = without_torch(f"""
        for name in ("v1-cpu.mlp", "v1-sm_80.mlp"):
            try:
                mlirpipe.load(os.path.join({str(FIXTURES)!r}, name), emulate="sm" in name)
            except mlirpipe.Error as error:
                print(error)
    """)
    assert "needs PyTorch, which is not installed, for aten.fft_rfft" in printed
    assert "for its target sm_80" in printed


def test_arrays_and_tensors_share_one_state(saved):
    loaded, x, total = mlirpipe.load(saved[1]), torch.randn(4, 600), torch.zeros(2)
    by_torch = loaded(x, total=total)
    for _ in range(2):
        by_numpy = loaded(x.numpy(), total=total.numpy())
    assert isinstance(by_numpy["y"], np.ndarray) and np.array_equal(by_numpy["y"], by_torch["y"])
    pickle.loads(pickle.dumps(loaded))(x, total=total)
    assert total.tolist() == [10, 10]
    frozen = total.numpy().copy()
    frozen.flags.writeable = False
    for args, reason in (
        ((x.numpy(), frozen), "read-only"),
        ((x.numpy(), total), "all torch's"),
        ((x.double().numpy(), total.numpy()), "float64"),
    ):
        with pytest.raises(mlirpipe.Error, match=reason):
            loaded(args[0], total=args[1])


@pytest.mark.parametrize("function", [torch.exp, torch.special.i0e], ids=["native", "fallback"])
def test_arrays_in_any_layout(function, tmp_path):
    x = torch.randn(70, 90)
    mlirpipe.compile(function, (x,)).save(tmp_path / "model.mlp")
    loaded, array = mlirpipe.load(tmp_path / "model.mlp"), x.numpy()
    read_only = np.frombuffer(array.tobytes(), np.float32).reshape(x.shape)
    unaligned = np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1).reshape(x.shape)
    backwards, swapped = array[::-1].copy()[::-1], array.astype(">f4")
    for given in (array, np.asfortranarray(array), backwards, swapped, read_only, unaligned):
        assert_near(torch.from_numpy(loaded(given)), function(x))


def test_weights_are_the_files_own_pages(saved):
    loaded = mlirpipe.load(saved[1])
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "model.mlp" in line
    ]
    spans = [[int(edge, 16) for edge in line.split()[0].split("-")] for line in lines]
    for weight in (weight for plan in loaded._all[0].plans for weight in plan.weights):
        address = weight.memory.ctypes.data
        assert address % 4096 == 0 and any(start <= address < end for start, end in spans)


@pytest.mark.parametrize("how", ["rename", "delete", "overwrite", "cp", "in a child"])
def test_a_file_that_is_replaced_in_use_keeps_working(how, saved, tmp_path):
    path, other = Path(shutil.copy(saved[1], tmp_path)), tmp_path / "other"
    other.write_bytes(bytes(path.stat().st_size // 2))
    loaded, x = mlirpipe.load(path), torch.randn(3, 600)

    def replace_and_call():
        if how == "rename":
            other.replace(path)
        elif how == "delete":
            path.unlink()
        elif how == "cp":
            subprocess.run(["cp", other, path], check=True)
        else:
            path.write_bytes(b"")
        assert_near(loaded(x, total=torch.zeros(2))["y"], saved[0](x).relu())

    if how == "in a child":
        assert in_a_child(replace_and_call) == 0
    replace_and_call()


def test_with_no_lease_an_overwritten_file_is_refused(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(mapping.MappedFile, "_lease", lambda _: False)
    path, x = Path(shutil.copy(saved[1], tmp_path)), torch.randn(3, 600)
    for contents in (bytes(path.stat().st_size), b"short"):
        shutil.copy(saved[1], path)
        loaded = mlirpipe.load(path)
        os.utime(path, (0, 0))
        assert_near(loaded(x, total=torch.zeros(2))["y"], saved[0](x).relu())
        path.write_bytes(contents)
        for _ in range(2):
            with pytest.raises(mlirpipe.Error, match="overwritten while in use"):
                loaded(x, total=torch.zeros(2))


def test_the_checksum_is_xxh64():
    for length in (*range(70), 4099):
        block = np.random.default_rng(length).integers(256, size=length, dtype=np.uint8)
        assert archive.checksum(block) == xxhash.xxh64_intdigest(block)


def test_one_file_for_several_levels_of_cpu(tmp_path, monkeypatch):
    model, path, x = Model(), tmp_path / "model.mlp", torch.randn(5, 600)
    compiled = mlirpipe.compile(model, (x,), {"total": torch.zeros(2)}, target="x86-64-v2")
    compiled(x, total=torch.zeros(2))
    compiled.save(path, also_for=["x86-64-v3"])
    present = architectures.host_features()
    for lacking, calls in (("sve", 2), ("avx2", 3)):
        monkeypatch.setattr(
            architectures, "host_features", lambda name=lacking: {**present, name: False}
        )
        loaded, total = mlirpipe.load(path), torch.zeros(2)
        assert ("avx2" in loaded._all[0].plans[0].features) == (lacking != "avx2")
        assert_near(loaded(x, total=total)["y"], model.layer(x).relu())
        assert total[0] == calls
        loaded.save(path)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(mlirpipe.Error, match="built for x86_64, and this is aarch64"):
        mlirpipe.load(path)
