"""Writes a benchmark's table into the page of the manual that shows it."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
FOLDER = Path("build/benchmarks")
"""For what is kept between runs: ONNX files and recorded trials."""


def command_line(description: str | None, publishes: bool = True) -> argparse.ArgumentParser:
    """A benchmark `publishes` if the manual shows its table, and not only a summary of it."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if publishes:
        parser.add_argument("--publish", action="store_true", help="write the results into docs/")
    return parser


class Kept:
    """The result of each case, written to a file as it comes, so that a run can be resumed."""

    def __init__(self, name: str, resume: bool) -> None:
        self._path = FOLDER / f"{name}.json"
        FOLDER.mkdir(parents=True, exist_ok=True)
        self._results = json.loads(self._path.read_text()) if self._path.exists() else {}
        self._resume = resume

    def result(self, case: str, run: Callable[[], Any]) -> Any:
        if not self._resume or case not in self._results:
            self._results[case] = run()
            self._path.write_text(json.dumps(self._results, indent=1))
        return self._results[case]


class Table:
    """Prints each row as it comes, since a benchmark takes minutes."""

    def __init__(self, name: str, header: Sequence[str], is_timed: bool = True) -> None:
        self.name, self._lines, self._is_timed = name, [], is_timed
        self.add(header)
        self.add(["---"] * len(header))

    def add(self, cells: Sequence[object]) -> None:
        self._lines.append("| " + " | ".join(map(str, cells)) + " |")
        print(self._lines[-1], flush=True)

    def publish(self) -> None:
        """Replaces the table that follows `<!-- table: NAME -->`, and the name of its CPU."""
        # Benchmarks of start-up import this module before they start their clock.
        from mlirpipe.cpu.machines.machine import host_model

        marker = f"<!-- table: {self.name} -->\n"
        (page,) = (p for p in DOCS.glob("*.md") if marker in p.read_text(encoding="utf-8"))
        old = re.escape(marker) + r"(\|.*\n)*(\nMeasured on .*\n)?"
        new = marker + "\n".join(self._lines) + "\n"
        new += f"\nMeasured on {host_model()}.\n" if self._is_timed else ""
        text = re.sub(old, lambda _: new, page.read_text(encoding="utf-8"))
        page.write_text(text, encoding="utf-8")
