"""Installs mlirpipe from a wheel and from a git URL, and uses it outside the checkout.

Run it with the Python of a development environment, whose other packages are borrowed.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

MODEL = """
import torch

def build():
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.ReLU())
    return model.eval(), (torch.randn(2, 5),)
"""

LIBRARY_USE = """
import sys, torch
from model import build

model, args = build()
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="mlirpipe")(*args), model(*args))

import mlirpipe
assert mlirpipe.__file__.startswith(sys.prefix), mlirpipe.__file__
assert mlirpipe.summaries()[0].delegated_flop_share == 1
mlirpipe.compile(model, args).profile(*args).to_html("report.html")
open("model.mlir", "w").write(str(mlirpipe.import_model(model, args)))
"""


def run(folder: Path, *command: object) -> str:
    environment = os.environ | {"MLIRPIPE_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": ""}
    words = list(map(str, command))
    return subprocess.check_output(words, cwd=folder, env=environment, text=True)


def copy_as_repository(folder: Path) -> Path:
    """The working tree, less what git ignores."""
    shutil.copytree(ROOT / "mlirpipe", folder / "mlirpipe")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run(folder, "git", "init", "--quiet")
    run(folder, "git", "add", ".")
    author = ["-c", "user.name=check", "-c", "user.email=check@localhost"]
    run(folder, "git", *author, "commit", "--quiet", "--no-gpg-sign", "--message", "Check")
    return folder


def check(requirement: object, folder: Path) -> None:
    venv.create(folder / "venv")
    scripts = folder / "venv" / "bin"
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(folder, scripts / "python", "-m", "pip", "install", "--quiet", *offline, requirement)

    (folder / "model.py").write_text(MODEL)
    assert "Matches eager" in run(folder, scripts / "mlirpipe", "run", "model.py:build")
    run(folder, scripts / "python", "-c", LIBRARY_USE)
    assert "llvm.func" in run(folder, scripts / "mlirpipe-opt", "model.mlir", "--mlirpipe-to-cpu")
    print(f"mlirpipe run, mlirpipe-opt, torch.compile and the report work from {requirement}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source = copy_as_repository(scratch / "source")
        build = ["--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", scratch]
        run(scratch, sys.executable, "-m", "pip", "wheel", *build, source)
        (wheel,) = scratch.glob("*.whl")
        check(wheel, scratch / "from-wheel")
        check(f"git+{source.as_uri()}", scratch / "from-git")


if __name__ == "__main__":
    main()
