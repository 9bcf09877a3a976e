"""Gets a runnable program for MODEL: compiled now, or loaded with no compiler."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import mlirpipe
from mlirpipe.cli.options import compile_keywords
from mlirpipe.cli.terminal import progress
from mlirpipe.errors import InputError
from mlirpipe.generation.generator import Generator
from mlirpipe.runtime.cpu.architectures import is_cpu_level

if TYPE_CHECKING:
    from mlirpipe.cli.models import Example

_FOR_COMPILING = (
    *("shape", "dtype", "quantize", "dynamic", "exact", "database", "no_fallback"),
    *("load_pass_plugin", "pass_pipeline", "eager"),
)


@dataclass(frozen=True)
class Prepared:
    compiled: Any
    target: str
    seconds: float
    """How long compiling or loading took."""
    fresh_inputs: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]
    example: "Example | None"
    """None for a saved program."""


def prepare(arguments: argparse.Namespace) -> Prepared:
    if arguments.model.endswith(".mlp") and not arguments.model.startswith("hf:"):
        return _load_saved(arguments)
    from mlirpipe.cli.models import load_model

    return compile_example(load_model(arguments), arguments)


def compile_example(example: "Example", arguments: argparse.Namespace) -> Prepared:
    keywords, start = compile_keywords(arguments), time.perf_counter()
    with progress("Compiling"):
        compiled = mlirpipe.compile(*example.given, **keywords)
    return Prepared(
        compiled,
        compiled._first.target.name,
        time.perf_counter() - start,
        example.fresh_inputs,
        example,
    )


def use_threads(count: int | None) -> None:
    """Whether or not torch is loaded."""
    if count:
        os.environ["OMP_NUM_THREADS"] = str(count)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(count)


def _load_saved(arguments: argparse.Namespace) -> Prepared:
    for option in _FOR_COMPILING:
        if getattr(arguments, option):
            flag = "--" + option.replace("_", "-")
            raise InputError(f"{flag} applies to compiling, and {arguments.model} is compiled")
    use_threads(arguments.threads)
    start = time.perf_counter()
    with progress(f"Loading {arguments.model}"):
        loaded = mlirpipe.load(arguments.model, emulate=arguments.emulate)
    seconds = time.perf_counter() - start
    if isinstance(loaded, Generator):
        raise InputError(f"{arguments.model} is a generator: use `mlirpipe generate`")
    if is_cpu_level(arguments.target):
        raise InputError(f"a CPU level applies to compiling, and {arguments.model} is compiled")
    if arguments.target not in ("auto", loaded.target, "cpu" if loaded.target == "cpu" else "cuda"):
        raise InputError(f"{arguments.model} was built for {loaded.target}, not {arguments.target}")
    return Prepared(loaded, loaded.target, seconds, loaded.example_inputs, None)
