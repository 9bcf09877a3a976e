"""The `mlirpipe` command, called in this process."""

import json
import math
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import mlirpipe
from mlirpipe.cli.main import main
from mlirpipe.cpu.target import CpuTarget
from mlirpipe.report.agreement import relative_error

MODELS = '''
import torch
from torch import nn

class Block(nn.Module):
    """With `slip`, tracing sees another function than eager runs."""

    def __init__(self, slip=False):
        super().__init__()
        self.slip, self.dense, self.norm = slip, nn.Linear(6, 6), nn.LayerNorm(6)

    def forward(self, x):
        y = self.dense(x)
        return self.norm(y + x * (2 if self.slip and torch.compiler.is_exporting() else 1))

def good():
    print("a message from the model")
    return nn.Sequential(Block(), Block()).eval(), (torch.randn(5, 6),)

def slipped():
    return nn.Sequential(Block(), Block(slip=True), Block()).eval(), (torch.randn(5, 6),)

def spectrum():
    return lambda x, *, n: torch.fft.rfft(x, n), (torch.randn(8),), {"n": 4}

def branching():
    return lambda x: x if x.sum() > 0 else -x, (torch.randn(2),)

def out_of_range():
    return nn.Embedding(3, 2), (torch.tensor([3]),)

def bare():
    return Block()

def broken():
    raise KeyError("weights")
'''


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "réseau.py").write_text(MODELS, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("mlirpipe.cli.run._TIMING_SECONDS", 0)
    monkeypatch.setattr("mlirpipe.report.events._SECONDS", 0)


@pytest.fixture
def command(capsys):
    def call(line, status=0):
        assert main(shlex.split(line)) == status
        printed = capsys.readouterr()
        call.errors = printed.err
        return json.loads(printed.out) if "--json" in line else printed.out

    return call


def test_run_checks_and_times(command):
    printed = command("run réseau.py:good")
    assert all(part in printed for part in ("100% of the flops", "Matches eager", "x its speed"))
    assert "Inputs: (float32[5, 6])." in printed
    assert "Compiling...\n" in command.errors
    assert "\x1b" not in command.errors
    result = command("run réseau.py:good --json --check")
    assert result["matches"]
    assert result["relative_error"] < 1e-6
    assert result["speedup"] == result["eager_seconds"] / result["seconds"]
    assert result["check"] == {"kernel_calls": 4, "module_values": 0, "first_difference": None}


def test_run_in_the_emulator_shows_no_time(command):
    result = command("run réseau.py:good --target sm_80 --emulate --dtype float16 --check --json")
    assert (result["matches"], result["emulated"], result["target"]) == (True, True, "sm_80")
    assert "seconds" not in result


def test_run_with_keywords_and_a_fallback(command):
    result = command("run réseau.py:spectrum --json")
    assert result["matches"]
    assert result["summary"]["fallbacks"][0]["op"] == "aten.fft_rfft.default"
    command("run réseau.py:spectrum --no-fallback", status=1)
    assert "aten.fft_rfft.default" in command.errors


def test_check_names_the_module_that_was_traced_wrongly(command):
    assert "DIFFERS from eager" in command("run réseau.py:slipped", status=1)
    culprit = command("run réseau.py:slipped --check --json", status=1)["check"]["first_difference"]
    assert culprit["scope"] == "1"
    assert "passes to 1.norm" in culprit["compared"]


@pytest.mark.parametrize("model", ["réseau.py:good", "model.pt2"])
def test_check_names_the_kernel_that_was_miscompiled(model, command, monkeypatch, tmp_path):
    def faulty_generate(target, lowered):
        for op in mlirpipe.mlir.context.walk(lowered, "llvm.intr.sqrt"):
            op.results[0].replace_all_uses_with(op.operands[0])
        return generate(target, lowered)

    layers = {"first": torch.nn.Linear(6, 6), "norm": torch.nn.LayerNorm(6)}
    exported = torch.nn.Sequential(torch.nn.Sequential())
    exported[0]._modules.update(layers)
    torch.export.save(torch.export.export(exported, (torch.randn(5, 6),)), "model.pt2")
    generate = CpuTarget.generate
    monkeypatch.setattr(CpuTarget, "generate", faulty_generate)
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path))
    culprit = command(f"run {model} --check --json", status=1)["check"]["first_difference"]
    assert culprit["scope"] == "0.norm"
    assert "kernel norm_0" in culprit["compared"]
    assert "the first scope that differs is 0.norm" in command.errors


def test_compile_then_run_and_profile_the_saved_program(command):
    assert command("compile réseau.py:good -o net.mlp --json")["bytes"] > 0
    assert command("run net.mlp --json")["outputs"] == ["float32[5, 6]"]
    assert list(command("profile net.mlp --depth 1 --json")["by_scope"]) == ["0", "1"]
    command("run net.mlp --target sm_80", status=1)
    assert "built for cpu" in command.errors


def test_profile_writes_the_page_and_the_trace(command):
    assert "1.dense" in command("profile réseau.py:good --html page.html --trace trace.json")
    assert "self.dense(x)" in Path("page.html").read_text()
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


def test_import_keeps_locations_through_mlirpipe_opt(command):
    text = command("import réseau.py:good --shape 7x6")
    opt = Path(sysconfig.get_path("scripts")) / "mlirpipe-opt"
    flags = ["--mlirpipe-count-flops", "--mlir-print-debuginfo"]
    printed = subprocess.check_output([opt, *flags], input=text, text=True)
    assert all(part in printed for part in ('"1.dense"', "tensor<7x6xf32>", "mlirpipe.flops"))
    assert command("import réseau.py:good --shape 7x6 -o net.mlir") == ""
    assert Path("net.mlir").read_text() == text


def test_a_hugging_face_model_gets_inputs_of_its_kind(command):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 11}
    config = transformers.BertConfig(num_hidden_layers=1, max_position_embeddings=20, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained("tiny")
    assert "tensor<1x20xi64>" in command("import hf:./tiny")
    assert command("run hf:./tiny --shape 2,5 --no-fallback --json")["matches"]
    command("run hf:./tiny --shape 5", status=1)
    assert "takes input_ids with 2 sizes, such as 1x20" in command.errors


@pytest.mark.parametrize(
    "line, cause",
    [
        ("run absent.pt2", "there is no file absent.pt2"),
        ("run absent.py:build", "there is no file absent.py"),
        ("run absent.mlp", "cannot read absent.mlp: No such file"),
        ("run junk.pt2", "junk.pt2 is damaged"),
        ("run junk.mlp", "junk.mlp is not a saved mlirpipe program"),
        ("run junk.mlp --shape 1x2", "--shape applies to compiling"),
        ("import junk.mlp", "needs the model"),
        ("run resnet", "MODEL is model.pt2, file.py:function, hf:NAME or model.mlir"),
        ("run réseau.py", "as in réseau.py:build"),
        ("run réseau.py:absent", "has no function 'absent'"),
        ("run réseau.py:bare", "must return (model, args)"),
        ("run réseau.py:broken", "réseau.py:36: KeyError: 'weights'"),
        ("run réseau.py:branching", "branches on data"),
        ("run réseau.py:out_of_range", "out of range"),
        ("run réseau.py:good --shape 5x7", "could not capture"),
        ("run réseau.py:good --target tpu", "unknown target 'tpu'"),
        ("run réseau.py:good --emulate", "needs a GPU target"),
        ("import réseau.py:good -o absent/net.mlir", "cannot write absent/net.mlir"),
        ("compile réseau.py:good -o absent/net.mlp", "there is no folder absent"),
    ],
)
def test_a_failure_is_one_line_that_names_its_cause(line, cause, command):
    for name in ("junk.pt2", "junk.mlp"):
        Path(name).write_text("junk")
    assert command(line, status=1) == ""
    last = command.errors.splitlines()[-1]
    assert last.startswith("mlirpipe: error: ")
    assert cause in last


@pytest.mark.parametrize(
    "actual, expected, error",
    [
        ([3.0, 4.5, math.nan, -math.inf], [3.0, 4.0, math.nan, -math.inf], 0.1),
        ([3e300, 4.5e300], [3e300, 4e300], 0.1),
        ([1.0, math.nan], [1.0, 2.0], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([1e-9], [0.0], math.inf),
        ([1.0], [[1.0]], math.inf),
        ([], [], 0),
    ],
)
def test_no_difference_hides_in_the_relative_error(actual, expected, error):
    tensors = (torch.tensor(values, dtype=torch.float64) for values in (actual, expected))
    assert relative_error(*tensors) == pytest.approx(error)


@pytest.mark.slow
def test_run_opens_the_export_of_a_transformers_model():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 11}
    model = BertModel(BertConfig(num_hidden_layers=0, use_cache=False, **sizes)).eval()
    torch.export.save(torch.export.export(model, (torch.tensor([[1, 5, 2]]),)), "bert.pt2")
    # In a process of its own, where nothing has registered the class of its output.
    line = [sys.executable, "-m", "mlirpipe.cli.main", "run", "bert.pt2", "--json"]
    assert json.loads(subprocess.check_output(line))["matches"]


def test_a_package_may_call_its_programs_anything(command):
    from torch.export.pt2_archive._package import package_pt2

    x = torch.randn(3)
    programs = {
        "encoder": torch.export.export(torch.nn.Tanh(), (x,)),
        "decoder": torch.export.export(torch.nn.Linear(3, 2), (x,)),
    }
    package_pt2("one.pt2", exported_programs={"encoder": programs["encoder"]})
    package_pt2("two.pt2", exported_programs=programs)
    assert command("run one.pt2 --json")["matches"]
    assert "linalg.matmul" in command("import two.pt2:decoder")
    command("run two.pt2", status=1)
    assert "encoder" in command.errors and "two.pt2:NAME" in command.errors


def test_a_cause_of_several_lines_is_shown_whole(command):
    Path("wordy.py").write_text('def build():\n    raise ValueError("it has\\n  two lines")\n')
    command("run wordy.py:build", status=1)
    assert "ValueError: it has two lines\n" in command.errors


PLUGIN = """
import mlirpipe
from mlirpipe.mlir.context import walk

@mlirpipe.register_pass
def look(module):
    marks = ["mlirpipe.exact" in function.attributes for function in walk(module, "func.func")]
    print("looked, and exact is", any(marks))

@mlirpipe.register_pass
def swap(module):
    for op in walk(module, "arith.subf"):
        op.operands[0], op.operands[1] = op.operands[1], op.operands[0]
"""


def with_pass(name):
    Path("my_passes.py").write_text(PLUGIN)
    sys.modules.pop("my_passes", None)
    return f"--load-pass-plugin my_passes.py --pass-pipeline builtin.module({name},mlirpipe-to-cpu)"


@pytest.mark.parametrize("line", ["run", "profile", "compile -o model.mlp", "tune --trials 0"])
def test_a_plugins_pass_runs_in_each_command(line, command):
    command(f"{line} réseau.py:good {with_pass('look')}")
    assert "looked, and exact is False" in command.errors


@pytest.mark.parametrize("line", ["run", "tune --trials 0"])
def test_exact_reaches_the_passes(line, command):
    command(f"{line} réseau.py:good --exact {with_pass('look')}")
    assert "looked, and exact is True" in command.errors
    assert "mlirpipe.exact" in command("import réseau.py:good --exact")


def test_a_cpu_level_is_a_target(command):
    command("compile réseau.py:good --target x86-64-v2 -o old.mlp")
    (plan,) = mlirpipe.load("old.mlp")._saved.programs[0].plans
    assert "sse4.2" in plan.features and "avx" not in plan.features
    assert command("run réseau.py:good --target x86-64-v2 --json")["matches"]


LINALG = """
func.func @f(%a: tensor<5x7xf32>, %b: tensor<7x3xf32> {mlirpipe.constant, mlirpipe.name = "b"},
             %c: tensor<5x3xf32>) -> (tensor<5x3xf32>, tensor<5x3xf32>) {
  %0 = linalg.matmul ins(%a, %b : tensor<5x7xf32>, tensor<7x3xf32>)
                     outs(%c : tensor<5x3xf32>) -> tensor<5x3xf32>
  %1 = linalg.map ins(%0, %c : tensor<5x3xf32>, tensor<5x3xf32>) outs(%c : tensor<5x3xf32>)
    (%x: f32, %y: f32, %out: f32) {
      %difference = arith.subf %x, %y : f32
      linalg.yield %difference : f32
    }
  return %0, %1 : tensor<5x3xf32>, tensor<5x3xf32>
}"""
LOOP = """
func.func @f(%a: tensor<5xf32>) -> tensor<5xf32> {
  %r = affine.for %i = 0 to 3 iter_args(%x = %a) -> tensor<5xf32> {
    %y = arith.addf %x, %a : tensor<5xf32>
    affine.yield %y : tensor<5xf32>
  }
  return %r : tensor<5xf32>
}"""


def test_a_file_of_linalg_is_a_model(command):
    Path("model.mlir").write_text(LINALG, encoding="utf-8-sig", newline="\r\n")
    assert "Matches an evaluation of the linalg" in command("run model.mlir --check")
    assert "DIFFERS" in command(f"run model.mlir {with_pass('swap')}", status=1)
    assert command("profile model.mlir --json")
    command("compile model.mlir -o model.mlp")
    a, b, c = torch.randn(5, 7), torch.randn(7, 3), torch.randn(5, 3)
    torch.testing.assert_close(mlirpipe.load("model.mlp")(a, b, c), (a @ b + c, a @ b))


def test_run_says_when_it_cannot_evaluate_the_linalg(command):
    Path("loop.mlir").write_text(LOOP)
    assert "NOT checked" in command("run loop.mlir")


@pytest.mark.parametrize(("recipe", "most"), [("int8", 0.05), ("int4-weights", 0.02)])
def test_quantize_shows_the_error_against_the_original(command, recipe, most):
    facts = command(f"run réseau.py:good --quantize {recipe} --no-fallback --json")
    assert facts["matches"] and 1e-5 < facts["quantization_error"] < most


def test_quantize_says_why_it_cannot(command):
    command("run réseau.py:good --quantize nowhere=int8", status=1)
    assert "matches no scope" in command.errors
    Path("précisions.json").write_text('{"": "int3"}\r\n', encoding="utf-8-sig")
    command("run réseau.py:good --quantize précisions.json", status=1)
    assert "unknown precision 'int3'" in command.errors
