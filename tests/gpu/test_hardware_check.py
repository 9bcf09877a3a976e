import json
import subprocess
import sys
import threading
from pathlib import Path

import gpu_hardware
import pytest
import torch
from gpu_case_checks import ERROR_LIMITS
from gpu_cases import cases

WHOLE_CASES = [
    *("bert-sm_90a", "decoding-sm_80", "training-sm_80", "generator", "torchao_int8"),
    *("matmul_upstream", "transformer_dynamic-sm_90a"),
]
# A GPU machine need not have these.
WITHOUT_A_COMPILER = f"""
import sys
sys.path.insert(0, {str(Path(gpu_hardware.__file__).parent)!r})
sys.modules.update(dict.fromkeys(["torch_mlir", "transformers", "rich"]))
import gpu_hardware
sys.exit(gpu_hardware.main())
"""


@pytest.mark.slow
def test_the_bundle_is_checked_with_no_compiler_and_a_wrong_program_is_named(tmp_path):
    names = ["elementwise", "matmul_f16", "matmul_int8", "attention_causal", "norm_dynamic"]
    gpu_hardware.write(tmp_path, small=True, names=names)
    # The same shapes and dtype, but another function; and a program that cannot be loaded.
    (tmp_path / "matmul_f16-sm_80.mlp").write_bytes(
        (tmp_path / "elementwise-sm_80.mlp").read_bytes()
    )
    (tmp_path / "elementwise-sm_80.mlp").write_bytes(b"damaged")
    options = ["--emulate", "--json", tmp_path / "results.json"]
    command = [sys.executable, "-c", WITHOUT_A_COMPILER, "check", tmp_path, *options]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 1, finished.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    wrong = [(each["case"], each["arch"]) for each in results if each["verdict"] != "ok"]
    assert wrong == [("elementwise", "sm_80"), ("matmul_f16", "sm_80")], finished.stdout
    assert [each["arch"] for each in results] == ["sm_80", "sm_90a"] * 2 + ["sm_80"] * 3
    assert all(each["estimate_us"] > 0 for each in results)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("matmul_int8_activations", "matmul_tf32", "update_in_place", "two_streams"),
        *("attention_head_128-sm_90a", "matmul_64_64_64_128_4", "softmax_dynamic"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in WHOLE_CASES),
    ],
)
def test_a_case_passes_in_the_emulator(name, tmp_path):
    gpu_hardware.write(tmp_path, small=True, names=[name])
    (result,) = gpu_hardware.check(tmp_path, emulate=True)["results"]
    assert result["verdict"] == "ok", str(result)
    if "tf32" in name:
        assert float(result["error"]) > ERROR_LIMITS[torch.float32]


def test_the_estimate_of_a_cublas_step_computes_no_product(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "bmm", lambda *_, **__: pytest.fail("the product was computed"))
    gpu_hardware.write(tmp_path, small=True, names=["matmul_cublas"])
    (program,) = json.loads((tmp_path / gpu_hardware.MANIFEST).read_text())["programs"]
    assert program["estimate_us"] > 0


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """Runs the command on a stand-in GPU. It returns the exit status and each program's verdict."""
    names, results = list(cases(True))[:4], tmp_path / "results.json"
    programs = [{"case": name, "arch": arch} for arch in ("sm_90a", "sm_80") for name in names]
    manifest = {"version": gpu_hardware.VERSION, "small": True, "programs": programs}
    (tmp_path / gpu_hardware.MANIFEST).write_text(json.dumps(manifest))

    def run(gpu, facts_of_case, *options):
        monkeypatch.setattr(gpu_hardware, "_facts_of_gpu", lambda: iter([{"arch": gpu}]))
        monkeypatch.setattr(gpu_hardware, "facts_of_case", facts_of_case)
        monkeypatch.setattr(
            sys, "argv", ["", "check", str(tmp_path), f"--json={results}", *options]
        )
        status = gpu_hardware.main()
        return status, [each["verdict"] for each in json.loads(results.read_text())["results"]]

    return run


def passing(*_):
    yield {"verdict": "ok"}


def test_an_architecture_that_hangs_is_given_up_and_the_other_still_runs(run_check, monkeypatch):
    def hanging_on_hopper(path, *_):
        if "sm_90a" in path.name:
            threading.Event().wait()
        yield {"verdict": "ok"}

    monkeypatch.setattr(gpu_hardware, "SHARE_FOR_A_VERDICT", 2 / gpu_hardware.CASE_SECONDS)
    status, verdicts = run_check("sm_90", hanging_on_hopper)
    assert status == 1
    assert verdicts == ["ok", "HUNG"] * 2 + ["ok", "skipped"] * 2


def test_a_skipped_program_fails_the_check_unless_the_gpu_cannot_run_it(run_check, monkeypatch):
    assert run_check("sm_80", passing) == (0, ["ok", "n/a"] * 4)
    monkeypatch.setattr(gpu_hardware, "SECONDS", 0)
    assert run_check("sm_90", passing) == (1, ["skipped"] * 8)


def test_cases_can_be_chosen_by_name_or_architecture(run_check):
    assert run_check("sm_80", passing, "--cases", "softmax") == (0, ["ok", "n/a"])
    assert run_check("sm_80", passing, "--cases", "sm_80") == (0, ["ok"] * 4)
    assert "no case softmix" in run_check("sm_80", passing, "--cases", "softmix")[0]


def test_results_are_written_as_they_come(run_check, tmp_path):
    def interrupted(path, *_):
        if path.name.startswith("transpose"):
            raise KeyboardInterrupt
        return passing()

    with pytest.raises(KeyboardInterrupt):
        run_check("sm_90", interrupted)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [each["verdict"] for each in results] == ["ok"] * 2 + ["not reached"] * 6


def test_a_race_is_reported_against_its_bar(tmp_path, monkeypatch, capsys):
    times = {"matmul_bf16": {"eager_us": 95.0}, "bert": {"inductor_us": 80.0}, "decoding": {}}
    programs = [{"case": name, "arch": "sm_90a"} for name in times]
    manifest = {"version": gpu_hardware.VERSION, "small": True, "programs": programs}
    (tmp_path / gpu_hardware.MANIFEST).write_text(json.dumps(manifest))

    def timed(path, *_):
        yield {"verdict": "ok", "us": 100.0} | times[path.name.partition("-")[0]]

    monkeypatch.setattr(gpu_hardware, "facts_of_case", timed)
    gpu_hardware.check(tmp_path, emulate=True)
    assert [line.split()[:3] for line in capsys.readouterr().out.splitlines()[-3:]] == [
        ["met", "matmul_bf16-sm_90a", "0.95"],
        ["MISSED", "bert-sm_90a", "0.80"],
        ["untimed", "decoding-sm_90a", "against"],
    ]
