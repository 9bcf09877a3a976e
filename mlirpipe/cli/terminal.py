"""Results go to standard output, and everything else to standard error."""

import json
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlirpipe.errors import Error, InputError
from mlirpipe.import_.failures import cause_of
from mlirpipe.progress import is_terminal, showing

_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parent.parent}/",
    *map(sysconfig.get_path, ("stdlib", "purelib")),
)


@dataclass
class Outcome:
    """What a command has found, as JSON and in words."""

    facts: dict[str, Any]
    lines: list[str]
    failure: str | None = None
    hints: list[str] = field(default_factory=list)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Announce a long step. What the user's model prints meanwhile stays out of the results."""
    if not is_terminal():
        print(f"{activity}...", file=sys.stderr, flush=True)
    with showing(activity), redirect_stdout(sys.stderr):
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
