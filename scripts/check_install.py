"""Installs mlirpipe from a wheel and from a git URL, and its runtime alone, and uses each outside
the checkout.

Run it with the Python of a development environment, whose other packages are borrowed.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = sysconfig.get_path("purelib")

MODEL = """
import torch

def build():
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.ReLU())
    return model.eval(), (torch.randn(2, 5),)
"""

LIBRARY_USE = """
import sys, numpy, torch
from model import build

model, args = build()
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="mlirpipe")(*args), model(*args))

import mlirpipe
assert mlirpipe.__file__.startswith(sys.prefix), mlirpipe.__file__
assert mlirpipe.summaries()[0].delegated_flop_share == 1
mlirpipe.compile(model, args).profile(*args).to_html("report.html")
open("model.mlir", "w").write(str(mlirpipe.import_model(model, args)))
mlirpipe.compile(model, args, dynamic_shapes=True).save("model.mlp")
x = torch.randn(7, 5)
numpy.savez("expected.npz", x=x.numpy(), y=model(x).detach().numpy())
"""

RUNTIME_USE = """
import importlib.util, sys, numpy, mlirpipe

assert mlirpipe.__file__.startswith(sys.prefix), mlirpipe.__file__
assert not any(map(importlib.util.find_spec, ["torch", "torch_mlir", "lightgbm", "rich"]))
expected = numpy.load("expected.npz")
assert numpy.allclose(mlirpipe.load("model.mlp")(expected["x"]), expected["y"], atol=1e-6)
try:
    mlirpipe.compile
except ModuleNotFoundError as error:
    print(error)
"""


def run(folder: Path, *command: object) -> str:
    environment = os.environ | {"MLIRPIPE_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": ""}
    words = list(map(str, command))
    return subprocess.check_output(words, cwd=folder, env=environment, text=True)


def copy_as_repository(folder: Path) -> Path:
    """The working tree, less what git ignores."""
    shutil.copytree(ROOT / "mlirpipe", folder / "mlirpipe")
    shutil.copytree(ROOT / "packaging", folder / "packaging")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run(folder, "git", "init", "--quiet")
    run(folder, "git", "add", ".")
    author = ["-c", "user.name=check", "-c", "user.email=check@localhost"]
    run(folder, "git", *author, "commit", "--quiet", "--no-gpg-sign", "--message", "Check")
    return folder


def install(requirement: object, folder: Path, borrowed: object) -> Path:
    """Into a new environment, which also sees the packages in `borrowed`. Returns its scripts."""
    venv.create(folder / "venv")
    scripts = folder / "venv" / "bin"
    (link,) = (packages / "borrowed.pth" for packages in folder.glob("venv/lib/*/site-packages"))
    link.write_text(PACKAGES)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(folder, scripts / "python", "-m", "pip", "install", "--quiet", *offline, requirement)
    link.write_text(str(borrowed))
    return scripts


def link_packages(requirements: Iterable[str], folder: Path) -> None:
    """Fill `folder` with what pip would install for `requirements`, and nothing else."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        found = metadata.distribution(requirement.name)
        names = {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}
        if missing := [name for name in names if not (folder / name).exists()]:
            for name in missing:
                (folder / name).symlink_to(str(found.locate_file(name)))
            link_packages(found.requires or (), folder)


def dependencies(project: Path) -> set[str]:
    return set(tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"])


def check_runtime(source: Path, folder: Path, saved: Path) -> None:
    """`saved` is a folder in which `check` has run."""
    needed = dependencies(source / "packaging" / "runtime")
    assert needed < dependencies(source), "the two projects' dependencies have drifted apart"
    (folder / "borrowed").mkdir(parents=True)
    link_packages(needed, folder / "borrowed")
    scripts = install(source / "packaging" / "runtime", folder, folder / "borrowed")
    assert "needs the compiler" in run(saved, scripts / "python", "-c", RUNTIME_USE)
    assert "float32[2, 3]" in run(saved, scripts / "mlirpipe", "run", "model.mlp")
    print(f"mlirpipe.load and mlirpipe run work with only {', '.join(sorted(needed))}")


def check(requirement: object, folder: Path) -> None:
    scripts = install(requirement, folder, PACKAGES)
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
        check_runtime(source, scratch / "runtime", scratch / "from-git")


if __name__ == "__main__":
    main()
