"""Results go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Announce a long step. What the user's model prints meanwhile stays out of the results."""
    with ExitStack() as stack:
        if sys.stderr.isatty():
            label = TextColumn("{task.description}", markup=False)
            columns = SpinnerColumn(), label, TimeElapsedColumn()
            display = Progress(*columns, console=Console(stderr=True), transient=True)
            stack.enter_context(display).add_task(activity)
        else:
            print(f"{activity}...", file=sys.stderr, flush=True)
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))
