"""Plug-ins as packages: how they are found, when they are cached, and the example."""

import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
from eager import check
from torch import nn

import mlirpipe
from mlirpipe.compiler import pipeline_keys
from mlirpipe.compiler.pipeline_keys import pipeline_key
from mlirpipe.pipeline import plugins, registry

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
PASSES = """
import mlirpipe
from .sizes import ROWS
runs = []

@mlirpipe.register_schedule
def packaged(s, scope: str = "", rule: object = None):
    runs.append(s.scopes)
    s.only_in(scope)
    s.vectorize(s.tile_parallel(s.stage(), [ROWS, 8])[0], lanes=8)
    s.clean_up()
"""


def forget(name):
    for module in [each for each in sys.modules if each.partition(".")[0] == name]:
        del sys.modules[module]
    importlib.invalidate_caches()
    plugins.load_installed_plugins.cache_clear()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package that is not on the path. What it registers is forgotten afterwards."""
    (folder := tmp_path / "café" / "my_plugin").mkdir(parents=True)
    (folder / "__init__.py").write_text("from . import passes\n")
    (folder / "passes.py").write_text(PASSES)
    (folder / "sizes.py").write_text("ROWS = 2\n")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    forget(folder.name)
    # The transform ops of other tests have no version, and any schedule might use them.
    monkeypatch.setattr(pipeline_keys, "users_transform_ops", list)
    importlib.import_module("mlirpipe.api.workbench")
    with mock.patch.dict(registry._registered):
        yield folder
    forget(folder.name)


def install(folder, entries):
    """Write what pip would for a distribution with these entry points."""
    (info := folder / "mine-3.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 3\n")
    lines = [f"{name} = {module}" for name, module in entries.items()]
    (info / "entry_points.txt").write_text("\n".join(["[mlirpipe.plugins]", *lines]))


def with_schedule(stage):
    return mlirpipe.Pipeline.default("cpu").insert_before("mlirpipe-cpu-schedule", stage)


@pytest.mark.parametrize("way", ["folder", "file", "module", "entry point", "no flag"])
def test_a_package_is_found(way, package, opt):
    names = {"folder": package, "file": package / "passes.py", "module": "my_plugin.passes"}
    if way not in ("folder", "file"):
        sys.path.append(str(package.parent))
    if way not in names:
        install(package.parent, {"my-entry": "my_plugin"})
    flags = [f"--load-pass-plugin={names.get(way, 'my-entry')}"] * (way != "no flag")
    assert opt("module {}", *flags, "--packaged").status == 0
    assert sys.modules["my_plugin.sizes"].ROWS == 2


def test_a_broken_installed_plugin_is_named_and_stops_no_other(package):
    sys.path.append(str(package.parent))
    install(package.parent, {"broken": "my_plugin.missing", "fine": "my_plugin"})
    with pytest.warns(UserWarning, match="the plugin 'broken' failed to load"):
        pipeline = mlirpipe.Pipeline.parse("packaged")
    assert "my_plugin 3" in pipeline_key(pipeline)


def test_a_plugin_with_a_version_is_cached_until_it_is_edited(package, program_cache):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(7, 16)

    def compiled(scope="1"):
        """The schedule of the selected layer, and whether the plug-in ran."""
        runs = sys.modules["my_plugin.passes"].runs
        runs.clear()
        pipeline = with_schedule(f"packaged{{scope={scope}}}")
        kernels = check(model, x, options={"pipeline": pipeline}).kernels
        (kernel,) = (each for each in kernels if each.changed_by)
        assert kernel.scopes == (scope,)
        return kernel.schedule, bool(runs)

    def reload():
        forget("my_plugin")
        plugins.load_plugin(str(package))

    reload()
    assert compiled()[1] and compiled()[1]
    (package / "__init__.py").write_text("from . import passes\n__version__ = '1'\n")
    reload()
    first, _ = compiled()
    assert compiled() == (first, False)
    assert compiled("0") == (first, True)
    (package / "sizes.py").write_text("ROWS = 3\n")
    reload()
    assert compiled()[0] == first.replace("[2, 8]", "[3, 8]") != first


def test_what_a_version_cannot_vouch_for_is_not_cached(package):
    (package / "__init__.py").write_text("from . import passes\n__version__ = '1'\n")
    plugins.load_plugin(str(package))
    schedule = sys.modules["my_plugin.passes"].packaged.__pass__.cls
    assert pipeline_key(with_schedule(schedule()))
    assert pipeline_key(with_schedule(schedule(rule=object()))) is None
    assert pipeline_key(with_schedule("print-ir")) is None

    forget("my_plugin")
    plugins.load_plugin(str(package))
    os.utime(package / "sizes.py", (2**33, 2**33))  # As by an edit after it was imported.
    assert pipeline_key(with_schedule("packaged")) is None


def run_in_the_example(tmp_path, *command, installed=False):
    copy = shutil.copytree(EXAMPLE, tmp_path / "plugin", ignore=shutil.ignore_patterns("Output"))
    if installed:
        project = tomllib.loads((copy / "pyproject.toml").read_text())["project"]
        install(copy, project["entry-points"]["mlirpipe.plugins"])
    program = Path(sysconfig.get_path("scripts"), command[0])
    done = subprocess.run([program, *command[1:]], cwd=copy, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_examples_lit_tests_pass(tmp_path):
    assert run_in_the_example(tmp_path, "lit", "-v", "test").count("PASS: plugin") == 2


@pytest.mark.slow
def test_the_example_tunes_one_layer(tmp_path):
    printed = run_in_the_example(tmp_path, "python", "one_layer.py", installed=True)
    assert "matmul_0_0 ('1',) ('tiny-tiles',)" in printed and "failed" not in printed
