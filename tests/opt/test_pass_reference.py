from pathlib import Path

from mlirpipe.cli.opt.help import reference

ROOT = Path(__file__).parents[2]


def test_the_pass_reference_is_current():
    written = (ROOT / "docs/passes.md").read_text()
    assert written == reference(), "run: python -m mlirpipe.cli.opt.help > docs/passes.md"
