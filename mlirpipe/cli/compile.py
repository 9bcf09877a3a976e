"""`mlirpipe compile`."""

import argparse
from pathlib import Path

from mlirpipe.cli import options
from mlirpipe.cli.models import load_model
from mlirpipe.cli.programs import compile_example
from mlirpipe.cli.terminal import print_json, progress
from mlirpipe.errors import InputError
from mlirpipe.report import text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_compile_options(parser, emulates=False)
    outputs = parser.add_mutually_exclusive_group(required=True)
    outputs.add_argument("-o", "--output", metavar="FILE.mlp", type=Path)
    outputs.add_argument(
        "--library", metavar="FOLDER", type=Path, help="write model.o, .h and .weights, for C"
    )
    parser.add_argument(
        "--also-for",
        metavar="LEVEL",
        action="append",
        default=[],
        help="add code for this level of CPU to the saved program; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output or arguments.library
    if arguments.also_for and (arguments.library or arguments.model.endswith(".mlir")):
        raise InputError("--also-for is for a saved program of a PyTorch model")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    program = compile_example(load_model(arguments), arguments)
    with progress(f"Writing {output}"):
        if arguments.library:
            program.compiled.export_library(output)
        else:
            program.compiled.save(output, *[arguments.also_for] * bool(arguments.also_for))
    size = sum(
        file.stat().st_size for file in (output.glob("model.*") if arguments.library else [output])
    )
    summary, kernels = program.compiled.summary, len(program.compiled.kernels)
    if arguments.json:
        facts = {"output": str(output), "bytes": size, "compile_seconds": program.seconds}
        print_json(
            {"model": arguments.model, **facts, "kernels": kernels, "summary": summary.to_dict()}
        )
    else:
        print(f"{summary}\n\nWrote {output}: {kernels} kernels, {text.amount(size, 'B')}.")
    return 0
