"""`mlirpipe.compile`: checks what it is given, and picks the way to compile it."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch
from torch_mlir import ir

from mlirpipe.api.compiled import Call, Compiled, deciding_device
from mlirpipe.api.linalg import CompiledLinalg
from mlirpipe.api.loading import Loaded
from mlirpipe.compiler.linalg import Linalg
from mlirpipe.compiler.source_cache import compiled_once
from mlirpipe.compiler.variants import (
    Options,
)
from mlirpipe.errors import InputError
from mlirpipe.import_.capture.capture import Model, example_arguments
from mlirpipe.import_.checkpoint import Checkpoint
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.precisions import Quantize
from mlirpipe.runtime.files.encoding import Encoder
from mlirpipe.runtime.files.saved import Saved
from mlirpipe.runtime.gpu.driver import require_gpu
from mlirpipe.runtime.program.arguments import Arguments


def compile(
    model: Model | Linalg,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    target: str = "auto",
    emulate: bool = False,
    database: str | PathLike[str] | None = None,
    pipeline: Pipeline | None = None,
    fallback: bool = True,
    exact: bool = False,
    dynamic_shapes: Any = None,
    quantize: Quantize = None,
    eager: str | Sequence[str] = (),
) -> "Compiled | CompiledLinalg | Loaded":
    """Compile `model` for inference, with a snapshot of its weights.

    `model` is an `nn.Module`, a function, an `ExportedProgram`, or a module of linalg or its path.
    For "hf:NAME", a Hugging Face base model, the result is as from `load`.
    `args` and `kwargs` are example inputs. `target` is "cpu", a level such as "x86-64-v3", "cuda"
    or an architecture such as "sm_80", whose kernels run on the CPU with checks on if `emulate` is
    set. `database` is the path of a tuning database, and `pipeline` replaces the target's own. With
    `fallback=False`, an op that PyTorch would have to run is an error. `exact=True` turns off the
    rewrites that change more than the order of rounding, such as Winograd.

    `dynamic_shapes` says which sizes one compile serves: as for `torch.export.export`, or with
    `True` all that the model lets vary. By default a size becomes dynamic once it has changed.
    `False` compiles each shape separately.

    `quantize` lowers the precision of layers: to "bf16", "int8", "int4", "int8-weights" or
    "int4-weights". A dict gives one of those, or "none", for each pattern of scopes.

    PyTorch runs the ops in the scopes that the patterns in `eager` select, and those under
    `torch.compiler.disable`.
    """
    options = Options(target, emulate, database, pipeline, fallback, exact, quantize, eager)
    if isinstance(model, str) and model.startswith("hf:"):
        return _of_checkpoint(
            model, example_arguments(torch.nn.Module(), args, kwargs), options, dynamic_shapes
        )
    if isinstance(model, ir.Module | str | PathLike):
        if kwargs:
            raise InputError("a module of linalg takes no keyword arguments")
        return CompiledLinalg(model, args, options)
    examples = example_arguments(model, args, kwargs)
    if (
        target == "cuda"
        and not emulate
        and not any(x.is_cuda for x in deciding_device(model, examples, options))
    ):
        require_gpu()
        raise InputError(
            'the target is "cuda", but the model and its inputs are on the CPU: move them'
        )
    return Compiled(model, examples, options, dynamic_shapes)


def _of_checkpoint(name: str, examples: Arguments, options: Options, dynamic_shapes: Any) -> Loaded:
    """It keeps no model with which to compile new shapes, so by default sizes vary."""
    checkpoint, call = Checkpoint(name), Call.of(examples)
    dynamic_shapes = True if dynamic_shapes is None else dynamic_shapes

    def build() -> tuple[Any, ...]:
        model = checkpoint.load()
        model.config.use_cache = False
        saved = Compiled(model, examples, options, dynamic_shapes)._saved()
        return saved.name, saved.target, saved.levels

    settings = Encoder().encode(call.structure), *call[1:], options, dynamic_shapes
    shared = {key: getattr(options, key) for key in ("target", "emulate", "database", "pipeline")}
    return Loaded(Saved(*compiled_once(checkpoint, settings, build, **shared)), options.emulate)
