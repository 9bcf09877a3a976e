import subprocess
import sys
from pathlib import Path

import gpu_hardware
from gpu_cases import cases

# A GPU machine need not have these.
WITHOUT_A_COMPILER = f"""
import sys
sys.path.insert(0, {str(Path(gpu_hardware.__file__).parent)!r})
sys.modules.update(dict.fromkeys(["torch_mlir", "llvmlite", "transformers", "rich"]))
import gpu_hardware
sys.exit(gpu_hardware.main())
"""


def test_the_bundle_is_checked_with_no_compiler_and_a_wrong_program_is_named(tmp_path):
    gpu_hardware.write(tmp_path, "sm_80", small=True)
    # The same shapes and dtype, but another function.
    (tmp_path / "matmul_f16.mlp").write_bytes((tmp_path / "elementwise.mlp").read_bytes())
    command = [sys.executable, "-c", WITHOUT_A_COMPILER, "check", tmp_path, "--emulate"]
    finished = subprocess.run(command, capture_output=True, text=True)
    verdicts = {line.split()[1]: line.split()[0] for line in finished.stdout.splitlines()}
    expected = dict.fromkeys(cases(small=True), "ok") | {"matmul_f16": "WRONG"}
    assert verdicts == expected, finished.stdout + finished.stderr
    assert finished.returncode == 1
