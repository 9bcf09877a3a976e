"""`mlirpipe compile`."""

import argparse
import time
from pathlib import Path
from typing import Any

from mlirpipe.cli import generate, options
from mlirpipe.cli.programs import compile_example
from mlirpipe.cli.terminal import print_json, progress
from mlirpipe.compiler.source_cache import compiled_once
from mlirpipe.errors import CompileError, InputError
from mlirpipe.generation.generator import Generator
from mlirpipe.generation.kernels import kernels_of
from mlirpipe.import_.checkpoint import Checkpoint
from mlirpipe.report import text
from mlirpipe.runtime.files.saved import Saved, write_saved
from mlirpipe.runtime.library.export import export_library

_NOT_COMPILED = ("model", "output", "library", "json", "run_command")
"""The options that the programs do not depend on."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_compile_options(parser, emulates=False)
    outputs = parser.add_mutually_exclusive_group(required=True)
    outputs.add_argument("-o", "--output", metavar="FILE.mlp", type=Path)
    outputs.add_argument(
        "--library", metavar="FOLDER", type=Path, help="write model.o, .h and .weights, for C"
    )
    parser.add_argument(
        "--generator",
        action="store_true",
        help="compile hf:NAME or a folder for `mlirpipe generate`, with its loop and tokenizer",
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
    start = time.perf_counter()
    saved, kernels = (_generator if arguments.generator else _compiled)(arguments)
    seconds = time.perf_counter() - start
    with progress(f"Writing {output}"):
        if arguments.library and saved.generator:
            Generator(saved).export_library(output)
        elif arguments.library:
            export_library(saved, output)
        else:
            write_saved(output, saved)
    size = sum(
        file.stat().st_size for file in (output.glob("model.*") if arguments.library else [output])
    )
    summary = saved.levels[0][0].summary
    if arguments.json:
        facts = {"output": str(output), "bytes": size, "compile_seconds": seconds}
        print_json(
            {"model": arguments.model, **facts, "kernels": kernels, "summary": summary.to_dict()}
        )
    else:
        print(f"{summary}\n\nWrote {output}: {kernels} kernels, {text.amount(size, 'B')}.")
    return 0


def _generator(arguments: argparse.Namespace) -> tuple[Saved, int]:
    if arguments.eager:
        raise InputError("--eager is not for a generator")
    saved = generate.compiled(arguments)._with_levels(arguments.also_for)
    fallbacks = [f"\n  {op}" for program in saved.levels[0] for op in program.summary.fallbacks]
    if fallbacks and arguments.no_fallback:
        raise CompileError(f"--no-fallback, but PyTorch would have to run:{''.join(fallbacks)}")
    return saved, len(kernels_of(saved.levels[0][0]))


def _compiled(arguments: argparse.Namespace) -> tuple[Saved, int]:
    """The programs, and how many kernels the first has."""
    checkpoint = Checkpoint(arguments.model) if arguments.model.startswith("hf:") else None

    def build() -> tuple[Any, ...]:
        from mlirpipe.cli.models import load_model  # It imports torch, which a hit does not need.

        compiled = compile_example(load_model(arguments, True, checkpoint), arguments).compiled
        saved = compiled._saved(*[arguments.also_for] * bool(arguments.also_for))
        return saved.name, saved.target, saved.levels, len(compiled.kernels)

    if checkpoint is None:
        *fields, kernels = build()
    else:
        keywords = options.compile_keywords(arguments)
        given = {name: x for name, x in vars(arguments).items() if name not in _NOT_COMPILED}
        shared = {name: keywords[name] for name in ("target", "database", "pipeline")}
        *fields, kernels = compiled_once(
            checkpoint, (given, keywords), build, **shared, will_run=False
        )
    return Saved(*fields), kernels
