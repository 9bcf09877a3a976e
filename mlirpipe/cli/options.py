"""The options that the commands share."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlirpipe.errors import InputError
from mlirpipe.precisions import KINDS, Precisions

if TYPE_CHECKING:
    from mlirpipe.pipeline.pipeline import Pipeline

DTYPES = ("float32", "float16", "bfloat16", "float64")


def add_model_options(parser: argparse.ArgumentParser, takes_saved: bool = False) -> None:
    """MODEL and what `models.load_model` reads, with `--target` and `--json`."""
    forms = (
        "model.pt2, file.py:function (which returns the model and its inputs), hf:NAME,"
        " or model.mlir of linalg on tensors"
    )
    parser.add_argument("model", metavar="MODEL", help="model.mlp, " * takes_saved + forms)
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        help="use a random input of this shape, such as 1x3x224x224; repeat it for later inputs",
    )
    parser.add_argument(
        "--dynamic",
        action="store_true",
        help="compile once for every size that the model lets vary",
    )
    parser.add_argument("--dtype", choices=DTYPES, help="convert the weights and inputs to this")
    add_quantize_option(parser)
    parser.add_argument(
        "--target",
        default="auto",
        help="cpu, a level (x86-64-v2, -v3, -v4, armv8.2-a or armv8.6-a), cuda, or an architecture"
        " such as sm_80 (default: the inputs' device)",
    )
    parser.add_argument(
        "--exact",
        action="store_true",
        help="turn off the rewrites that change more than the order of rounding, such as Winograd",
    )
    parser.add_argument("--threads", type=positive(int), help="CPU threads (default: torch's)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_quantize_option(parser: argparse.ArgumentParser) -> None:
    """What `quantize_of` reads."""
    parser.add_argument(
        "--quantize",
        metavar="[PATTERN=]KIND",
        action="append",
        default=[],
        help=f"lower the precision of all layers, or of a pattern's, to one of {', '.join(KINDS)};"
        " or as in a JSON file from `tune --tolerance`. May be repeated, and the last match wins",
    )


def add_eager_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--eager",
        metavar="PATTERN",
        action="append",
        default=[],
        help="let PyTorch run the ops of these scopes; may be repeated",
    )


def quantize_of(arguments: argparse.Namespace) -> dict[str, str] | None:
    return sum(map(_precisions, arguments.quantize), Precisions()).to_dict() or None


def _precisions(text: str) -> Precisions:
    is_rule = text.rpartition("=")[2] in KINDS
    if is_rule or not (text.endswith(".json") or Path(text).is_file()):
        return Precisions.parse([text])
    try:
        return Precisions.of(json.loads(Path(text).read_bytes()))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot read precisions from {text}: {cause}") from None


def add_pipeline_options(parser: argparse.ArgumentParser) -> None:
    """What `pipeline_of` reads."""
    parser.add_argument(
        "--load-pass-plugin",
        metavar="PLUGIN",
        action="append",
        default=[],
        help="load the passes and schedules of this file, package or module; may be repeated",
    )
    parser.add_argument(
        "--pass-pipeline",
        metavar="TEXT",
        help="compile with these passes, as in 'builtin.module(my-pass,mlirpipe-to-cpu)'",
    )


def pipeline_of(arguments: argparse.Namespace) -> "Pipeline | None":
    # Imported here, since running a saved program needs no MLIR.
    from mlirpipe.cli.opt.driver import parse_pass_pipeline
    from mlirpipe.pipeline.plugins import load_plugin

    for plugin in arguments.load_pass_plugin:
        load_plugin(plugin)
    text = arguments.pass_pipeline
    return None if text is None else parse_pass_pipeline(text)


def add_compile_options(parser: argparse.ArgumentParser, emulates: bool = True) -> None:
    """What `compile_keywords` reads."""
    add_pipeline_options(parser)
    add_eager_option(parser)
    parser.set_defaults(emulate=False)
    if emulates:
        parser.add_argument(
            "--emulate", action="store_true", help="run GPU kernels on the CPU, with checks on"
        )
    parser.add_argument("--database", metavar="FILE", help="the tuning database to use")
    parser.add_argument(
        "--no-fallback", action="store_true", help="fail if PyTorch would have to run any op"
    )


def compile_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "target": arguments.target,
        "emulate": arguments.emulate,
        "database": arguments.database,
        "fallback": not arguments.no_fallback,
        "exact": arguments.exact,
        "pipeline": pipeline_of(arguments),
        "quantize": quantize_of(arguments),
        "eager": arguments.eager,
        **size_keywords(arguments),
    }


def size_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """A file of linalg says itself which of its sizes are dynamic."""
    is_asked = arguments.dynamic and not arguments.model.endswith(".mlir")
    return {"dynamic_shapes": True} if is_asked else {}


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not positive")
        return value

    return number


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x,]\s*", text.strip("()[] "))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x3x224x224 or 1,128")
    return tuple(map(int, sizes))
