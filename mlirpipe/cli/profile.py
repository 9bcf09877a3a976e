"""`mlirpipe profile`."""

import argparse

from mlirpipe.cli import options
from mlirpipe.cli.programs import prepare
from mlirpipe.cli.terminal import print_json, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, takes_saved=True)
    options.add_compile_options(parser)
    parser.add_argument(
        "--depth", type=options.positive(int), help="how many parts of each scope to tell apart"
    )
    parser.add_argument("--html", metavar="FILE", help="write the report, as one page")
    parser.add_argument("--trace", metavar="FILE", help="write a Chrome trace")


def run(arguments: argparse.Namespace) -> int:
    program = prepare(arguments)
    args, kwargs = program.fresh_inputs()
    with progress("Emulating" if arguments.emulate else "Profiling"):
        profile = program.compiled.profile(*args, **kwargs)
    if arguments.json:
        print_json(profile.to_dict(arguments.depth))
    else:
        print(profile.to_text(arguments.depth))
    if arguments.trace:
        profile.to_trace(arguments.trace)
    if arguments.html:
        profile.to_html(arguments.html, progress=True)
    return 0
