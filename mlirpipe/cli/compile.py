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
    parser.add_argument("-o", "--output", metavar="FILE.mlp", type=Path, required=True)


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    program = compile_example(load_model(arguments), arguments)
    with progress(f"Writing {output}"):
        program.compiled.save(output)
    summary, size, kernels = (
        program.compiled.summary,
        output.stat().st_size,
        len(program.compiled.kernels),
    )
    if arguments.json:
        facts = {"output": str(output), "bytes": size, "compile_seconds": program.seconds}
        print_json(
            {"model": arguments.model, **facts, "kernels": kernels, "summary": summary.to_dict()}
        )
    else:
        print(f"{summary}\n\nWrote {output}: {kernels} kernels, {text.amount(size, 'B')}.")
    return 0
