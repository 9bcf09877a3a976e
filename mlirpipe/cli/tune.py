"""`mlirpipe tune`."""

import argparse
import contextlib
import json
import shlex
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from mlirpipe.api.autotune import tune
from mlirpipe.cli import generate, options
from mlirpipe.cli.models import load_model
from mlirpipe.cli.terminal import print_json, users_code
from mlirpipe.errors import Error, InputError
from mlirpipe.records.database import Database
from mlirpipe.runtime.files.replacing import replacing
from mlirpipe.tuning.search.strategies import SEARCHES

_CONNECT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_pipeline_options(parser)
    options.add_eager_option(parser)
    parser.add_argument(
        "--budget",
        metavar="SECONDS",
        type=options.positive(float),
        default=60.0,
        help="wall time, from when the model is loaded (default: 60)",
    )
    parser.add_argument(
        "--generator", action="store_true", help="tune hf:NAME or a folder for `mlirpipe generate`"
    )
    parser.set_defaults(emulate=False)
    parser.add_argument("--trials", type=int, help="stop after this many candidates")
    parser.add_argument(
        "--scope",
        metavar="PATTERN",
        action="append",
        default=[],
        help="tune only the kernels of these scopes; may be repeated",
    )
    parser.add_argument("--database", metavar="FILE", help="the tuning database to use")
    parser.add_argument("--search", choices=list(SEARCHES), default="guided")
    parser.add_argument("--seed", type=int, default=0, help="makes the proposals repeatable")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="build and time on a Dask cluster")
    parser.add_argument(
        "--tolerance",
        type=options.positive(float),
        help="search each layer's precision instead, within this relative L2 error of the outputs",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="write those precisions, for --quantize"
    )
    parser.add_argument(
        "--workload",
        metavar="FILE",
        help="real inputs: a list with the positional arguments of each call, from torch.save",
    )


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    if output and not arguments.tolerance:
        raise InputError("-o writes precisions, which only --tolerance searches")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise InputError(f"cannot write {output}: it must be a file in a folder that exists")
    pipeline, workload = options.pipeline_of(arguments), _workload(arguments.workload)
    database = Database(arguments.database).create()
    try:
        with _client(arguments.scheduler) as executor, contextlib.redirect_stdout(sys.stderr):
            if arguments.generator:
                model, args, kwargs, compiling = generate.compiled(arguments), None, None, {}
            else:
                model, args, kwargs = model_and_inputs(arguments)
                compiling = {"target": arguments.target, "exact": arguments.exact}
                compiling |= {"pipeline": pipeline, "quantize": options.quantize_of(arguments)}
                compiling |= options.size_keywords(arguments)
            report = tune(
                model,
                *(() if workload else (args, kwargs)),
                workload=workload,
                tolerance=arguments.tolerance,
                scopes=arguments.scope,
                eager=arguments.eager,
                budget=arguments.budget,
                trials=arguments.trials,
                database=database.path,
                search=arguments.search,
                seed=arguments.seed,
                executor=executor,
                progress=True,
                **compiling,
            )
    except KeyboardInterrupt:
        if not arguments.tolerance:
            print(f"\nFinished trials are in {database.path}. Run again to go on.", file=sys.stderr)
        raise
    if output:
        with replacing(output) as file:
            file.write(json.dumps(report.precisions, indent=2).encode() + b"\n")
    if arguments.json:
        print_json({"model": arguments.model, "database": str(database.path), **report.to_dict()})
    elif arguments.tolerance:
        use = (
            f"--quantize {shlex.quote(str(output))}" if output else "-o FILE, then --quantize FILE"
        )
        print(f"{report}" + f"\nTo compile with these precisions: {use}" * bool(report.precisions))
    else:
        print(f"{report}\nDatabase: {database.path}")
    if report.all_failed:
        raise Error("every trial failed: `mlirpipe records list --failures` has the reasons")
    return 0


def model_and_inputs(arguments: argparse.Namespace) -> tuple[Any, Any, Any]:
    if not arguments.model.endswith(".mlir"):
        example = load_model(arguments)
        return example.model, example.args, example.kwargs
    if arguments.shape or arguments.dtype:
        raise InputError("--shape and --dtype cannot change a .mlir file")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    return arguments.model, None, None


def _workload(path: str | None) -> list[Any] | None:
    if path is None:
        return None
    with users_code(f"could not load {path}"):
        calls = torch.load(path, weights_only=True)
    if not isinstance(calls, list | tuple) or not calls:
        raise InputError(f"{path} must hold a list with the arguments of at least one call")
    return list(calls)


def _client(address: str | None) -> contextlib.AbstractContextManager[Any]:
    if address is None:
        return contextlib.nullcontext()
    try:
        distributed = import_module("distributed")
    except ModuleNotFoundError:
        raise InputError("--scheduler needs Dask: pip install 'mlirpipe[dask]'") from None
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
