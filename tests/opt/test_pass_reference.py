from pathlib import Path

from mlirpipe.cli.opt.help import reference
from mlirpipe.pipeline.registry import all_passes
from mlirpipe.schedule.transform_ops import transform_ops

ROOT = Path(__file__).parents[2]


def test_the_pass_reference_is_current():
    written = (ROOT / "docs/passes.md").read_text()
    assert written == reference(), "run: python -m mlirpipe.cli.opt.help > docs/passes.md"


def test_every_pass_and_transform_op_has_a_lit_file():
    passes = [
        f"passes/{each.name.removeprefix('mlirpipe-')}" for each in all_passes() if each.is_builtin
    ]
    ops = [
        f"transform-ops/{name.removeprefix('mlirpipe.')}"
        for name, op in transform_ops().items()
        if op.function.__module__.startswith("mlirpipe.")
    ]
    assert [name for name in passes + ops if not (ROOT / f"test/lit/{name}.mlir").exists()] == []
