"""After import the IR carries everything, so mlirpipe-opt can repeat what `compile` does."""

import re
import shlex
from pathlib import Path

import pytest
import small_models
import torch
from torch_mlir import ir

import mlirpipe
from mlirpipe import Pipeline
from mlirpipe.cli.main import main
from mlirpipe.cli.opt.driver import run
from mlirpipe.index_ir import functions
from mlirpipe.mlir.context import new_context, walk
from mlirpipe.mlir.locations import LocatedError, origin_of

WHOLE_PIPELINE = {"cpu": "--mlirpipe-to-cpu", "sm_80": "--mlirpipe-to-gpu=arch=sm_80"}


@pytest.fixture(scope="module", params=["cnn", "transformer_block"])
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def imported(model_name, tmp_path_factory):
    path = tmp_path_factory.mktemp("import") / "model.mlir"
    assert main(["import", f"{small_models.__file__}:{model_name}", "-o", str(path)]) == 0
    return path.read_text()


@pytest.fixture(scope="module", params=WHOLE_PIPELINE)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(model_name, target):
    model, args = getattr(small_models, model_name)()
    compiled = mlirpipe.compile(model, args, target=target, emulate=target != "cpu", fallback=False)
    assert len(compiled.kernels) >= 5
    return compiled.kernels


def output(result):
    assert (result.status, result.err) == (0, "")
    return result.out.decode()


def functions_in(text):
    """Each kernel that runs in every call, without locations."""
    module = ir.Module.parse(text, new_context())
    return {
        op.attributes["sym_name"].value: op.get_asm(use_local_scope=True)
        for op in functions.kernels(module)
        if "mlirpipe.constant" not in op.attributes
    }


@pytest.mark.slow
def test_import_through_opt_gives_the_same_kernels(opt, imported, target, kernels):
    pipeline = Pipeline.default(target)
    for stage, stages in (("linalg", pipeline[:-2]), ("scheduled", pipeline[:-1])):
        piped = functions_in(output(opt(imported, f"--pass-pipeline={stages}")))
        assert piped == {k: v for each in kernels for k, v in functions_in(each.ir(stage)).items()}


def test_import_through_opt_gives_the_same_code(opt, imported, target, kernels):
    kind = "asm" if target == "cpu" else "ptx"
    piped = output(opt(imported, WHOLE_PIPELINE[target], f"--emit={kind}"))

    def instructions(text, name):
        """Labels are numbered through the whole file, so only the mnemonics are compared."""
        bodies = re.findall(rf"(?ms)^{name}:.*?^\.Lfunc_end|\.entry {name}_launch.*?^}}", text)
        return re.findall(r"(?m)^\t([a-z][\w.]*)", "".join(bodies))

    for kernel in kernels:
        own = instructions(kernel.ir(kind), kernel.name)
        assert len(own) > 5
        assert instructions(piped, kernel.name) == own


def test_schedule_replayed_on_linalg_gives_scheduled(opt, kernels):
    for kernel in kernels:
        Path("schedule.mlir").write_text(kernel.schedule)
        library = "--transform-preload-library=transform-library-paths=schedule.mlir"
        replayed = opt(kernel.ir("linalg"), library, "--transform-interpreter")
        assert output(replayed) == output(opt(kernel.ir("scheduled")))


@mlirpipe.register_pass
def refuse_convolutions(module):
    for op in walk(module, "linalg.generic"):
        if origin_of(op).scope == "4":
            raise LocatedError("not this layer", origin_of(op))


@pytest.mark.parametrize("before", ["mlirpipe-fold-constants", "mlirpipe-cpu-lower"])
def test_failed_compile_gives_the_command_that_repeats_it(before, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    pipeline = Pipeline.default("cpu").remove("mlirpipe-cpu-schedule")
    pipeline = pipeline.insert_before(before, refuse_convolutions)
    with pytest.raises(mlirpipe.Error, match=r"not this layer .* in 4 ") as caught:
        mlirpipe.compile(*small_models.cnn(), pipeline=pipeline)
    command = re.search(r"mlirpipe-opt (.*)", str(caught.value))[1]
    assert run(shlex.split(command)) == 1
    assert "error: not this layer" in capfd.readouterr().err


UPSTREAM_ONLY = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %root
      : (!transform.any_op) -> !transform.any_op
    %size = transform.tune.knob<"rows"> options = [4, 8] -> !transform.param<i64>
    %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [%size]
      : (!transform.any_op, !transform.param<i64>) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}
"""


def test_hand_written_schedule_with_a_knob_compiles():
    model, x = torch.nn.Linear(9, 13), torch.randn(11, 9)
    pipeline = Pipeline.default("cpu").replace("mlirpipe-cpu-schedule", UPSTREAM_ONLY)
    compiled = mlirpipe.compile(model, (x,), pipeline=pipeline, fallback=False)
    torch.testing.assert_close(compiled(x), model(x))
    assert 'knob<"rows"> = 4' in compiled.kernels[0].schedule
    assert "scf.forall" in compiled.kernels[0].ir("scheduled")
