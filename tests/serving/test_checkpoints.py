"""A checkpoint is compiled with no second copy, and a later start finds it with no trace."""

import gc
import json
import os
import shutil
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from eager import assert_same
from torch import nn

import mlirpipe
from mlirpipe.cli.main import main
from mlirpipe.compiler import cache, source_cache
from mlirpipe.compiler.source_cache import compiled_once
from mlirpipe.errors import InputError
from mlirpipe.import_.checkpoint import Checkpoint
from mlirpipe.import_.graph.identity import bytes_of, content_keys
from mlirpipe.records.database import Database, Key, TuningRecord
from mlirpipe.runtime.files.pages import release

transformers = pytest.importorskip("transformers")

IDS = torch.tensor([[3, 1, 4, 1, 5]])


def bert(vocabulary=64):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=vocabulary, **sizes)
    return transformers.BertModel(config).eval()


@pytest.fixture
def folder(program_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LEAST_WEIGHT_BYTES", 4096)
    monkeypatch.delenv("MLIRPIPE_WEIGHT_CACHE_GIB", raising=False)
    bert().save_pretrained(tmp_path / "modèle")
    return tmp_path / "modèle"


def builds(folder, settings=(), meanwhile=lambda: None, **keywords):
    """Whether a start has to build. Either way it must get the same value."""
    calls, large = [], torch.arange(5000.0)

    def build():
        calls.append(meanwhile())
        return {"text": b"abc", "tensors": (large, large[:7] * 2)}

    found = compiled_once(Checkpoint(folder), settings, build, **keywords)
    assert found["text"] == b"abc"
    for stored, tensor in zip(found["tensors"], (large, large[:7] * 2), strict=True):
        assert np.array_equal(stored.memory, bytes_of(tensor))
    return bool(calls)


def overwrite_a_weight(folder):
    """In place, with the file's size and date kept."""
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(before.st_size - 40)
        file.write(torch.randn(1).numpy().tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@torch.no_grad()
def test_a_second_start_imports_no_torch_and_a_changed_checkpoint_is_compiled(folder, tmp_path):
    def check():
        eager = transformers.AutoModel.from_pretrained(folder)
        assert_same(list(mlirpipe.load(output)(IDS).values()), list(eager(IDS).values()))

    words = ["compile", f"hf:{folder}", "--shape", "1x5", "-o", str(output := tmp_path / "m.mlp")]
    assert main(words) == 0
    first = output.read_bytes()
    output.unlink()
    script = f"""if True:
        import sys
        from mlirpipe.cli.main import main
        assert main({words}) == 0 and not {{"torch", "transformers"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert output.read_bytes() == first
    check()
    overwrite_a_weight(folder)
    assert main(words) == 0 and output.read_bytes() != first
    check()


def test_all_that_a_result_depends_on_is_in_the_key(folder, tmp_path, monkeypatch):
    def replace_the_weights():
        bert().save_pretrained(tmp_path / "other")
        shutil.copystat(folder / "model.safetensors", tmp_path / "other/model.safetensors")
        (tmp_path / "other/model.safetensors").replace(folder / "model.safetensors")

    def tune():
        (database := Database()).create()
        key = Key("kernel", "cpu", "", 1, "")
        database.adopt([TuningRecord(key, "", "matmul_0", {}, "", 1.0, 1.0, True, 0.0)])

    (code := tmp_path / "modeling.py").touch()
    monkeypatch.setattr(Checkpoint, "code", lambda _: [str(code)])
    config = json.loads((folder / "config.json").read_text()) | {"hidden_act": "relu"}
    for change in (
        lambda: None,
        lambda: overwrite_a_weight(folder),
        replace_the_weights,
        lambda: (folder / "config.json").write_text(json.dumps(config)),
        lambda: (folder / "chat_template.jinja").write_text("{{ messages }}"),
        lambda: code.write_text("edited = True"),
        lambda: monkeypatch.setattr(source_cache, "_version", lambda _: "99"),
        lambda: monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.float64),
        tune,
        lambda: shutil.rmtree(tmp_path / "weights"),
    ):
        change()
        assert builds(folder) and not builds(folder)
    assert builds(folder, {"quantize": "int4"}) and builds(folder, target="x86-64-v3")
    (folder / "README.md").write_text("Notes")
    assert not builds(shutil.copytree(folder, tmp_path / "moved"))


def test_what_could_be_stale_is_not_kept(folder, monkeypatch):
    original = (folder / "model.safetensors").read_bytes()
    assert builds(folder, meanwhile=lambda: overwrite_a_weight(folder))
    changed = (folder / "model.safetensors").read_bytes()
    for data in (changed, original):
        (folder / "model.safetensors").write_bytes(data)
        assert builds(folder)
    assert all(builds(folder, pipeline=mlirpipe.Pipeline()) for _ in range(2))
    monkeypatch.setenv("MLIRPIPE_WEIGHT_CACHE_GIB", "0")
    assert all(builds(folder) for _ in range(2))


def test_a_later_start_repeats_the_warnings(folder):
    def warn():
        warnings.warn("mlirpipe: some sizes are left out", stacklevel=1)

    shown = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        assert builds(folder, meanwhile=warn) and not builds(folder)
    assert shown == ["mlirpipe: some sizes are left out"] * 2


def test_a_process_with_no_torch_leaves_the_compile_to_a_child(folder):
    script = f"""if True:
        import os, sys
        from mlirpipe.compiler.source_cache import Checkpoint, compiled_once
        from mlirpipe.errors import CompileError, InputError

        def start(settings, build):
            return compiled_once(Checkpoint({str(folder)!r}), settings, build)

        def refuse():
            raise CompileError(os.getpid())

        own = os.getpid()
        assert start(1, lambda: [os.getpid(), b"code"])[0] != own
        assert start(2, lambda: own if os.getpid() == own else os.abort()) == own
        try:
            start(3, refuse)
        except CompileError as error:
            assert int(str(error)) != own
            print("refused")
        os.environ["MLIRPIPE_WEIGHT_CACHE_GIB"] = "0"
        assert start(4, os.getpid) == own
    """
    assert subprocess.check_output([sys.executable, "-c", script]) == b"refused\n"


def test_what_is_no_checkpoint_is_named(tmp_path):
    with pytest.raises(InputError, match="there is no folder"):
        Checkpoint(tmp_path / "missing")
    with pytest.raises(InputError, match=r"it has no config\.json"):
        Checkpoint(f"hf:{tmp_path}")


def resident_bytes(tensor):
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        words = os.pread(table.fileno(), tensor.nbytes // 4096 * 8, tensor.data_ptr() // 4096 * 8)
    return 4096 * int((np.frombuffer(words, np.uint64) >> np.uint64(63)).sum())


@pytest.mark.parametrize("dtype", [None, torch.float64])
@torch.no_grad()
def test_weights_do_not_stay_resident_unless_they_were_written(program_cache, tmp_path, dtype):
    (original := bert(vocabulary=100_000)).save_pretrained(tmp_path / "large")
    model = Checkpoint(tmp_path / "large").load(dtype=dtype)
    table, expected = (each.embeddings.word_embeddings.weight for each in (model, original))
    assert torch.equal(table, expected.to(dtype)) and resident_bytes(table) > table.nbytes // 2
    content_keys([table])
    assert resident_bytes(table) == 0
    table[50_000] = expected[50_000] = 7
    release(bytes_of(table))
    assert torch.equal(table, expected.to(dtype))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(8, 24)
        self.register_buffer("total", torch.zeros(24))

    def forward(self, x):
        self.total += super().forward(x).sum(0)
        return self.total * 2


@torch.no_grad()
def test_a_standalone_program_lets_the_model_go():
    model, x = Counting(), torch.randn(3, 8)
    compiled = mlirpipe.compile(model, (x,))
    assert_same(compiled(x), model(x))
    alone, expected = compiled.standalone(), [model(x), model(x)]
    assert_same(compiled(x), expected[0])
    storage = weakref.ref(model.weight.untyped_storage())
    del model, compiled
    gc.collect()
    assert storage() is None
    assert_same([alone(x), alone(x)], expected)


def test_compile_takes_a_checkpoint_and_traces_it_once(folder, monkeypatch):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(folder)

    def inputs(*shape):
        return {"input_ids": torch.randint(64, shape), "return_dict": True}

    for _ in range(2):
        compiled = mlirpipe.compile(f"hf:{folder}", kwargs=inputs(2, 5), dynamic_shapes=False)
        with torch.no_grad():
            assert_same(compiled(**(given := inputs(2, 5))), model(**given))
        monkeypatch.setattr(Checkpoint, "load", None)
    with pytest.raises(TypeError, match="not callable"):
        mlirpipe.compile(
            f"hf:{folder}", kwargs=inputs(2, 5) | {"return_dict": False}, dynamic_shapes=False
        )
