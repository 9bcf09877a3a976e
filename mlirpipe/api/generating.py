"""`mlirpipe.compile_generator`. A checkpoint that is in the cache needs neither torch nor MLIR."""

import contextlib
import functools
from dataclasses import replace
from os import PathLike
from typing import Any

from mlirpipe.compiler.source_cache import compiled_once
from mlirpipe.errors import InputError
from mlirpipe.generation.generator import Generator
from mlirpipe.import_.checkpoint import Checkpoint
from mlirpipe.precisions import Precisions, Quantize
from mlirpipe.runtime.files.saved import Saved


def compile_generator(
    model: Any,
    *,
    quantize: Quantize = None,
    target: str = "auto",
    emulate: bool = False,
    database: str | PathLike[str] | None = None,
    pipeline: Any = None,
    tokenizer: Any = None,
    dtype: Any = None,
) -> Generator:
    """Compile a model for `generate` and `chat`, once for every prompt, batch and length.

    `model` is a transformers model, "hf:NAME" or a folder. `tokenizer` replaces the one that is
    stored with it, and `dtype` that of a checkpoint. The other arguments are as for `compile`.
    """
    options: dict[str, Any] = {
        "target": target,
        "emulate": emulate,
        "database": database,
        "pipeline": pipeline,
    }
    if not isinstance(model, str | PathLike):
        if dtype is not None:
            raise InputError("dtype is for a checkpoint: convert a model with model.to(dtype)")
        made = _compilation(model, tokenizer, None, quantize=quantize, **options)
        return Generator(made.saved(), lambda: made, emulate)
    dtype = dtype and str(dtype).removeprefix("torch.")
    if dtype not in (None, "float32", "float16", "bfloat16", "float64"):
        raise InputError(f"dtype must be float32, float16, bfloat16 or float64, not {dtype}")
    checkpoint = Checkpoint(model)

    def compilation() -> Any:
        import torch

        loaded = checkpoint.load(_auto_class(checkpoint.config), dtype and getattr(torch, dtype))
        return _compilation(loaded, tokenizer, checkpoint, quantize=quantize, **options)

    def build() -> Any:
        saved = compilation().saved()
        return saved.name, saved.target, saved.levels, saved.generator

    settings = "generator", Precisions.of(quantize), dtype, tokenizer is None
    name, built_for, levels, spec = compiled_once(checkpoint, settings, build, **options)
    if tokenizer is not None:
        from mlirpipe.generation.compiling import saved_tokenizer

        spec = replace(spec, tokenizer=saved_tokenizer(tokenizer))
    return Generator(
        Saved(name, built_for, levels, generator=spec), functools.cache(compilation), emulate
    )


def _compilation(model: Any, tokenizer: Any, source: Checkpoint | None, **options: Any) -> Any:
    from mlirpipe.generation.compiling import Compilation, Options

    if tokenizer is None and (name := getattr(model, "name_or_path", "")):
        # Without one, a generator still works on tokens, and `chat` says what it lacks.
        with contextlib.suppress(OSError, ValueError, ImportError):
            tokenizer = (source or Checkpoint(f"hf:{name}")).pretrained("AutoTokenizer")
    return Compilation(model, tokenizer, Options(**options, waits=False))


def _auto_class(config: dict[str, Any]) -> str:
    if not config.get("is_encoder_decoder"):
        return "AutoModelForCausalLM"
    return "AutoModelForSpeechSeq2Seq" if "num_mel_bins" in config else "AutoModelForSeq2SeqLM"
