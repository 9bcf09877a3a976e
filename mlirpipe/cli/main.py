"""The `mlirpipe` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`, which returns the
exit status. Only the one that is asked for is imported: the others may need MLIR.
"""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from mlirpipe import __version__
from mlirpipe.errors import Error, needing_the_compiler

_COMMANDS = {
    "run": ("run", "compile a model, check it against eager PyTorch, and time both"),
    "tune": ("tune", "search for faster schedules, and store the best"),
    "profile": ("profile", "show time, flops and share of the roofline by scope"),
    "import": ("import_", "print a model as linalg, for mlirpipe-opt"),
    "compile": ("compile", "write a saved program, or a library for C"),
    "generate": ("generate", "stream a language model's reply, or chat with it"),
    "records": ("records", "show and manage the tuning database"),
}


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    try:
        with warnings.catch_warnings(), needing_the_compiler("this command"):
            warnings.showwarning = lambda message, *_: _complain(
                "warning", str(message).removeprefix("mlirpipe: ")
            )
            arguments = _parser(words).parse_args(words)
            status = arguments.run_command(arguments)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        _complain("error", f"{error.filename}: {error.strerror}" if error.filename else error)
    except (Error, ModuleNotFoundError) as error:
        _complain("error", error)
    return 1


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlirpipe", description="A PyTorch compiler on upstream MLIR."
    )
    parser.add_argument("--version", action="version", version=f"mlirpipe {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module_name, purpose) in _COMMANDS.items():
        description = f"{purpose[0].upper()}{purpose[1:]}."
        command = commands.add_parser(name, help=purpose, description=description)
        if name in words[:1]:
            module = import_module(f"mlirpipe.cli.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser


def _complain(kind: str, message: object) -> None:
    print(f"mlirpipe: {kind}: {message}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
