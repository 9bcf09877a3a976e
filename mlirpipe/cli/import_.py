"""`mlirpipe import`."""

import argparse
import re

from mlirpipe.cli.models import load_model
from mlirpipe.cli.options import add_model_options, quantize_of, size_keywords
from mlirpipe.cli.terminal import print_json, progress
from mlirpipe.compiler.whole_module import import_model
from mlirpipe.errors import InputError
from mlirpipe.passes.flops import count_flops
from mlirpipe.runtime.files.replacing import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", default="-", help="default: standard output"
    )


def run(arguments: argparse.Namespace) -> int:
    example = load_model(arguments, on_device=False)
    if example.is_linalg:
        raise InputError(f"{example.name} is linalg already: mlirpipe-opt reads it")
    # With no inputs given, an exported program keeps its dynamic sizes.
    keeps_sizes = re.search(r"\.pt2(:|$)", example.name) and not arguments.shape
    inputs = () if keeps_sizes else (example.args, example.kwargs)
    with progress("Importing"):
        options = {"target": arguments.target, "exact": arguments.exact, **size_keywords(arguments)}
        module = import_model(example.model, *inputs, **options, quantize=quantize_of(arguments))
        text = module.operation.get_asm(enable_debug_info=True)
    to_file = arguments.output != "-"
    if to_file:
        with replacing(arguments.output) as file:
            file.write(text.encode())
    if arguments.json:
        flops = count_flops(module)
        result = {"output": arguments.output} if to_file else {"ir": text}
        counted = flops if isinstance(flops, int | None) else str(flops)
        print_json({"model": example.name, "flops": counted, **result})
    elif not to_file:
        print(text, end="")
    return 0
