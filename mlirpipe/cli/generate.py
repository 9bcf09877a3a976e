"""`mlirpipe generate`."""

import argparse
import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlirpipe
from mlirpipe.cli import options
from mlirpipe.cli.programs import use_threads
from mlirpipe.cli.terminal import progress
from mlirpipe.errors import InputError
from mlirpipe.generation.generator import Generator

_KEYWORDS = {
    "max_new_tokens": (int, "the most tokens of a reply (default: until it ends)"),
    "temperature": (float, "sample at this temperature; 0 takes the likeliest token"),
    "top_k": (int, "sample from so many of the likeliest tokens"),
    "top_p": (float, "sample from the likeliest tokens that have this probability together"),
    "min_p": (float, "sample from the tokens that have this share of the best one's probability"),
    "repetition_penalty": (float, "above 1, tokens that the text has already are less likely"),
    "seed": (int, "makes sampling repeat"),
    "prompt_lookup_num_tokens": (int, "guess up to so many tokens from the text so far"),
}
_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}
_FOR_COMPILING = ("target", "dtype", "quantize", "database", "load_pass_plugin", "pass_pipeline")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="hf:NAME, a folder, or a saved generator")
    parser.add_argument(
        "--prompt", metavar="TEXT", help="answer this (default: chat, or answer what is piped in)"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message of the chat")
    for name, (kind, purpose) in _KEYWORDS.items():
        parser.add_argument(_flag(name), type=kind, metavar="N", help=purpose)
    parser.add_argument("--dtype", choices=options.DTYPES, help="convert the weights to this")
    options.add_quantize_option(parser)
    options.add_pipeline_options(parser)
    parser.add_argument("--database", metavar="FILE", help="the tuning database to use")
    parser.add_argument("--threads", type=options.positive(int), help="CPU threads (default: all)")
    parser.add_argument(
        "--target", default="auto", help="cpu, cuda, or an architecture such as sm_80"
    )
    parser.add_argument("--emulate", action="store_true", help="run GPU kernels on the CPU")


def run(arguments: argparse.Namespace) -> int:
    keywords = {n: value for n in _KEYWORDS if (value := getattr(arguments, n)) is not None}
    if keywords.keys() & _SAMPLING:
        keywords["do_sample"] = keywords.get("temperature") != 0
    generator = _loaded(arguments) if Path(arguments.model).is_file() else compiled(arguments)
    can_chat = bool((text := generator._spec.tokenizer) and text.chat_templates)
    if arguments.system and not can_chat:
        raise InputError(f"--system needs a chat template, and {arguments.model} has none")
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []

    def answer(prompt: str) -> None:
        if not can_chat:
            _show(generator.complete(prompt, **keywords), [])
            return
        pieces = generator.chat([*messages, {"role": "user", "content": prompt}], **keywords)
        reply: list[str] = []
        try:
            _show(pieces, reply)
        finally:
            messages.append({"role": "user", "content": prompt})
            messages.append({"role": "assistant", "content": "".join(reply)})

    if arguments.prompt is not None or not sys.stdin.isatty():
        answer(_piped() if arguments.prompt is None else arguments.prompt)
        return 0
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 -- `input` then edits lines.
    print("Ctrl-C stops a reply, and Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if prompt := input("> ").strip():
                with contextlib.suppress(KeyboardInterrupt):
                    answer(prompt)
    print()
    return 0


def compiled(arguments: argparse.Namespace) -> Generator:
    if arguments.model.endswith(".mlp") and not Path(arguments.model).exists():
        raise InputError(f"there is no file {arguments.model}")
    for name in ("shape", "exact"):
        if getattr(arguments, name, None):
            raise InputError(f"--{name} does not apply to a generator")
    use_threads(arguments.threads)
    has_pipeline = arguments.load_pass_plugin or arguments.pass_pipeline
    with progress("Compiling"):
        return mlirpipe.compile_generator(
            arguments.model,
            quantize=options.quantize_of(arguments),
            pipeline=options.pipeline_of(arguments) if has_pipeline else None,
            **{
                name: getattr(arguments, name)
                for name in ("target", "emulate", "database", "dtype")
            },
        )


def _loaded(arguments: argparse.Namespace) -> Generator:
    for name in _FOR_COMPILING:
        if getattr(arguments, name) not in (None, [], "auto"):
            raise InputError(
                f"{_flag(name)} applies to compiling, and {arguments.model} is compiled"
            )
    use_threads(arguments.threads)
    loaded: Any = mlirpipe.load(arguments.model, emulate=arguments.emulate)
    if not isinstance(loaded, Generator):
        raise InputError(f"{arguments.model} is not a generator: compile it with --generator")
    return loaded


def _piped() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"the prompt is not UTF-8: {error}") from None


def _show(pieces: Iterable[str], shown: list[str]) -> None:
    try:
        for piece in pieces:
            shown.append(piece)
            print(piece, end="", flush=True)
    finally:
        print()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
