"""`compiled.save` and `mlirpipe.load`."""

import collections
import dataclasses
import enum
import math
import os
import random
import subprocess
import sys

import pytest
import torch
from eager import assert_same
from saved_fixture import FOLDER, DecodingFixture, DynamicFixture, Fixture, inputs
from torch import nn

import mlirpipe
from mlirpipe.runtime.files import archive
from mlirpipe.runtime.files.encoding import Decoder, Encoder
from mlirpipe.runtime.torch.adapter import as_tensor

CPU_FILE, GPU_FILE = FOLDER / "v1-cpu.mlp", FOLDER / "v1-sm_80.mlp"
Pair = collections.namedtuple("Pair", "low high")


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class State:
    total: torch.Tensor


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.mlp"


def reloaded(compiled, path, **options):
    compiled.save(path)
    return mlirpipe.load(path, **options)


def rewritten(source, path, edit):
    contents, blocks, _ = archive.read_archive(source)
    edit(contents["programs"][0]["Program"]["instructions"]["tuple"])
    archive.write_archive(path, contents, blocks)
    return path


def first_plan(instructions):
    return next(item for item in instructions if "RunPlan" in item)["RunPlan"]["plan"]["Plan"]


@pytest.mark.parametrize("source", ["cpu fixture", "gpu fixture", "cpu", "sm_90", "saved twice"])
def test_a_loaded_program_does_what_the_model_does(source, path):
    args, kwargs = inputs()
    if source.endswith("fixture"):
        on_gpu = source.startswith("gpu")
        loaded = mlirpipe.load(GPU_FILE if on_gpu else CPU_FILE, emulate=on_gpu)
    elif source == "saved twice":
        loaded = reloaded(mlirpipe.load(CPU_FILE), path)
    else:
        compiled = mlirpipe.compile(Fixture(), args, kwargs, target=source)
        loaded = reloaded(compiled, path, emulate=source != "cpu")
        assert loaded.summary == compiled.summary
    model = Fixture().requires_grad_(False)
    for ids in (*args, torch.tensor([1, 1, 5])):
        assert_same(loaded(ids, **kwargs), model(ids, **kwargs))
    assert "aten.fft_rfft.default" in [record.op for record in loaded.summary.fallbacks]
    with pytest.raises(IndexError, match="table"):
        loaded(torch.tensor([0, 7, 0]), **kwargs)


@pytest.mark.parametrize("version", [2, 3])
def test_the_fixture_with_run_time_sizes(version):
    loaded, model = (
        mlirpipe.load(FOLDER / f"v{version}-cpu.mlp"),
        DynamicFixture().requires_grad_(False),
    )
    for ids in map(torch.tensor, ([3, 0, 6], [1], [0, 0], [2, 1, 0, 5, 4])):
        assert_same(loaded(ids, scale=0.5), model(ids, scale=0.5))
    with pytest.raises(mlirpipe.Error, match="s0 = 7"):
        loaded(torch.zeros(7, dtype=int), scale=0.5)


@pytest.mark.parametrize("version", [2, 3])
def test_the_fixture_that_names_functions_of_the_runtime(version):
    loaded, model = mlirpipe.load(FOLDER / f"v{version}-decoding.mlp"), DecodingFixture()
    for at in range(6):
        args, results = (torch.randn(1, 1, 1, 4), torch.tensor([at])), []
        for function in (loaded, model):
            torch.manual_seed(at)
            results.append(function(*args))
        assert_same(*results)


def test_loading_and_running_need_no_mlir():
    script = f"""
import sys
sys.modules["torch_mlir"] = None
import mlirpipe
from mlirpipe.cli.main import main
gpu = mlirpipe.load({str(GPU_FILE)!r}, emulate=True)
gpu(*gpu.example_inputs()[0], scale=0.5)
sys.exit(main(["run", {str(CPU_FILE)!r}, "--threads", "1"]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "float32[3, 4], float32[3, 3]" in printed


def test_every_compiled_shape_is_saved_with_one_copy_of_the_weights(path):
    model = nn.Linear(1024, 600).requires_grad_(False)
    first, second = torch.randn(13, 1024), torch.randn(1, 13, 1024)
    compiled = mlirpipe.compile(model, (first,))
    compiled(second)
    loaded = reloaded(compiled, path)
    assert all(torch.equal(loaded(x), compiled(x)) for x in (first, second))
    assert model.weight.nbytes < path.stat().st_size < 1.2 * model.weight.nbytes
    assert all(block.ctypes.data % 4096 == 0 for block in archive.read_archive(path).blocks)
    path.write_bytes(b"")
    assert torch.equal(loaded(first), compiled(first))


@pytest.mark.parametrize(
    "args, kwargs",
    [
        ((torch.tensor([1, 2]),), {"scale": 0.5}),
        ((torch.tensor([1, 2, 3]).int(),), {"scale": 0.5}),
        ((torch.tensor([1, 2, 3]),), {"scale": 0.25}),
        ((torch.tensor([1, 2, 3]),), {}),
    ],
)
def test_other_arguments_are_refused(args, kwargs):
    with pytest.raises(mlirpipe.Error, match=r"saved for \(int64\[3\], scale=0.5\), but called"):
        mlirpipe.load(CPU_FILE)(*args, **kwargs)


def test_classes_branches_and_changed_arguments_survive(path):
    def model(x, state, mode):
        state.total = state.total + x
        x.mul_(mode.value + 1)
        return Pair(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x.t()[1:])

    def call(function, x):
        args = x.clone(), State(torch.ones(2, 3)), Mode.FAST
        return function(*args), args

    compiled = mlirpipe.compile(model, (torch.ones(2, 3), State(torch.ones(2, 3)), Mode.FAST))
    loaded = reloaded(compiled, path)
    for x in (torch.rand(2, 3), -torch.rand(2, 3)):
        assert_same(call(loaded, x), call(model, x))
    with pytest.raises(mlirpipe.Error, match="strides"):
        call(loaded, torch.rand(3, 2).t())


def test_classes_that_cannot_be_imported_get_stand_ins(path):
    class Output(dict):
        pass

    Local = collections.namedtuple("Local", "value")

    def model(given):
        output = Output(first=given.value + 1, second=Local(given.value + 2))
        output.first = output["first"]
        return output

    x = torch.randn(3)
    loaded = reloaded(mlirpipe.compile(model, (Local(x),)), path)
    result = loaded(Local(x))
    assert type(result).__name__ == "Output"
    assert all(torch.equal(y, x + 1) for y in (result["first"], result.first, result[0]))
    assert torch.equal(loaded(result["second"]).first, x + 2 + 1)


def test_plain_values_and_views_round_trip():
    values = [None, True, 2**70, -0.0, -math.inf, math.nan, 1j, "é", b"\0\xff", b"", ..., Mode.FAST]
    values += [(1, [2]), {3: {4}}, slice(1, None), torch.bfloat16, torch.channels_last, State]
    base = torch.randn(4, 6)
    tensors = [base.t(), base[1:, ::2], base[0].expand(3, 6), base > 0, base[:0], base[2, 3]]
    tensors += [base.bfloat16(), torch.complex(base, base).conj()]
    encoder = Encoder()
    data = encoder.encode([values, tensors])
    same_values, same_tensors = Decoder(encoder.blocks, {}).decode(data)
    same_tensors = list(map(as_tensor, same_tensors))
    assert repr(same_values) == repr(values)
    torch.testing.assert_close(same_tensors, tensors, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("name", ["v1-cpu.mlp", "v3-cpu.mlp"])
def test_damage_anywhere_is_detected(name, path):
    whole, draw = (FOLDER / name).read_bytes(), random.Random(0)
    positions = [*range(40), *draw.sample(range(len(whole)), 300), len(whole) - 1]
    damaged = [whole + b"\0", *(whole[:position] for position in positions[:60])]
    for position in positions:
        damaged.append(bytearray(whole))
        damaged[-1][position] ^= 1 << draw.randrange(8)
    for contents in damaged:
        path.write_bytes(contents)
        with pytest.raises(mlirpipe.Error, match=r"\.mlp is.* damaged"):
            mlirpipe.load(path)


def test_a_newer_file_is_refused(path, monkeypatch):
    rewritten(CPU_FILE, path, lambda instructions: first_plan(instructions).update(streams=2))
    with pytest.raises(mlirpipe.Error, match="a newer mlirpipe"):
        mlirpipe.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        mlirpipe.load(CPU_FILE).save(path)
    with pytest.raises(mlirpipe.Error, match=r"newer format version \d+.*upgrade"):
        mlirpipe.load(path)


def test_the_wrong_machine_is_refused(path, monkeypatch):
    rewritten(CPU_FILE, path, lambda items: first_plan(items)["features"]["tuple"].append("sve"))
    with pytest.raises(mlirpipe.Error, match="a CPU with sve, which this one lacks"):
        mlirpipe.load(path)
    with pytest.raises(mlirpipe.Error, match="only GPU programs can be emulated"):
        mlirpipe.load(CPU_FILE, emulate=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(mlirpipe.Error, match=r"built for sm_80.*emulate=True"):
        mlirpipe.load(GPU_FILE)


def test_a_failed_save_changes_nothing(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"before")
    loaded = mlirpipe.load(CPU_FILE)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(mlirpipe.Error, match="No space left"):
        loaded.save(path)
    with pytest.raises(mlirpipe.Error, match="cannot save a program that takes or holds a range"):
        mlirpipe.compile(lambda x, _: x, (torch.ones(1), range(2))).save(path)
    assert path.read_bytes() == b"before"
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(mlirpipe.Error, match=r"cannot read .*absent.*No such file"):
        mlirpipe.load(path.parent / "absent")
