"""Uses mlirpipe as on an Arm host, all in one process, since imports take minutes under qemu."""

import argparse
import math
import mmap
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import mlirpipe

SOURCE = "matmul.mlir"
MATMUL = """
func.func @main(%a: tensor<37x48xf32>, %b: tensor<48x50xf32>) -> tensor<37x50xf32> {
  %zero = arith.constant dense<0.0> : tensor<37x50xf32>
  %c = linalg.matmul ins(%a, %b : tensor<37x48xf32>, tensor<48x50xf32>)
                     outs(%zero : tensor<37x50xf32>) -> tensor<37x50xf32>
  return %c : tensor<37x50xf32>
}
"""


def opt(folder: Path) -> None:
    command = [sys.executable, "-m", "mlirpipe.cli.opt.main", folder / SOURCE, "--mlirpipe-to-cpu"]
    assert "fmla" in subprocess.check_output([*command, "--emit=asm"], text=True)


def linalg(folder: Path) -> None:
    import torch

    a, b = torch.randn(37, 48), torch.randn(48, 50)
    torch.testing.assert_close(mlirpipe.compile(folder / SOURCE)(a, b), a @ b)


def model(folder: Path) -> None:
    """Its weights are enough for their file to be mapped, and not copied."""
    import torch

    layers = torch.nn.Sequential(torch.nn.Linear(1024, 1100), torch.nn.GELU()).eval()
    x = torch.randn(5, 1024)
    with torch.no_grad():
        compiled, expected = (
            mlirpipe.compile(layers, (x,), quantize="int8", fallback=False),
            layers(x),
        )
    assert (compiled(x) - expected).norm() < 0.02 * expected.norm()
    compiled.save(folder / "model.mlp")
    assert torch.equal(mlirpipe.load(folder / "model.mlp")(x), compiled(x))
    print(compiled.profile(x))


def tuner(folder: Path) -> None:
    from mlirpipe.tuning import session
    from mlirpipe.tuning.search import task
    from mlirpipe.tuning.workers import sandbox

    task._NEAR = math.inf  # Emulated, any schedule is at the roofline, where tuning would stop.
    session.HANG_SECONDS = sandbox._START_SECONDS = 900  # Emulation would look like a hang.
    report = mlirpipe.tune(folder / SOURCE, trials=3, budget=None, database=folder / "tuning.db")
    print(report)
    assert report.trials and not any(each.failures for each in report.tasks), report.tasks


def main() -> None:
    checks = {check.__name__: check for check in (opt, linalg, model, tuner)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    names, failed = parser.parse_args().only, []
    print(f"{platform.machine()}, with pages of {mmap.PAGESIZE} bytes", flush=True)
    for name in names:
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, SOURCE).write_text(MATMUL)
                checks[name](Path(folder))
        except Exception:
            traceback.print_exc()
            failed.append(name)
        outcome = "failed" if name in failed else "passed"
        print(f"{name} {outcome}, after {time.process_time():.0f} s of CPU", flush=True)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
