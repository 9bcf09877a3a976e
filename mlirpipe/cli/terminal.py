"""Results go to standard output, and everything else to standard error."""

import json
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from mlirpipe.errors import Error, InputError
from mlirpipe.import_.failures import cause_of

_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parent.parent}/",
    *map(sysconfig.get_path, ("stdlib", "purelib")),
)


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


@contextmanager
def users_code(failure: str) -> Iterator[None]:
    """Reports in one line whatever the user's code, or a library that reads their files, raises."""
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise InputError(f"{failure}{place}: {type(error).__name__}: {cause_of(error)}") from error


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))
