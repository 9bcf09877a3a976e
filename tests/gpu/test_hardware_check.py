import json
import subprocess
import sys
from pathlib import Path

import gpu_hardware

# A GPU machine need not have these.
WITHOUT_A_COMPILER = f"""
import sys
sys.path.insert(0, {str(Path(gpu_hardware.__file__).parent)!r})
sys.modules.update(dict.fromkeys(["torch_mlir", "llvmlite", "transformers", "rich"]))
import gpu_hardware
sys.exit(gpu_hardware.main())
"""


def test_the_bundle_is_checked_with_no_compiler_and_a_wrong_program_is_named(tmp_path):
    names = ["elementwise", "matmul_f16", "matmul_int8", "attention_causal", "transformer_dynamic"]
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
    assert [each["arch"] for each in results] == ["sm_90a"] * 3 + ["sm_80"] * 5
    assert all(each["estimate_us"] > 0 for each in results)
