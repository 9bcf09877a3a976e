"""Scopes and lines in object code and PTX, as binutils, gdb and perf read them."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from eager import assert_near
from torch import nn

import mlirpipe
from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu.assembler import assemble
from mlirpipe.runtime.gpu.emulator import EmulatedDriver
from mlirpipe.runtime.symbols import announcing

X = torch.randn(8, 32)
FIRST = """\
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.zebra, self.yak = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
    def forward(self, x):
        x = self.zebra(x)
        x = torch.tanh(x)
        x = self.yak(x)
        return torch.tanh(x)
"""
SECOND = "\n" * 200 + FIRST.replace("zebra", "émeu").replace("yak", "gnu")
RUN_SAVED = """\
import sys, numpy, mlirpipe
program = mlirpipe.load(sys.argv[1])
for _ in range(int(sys.argv[2])):
    program(numpy.ones((8, 32), "float32"))
"""


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"needs {tools}")


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def model_in(path, text):
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model().eval()


@pytest.fixture
def second(tmp_path):
    """Compiles a model whose one kernel another model has left in the cache."""

    def compiled(**options):
        first = mlirpipe.compile(model_in(tmp_path / "first.py", FIRST), (X,), **options)
        model = model_in(tmp_path / 'sécond "2".py', SECOND)
        later = mlirpipe.compile(model, (X,), **options)
        assert [k._built for k in later.kernels] == [k._built for k in first.kernels]
        assert_near(later(X), model(X))
        return later

    return compiled


@pytest.fixture
def requested(monkeypatch, tmp_path):
    monkeypatch.setenv("MLIRPIPE_DEBUG_INFO", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield
    announcing._perf_files.cache_clear()
    Path(f"/tmp/perf-{os.getpid()}.map").unlink(missing_ok=True)


def lines_by_symbol(compiled, folder):
    """Of an exported library, once it is linked."""
    compiled.export_library(folder)
    data = (folder / "model.o").read_bytes()
    assert not re.search(rb"zebra|yak|first\.py", data)
    linked = folder / "model.so"
    output("cc", "-shared", "-Wl,--fatal-warnings", folder / "model.o", "-o", linked)
    found = {}
    for start, size, name in re.findall(r"(\w+) (\w+) t (.*matmul.*)", output("nm", "-S", linked)):
        places = (f"{int(start, 16) + n:x}" for n in range(int(size, 16)))
        lines = output("addr2line", "-s", "-e", linked, input="\n".join(places))
        found[name] = {int(n) for n in re.findall(r'sécond "2"\.py:(\d+)', lines)}
    return found


@pytest.mark.parametrize(("target", "stage"), [("cpu", "asm"), ("sm_80", "ptx")])
def test_printed_code_has_the_models_lines(target, stage, second):
    (kernel,) = second(target=target, emulate=target != "cpu").kernels
    assert "!dbg" in kernel.ir("llvm") and "meu.matmul_0" in kernel.ir("llvm")
    text = kernel.ir(stage)
    assert {"207", "208"} == set(re.findall(r"\.loc\t\d+ ([1-9]\d*)", text))
    assert "first.py" not in text and "cond" in text


@needs("cc", "nm", "addr2line")
def test_a_library_shows_only_what_holds_for_all_who_share_a_kernel(second, tmp_path):
    assert lines_by_symbol(second(), tmp_path) == {"{émeu,gnu}.matmul_0": set()}


@needs("cc", "nm", "addr2line")
def test_on_request_a_library_has_each_layers_own_lines(second, requested, tmp_path):
    second().save(tmp_path / "saved.mlp")
    found = lines_by_symbol(mlirpipe.load(tmp_path / "saved.mlp"), tmp_path)
    assert found == {"émeu.matmul_0": {207, 208}, "gnu.matmul_0": {209, 210}}


@needs("cc", "nm", "addr2line")
def test_ops_that_the_cached_kernel_lacked_get_their_own_layers_line(requested, tmp_path):
    mlirpipe.compile(model_in(tmp_path / "first.py", FIRST), (X,))
    other_ops = SECOND.replace("torch.tanh(x)", "x.tanh_()")
    compiled = mlirpipe.compile(model_in(tmp_path / 'sécond "2".py', other_ops), (X,))
    found = lines_by_symbol(compiled, tmp_path)
    assert {207} <= found["émeu.matmul_0"] <= {207, 208}
    assert {209} <= found["gnu.matmul_0"] <= {209, 210}


@pytest.fixture
def loaded_ptx(monkeypatch):
    texts, load = [], EmulatedDriver.load

    def noting(driver, code, entries):
        assert list(assemble(code, "sm_80")) == entries
        texts.append(code.decode("ascii"))
        return load(driver, code, entries)

    monkeypatch.setattr(EmulatedDriver, "load", noting)
    return texts


def test_the_driver_gets_entries_named_by_scope(second, loaded_ptx):
    second(target="sm_80", emulate=True)
    (text,) = loaded_ptx
    assert ".entry _meu_gnu_matmul_0_launch0(" in text
    assert ".loc" not in text, "the two layers agree on no line"


def test_on_request_the_driver_gets_each_layers_own_lines(second, loaded_ptx, requested):
    second(target="sm_80", emulate=True)
    found = {
        re.search(r"\.entry (\w+)", text)[1]: set(re.findall(r"\.loc\t1 (\d+)", text))
        for text in loaded_ptx
    }
    assert found == {
        "_meu_matmul_0_launch0": {"207", "208"},
        "gnu_matmul_0_launch0": {"209", "210"},
    }
    assert all(r"s\303\251cond \0422\042.py" in text for text in loaded_ptx)


def test_the_perf_map_has_a_place_for_each_repeated_layer(requested):
    layers = (nn.Sequential(OrderedDict({"a\nb": nn.Linear(32, 32)})) for _ in range(4))
    model = nn.Sequential(OrderedDict(stack=nn.Sequential(*layers)))
    assert_near(mlirpipe.compile(model, (X,))(X), model(X))
    text = Path(f"/tmp/perf-{os.getpid()}.map").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^([0-9a-f]+) [0-9a-f]+ (stack\..*)$", text)
    assert [name for _, name in rows] == [f"stack.{n}.a?b.matmul_0" for n in range(4)]
    assert len(dict(rows)) == 4


def test_the_switch_must_be_0_or_1(monkeypatch):
    monkeypatch.setenv("MLIRPIPE_DEBUG_INFO", "perf")
    with pytest.raises(InputError, match="MLIRPIPE_DEBUG_INFO must be 0 or 1"):
        mlirpipe.compile(nn.Linear(32, 32), (X,))(X)


@pytest.mark.slow
@needs("gdb")
def test_gdb_stops_in_one_layer_at_its_line(second, requested, tmp_path):
    second().save(saved := tmp_path / "saved.mlp")
    steps = "set breakpoint pending on", "break gnu.matmul_0", "run"
    flags = (word for step in steps for word in ("-ex", step))
    program = sys.executable, "-c", RUN_SAVED, saved, "1"
    printed = output("gdb", "-nx", "-batch", *flags, "--args", *program)
    assert re.search(r"Breakpoint 1, .*gnu\.matmul_0 \(\) at .*\.py:209\n.*self\.gnu\(x\)", printed)


@pytest.mark.slow
@needs("perf")
def test_perf_names_each_layer_and_finds_its_lines(second, requested, tmp_path):
    second().save(saved := tmp_path / "saved.mlp")
    perf = "perf", "--buildid-dir", tmp_path
    record = *perf, "record", "-o", "perf.data", "-N", "-k", "1", "-e", "cpu-clock:u"
    if subprocess.run([*record, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("this user may not use perf")
    output(*record, sys.executable, "-c", RUN_SAVED, saved, "100000", cwd=tmp_path)
    report = output(*perf, "report", "-i", "perf.data", "--stdio", "-s", "symbol", cwd=tmp_path)
    assert "émeu.matmul_0" in report and "gnu.matmul_0" in report
    output(*perf, "inject", "--jit", "-i", "perf.data", "-o", "lines.data", cwd=tmp_path)
    listing = "annotate", "--stdio", "-l", "-i", "lines.data", "gnu.matmul_0"
    assert set(re.findall(r"\.py:(\d+)", output(*perf, *listing, cwd=tmp_path))) == {"209", "210"}
