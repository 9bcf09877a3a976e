"""Generators in a file, from a folder, on the command line and in C."""

import pickle
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from small import CONTEXT, VOCABULARY, llama, model_of, prompt, same_logits, tokenizer

import mlirpipe
from mlirpipe.cli.main import main
from mlirpipe.errors import InputError

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "generate.c"
HELLO = [{"role": "user", "content": "Hello"}]
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def alone(*words, **options):
    """Runs the command in a process that cannot import the compiler or the model's libraries."""
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, torch_mlir=None)\n"
        "from mlirpipe.cli.main import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, *map(str, words)]
    return subprocess.run(command, capture_output=True, check=False, timeout=120, **options)


def in_c(generator, folder):
    generator.export_library(folder)
    files = ["-I", folder, EXAMPLE, folder / "model.o", "-lpthread", "-lm", "-o", folder / "app"]
    subprocess.run(["cc", "-Wall", "-Werror", *files], check=True)

    def run(tokens):
        command = [folder / "app", folder / "model.weights", *map(str, tokens[0].tolist())]
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
        return list(map(int, done.stdout.split())), done.stderr

    return run


def test_a_saved_generator_chats_with_neither_torch_nor_transformers(tmp_path):
    model, generator = llama()
    generator.save(path := tmp_path / "llama.mlp")
    want = "".join(generator.chat(HELLO, max_new_tokens=30, do_sample=True, top_p=0.9, seed=4))
    flags = "--max-new-tokens", 30, "--top-p", 0.9, "--seed", 4
    done = alone("generate", path, *flags, input="\ufeffHello\r\n".encode())
    assert want and done.stdout.decode() == want + "\n", done.stderr
    loaded = mlirpipe.load(path)
    same_logits(model, loaded, prompt(5, 2), max_new_tokens=4)
    assert loaded.summary.to_dict() == generator.summary.to_dict()
    calls = [{each.name: each.calls for each in x.kernels} for x in (loaded, generator)]
    assert calls[0] == calls[1]
    same_logits(model, pickle.loads(pickle.dumps(loaded)), prompt(5), max_new_tokens=2)
    with pytest.raises(InputError, match="a loaded generator has no IR"):
        loaded.save(path, also_for="x86-64-v3")
    assert main(["run", str(path)]) == main(["generate", str(path), "--quantize", "int8"]) == 1


@needs_cc
def test_c_has_the_same_loop(tmp_path):
    model, generator = llama()
    run, tokens = in_c(generator, tmp_path), prompt(300)
    want = model.generate(tokens, max_new_tokens=32, repetition_penalty=1.25)
    assert run(tokens) == (want[0, 300:].tolist(), "")
    assert "embedding of 211 rows" in run(torch.tensor([[VOCABULARY]]))[1]
    new, complaint = run(prompt(CONTEXT))
    assert len(new) == 1 and "longer than the model's context" in complaint


@pytest.mark.slow
@needs_cc
def test_c_runs_an_encoder_decoder(tmp_path):
    model, tokens = model_of("t5"), prompt(11)
    want = model.generate(tokens, max_new_tokens=32, repetition_penalty=1.25)
    assert in_c(mlirpipe.compile_generator(model), tmp_path)(tokens) == (want[0, 1:].tolist(), "")


def test_a_folder_is_compiled_once(tmp_path, program_cache, capsys):
    model, generator = llama()
    for each in (model, tokenizer()):
        each.save_pretrained(folder := tmp_path / "llama")
    assert main(["compile", str(folder), "--generator", "-o", str(tmp_path / "llama.mlp")]) == 0
    want = "".join(generator.chat(HELLO, max_new_tokens=12))
    assert "".join(mlirpipe.load(tmp_path / "llama.mlp").chat(HELLO, max_new_tokens=12)) == want
    script = (
        "import sys, mlirpipe\n"
        f"print(*mlirpipe.compile_generator({str(folder)!r}).chat({HELLO}, max_new_tokens=12),"
        " 'torch' in sys.modules, sep='')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout.decode() == want + "False\n"


@pytest.mark.slow
def test_a_file_may_hold_two_levels_of_cpu(tmp_path):
    model = model_of("gpt2")
    mlirpipe.compile_generator(model, target="x86-64-v2").save(tmp_path / "a", also_for="x86-64-v3")
    loaded = mlirpipe.load(tmp_path / "a")
    assert len(loaded._saved.levels) == 2
    same_logits(model, loaded, prompt(5), max_new_tokens=4)
    assert loaded.profile().step.total.flops


@pytest.mark.slow
def test_the_step_is_tuned_for_the_kernels_that_a_compile_looks_up(tmp_path):
    model, generator = llama()
    report = mlirpipe.tune(generator, prompt(40), trials=6, database=tmp_path / "tuning.db")
    assert not report.all_failed
    keys = {kernel._use.source.key for kernel in generator.kernels}
    with sqlite3.connect(tmp_path / "tuning.db") as database:
        tried = {row[0].split()[0] for row in database.execute("SELECT kernel FROM trials")}
    assert tried & keys
    tuned = mlirpipe.compile_generator(model, database=tmp_path / "tuning.db")
    same_logits(model, tuned, prompt(40), max_new_tokens=3)
    with pytest.raises(InputError, match="tuned as it was compiled"):
        mlirpipe.tune(generator, quantize="int8")
    with pytest.raises(InputError, match="takes no tolerance"):
        mlirpipe.tune(generator, tolerance=0.1)
