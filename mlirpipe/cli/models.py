"""Loads what MODEL names: `model.pt2`, `file.py:function` or `hf:NAME`."""

import argparse
import importlib.util
import inspect
import logging
import sys
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from mlirpipe.cli.hugging_face import load_pretrained
from mlirpipe.cli.terminal import progress, users_code
from mlirpipe.compiler import targets
from mlirpipe.errors import InputError
from mlirpipe.import_.capture import call_arguments, example_arguments, root_module
from mlirpipe.runtime.runner import Arguments

_FORMS = "MODEL is model.pt2, file.py:function or hf:NAME"


@dataclass(frozen=True)
class Example:
    """A model with its inputs."""

    name: str
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def eager(self) -> Callable[..., Any]:
        return self.model.module() if isinstance(self.model, ExportedProgram) else self.model

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Those of its weights."""
        root = root_module(self.eager)
        return set() if root is None else {weight.dtype for weight in root.parameters()}

    def fresh_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies of `args` and `kwargs`, since a model may change them."""
        arguments = Arguments.of(self.args, self.kwargs)
        return call_arguments(arguments, [t.detach().clone() for t in arguments.tensors], [])


def load_model(arguments: argparse.Namespace, on_device: bool = True) -> Example:
    """`arguments` has `options.add_model_options`. `on_device` moves it to the target's GPU."""
    name, target = arguments.model, arguments.target
    emulate = getattr(arguments, "emulate", False)
    targets.resolve("cpu" if target == "auto" else target, emulate)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    with progress(f"Loading {name}"), users_code(f"could not load {name}"):
        torch.manual_seed(0)
        model, inputs = _load(name, arguments.shape)
        tensors = inputs.tensors
        if arguments.dtype:
            tensors = _convert(model, tensors, getattr(torch, arguments.dtype))
        wants_gpu = on_device and target not in ("auto", "cpu") and not emulate
        if wants_gpu and torch.cuda.is_available():
            model, tensors = _on_gpu(model), [tensor.cuda() for tensor in tensors]
    return Example(name, model, *call_arguments(inputs, tensors, []))


def _load(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[Any, Arguments]:
    if name.startswith("hf:"):
        model, kwargs = load_pretrained(name.removeprefix("hf:"), shapes)
        if list(kwargs) == [_first_parameter(model)]:
            return model, Arguments.of(tuple(kwargs.values()), {})
        return model, Arguments.of((), kwargs)
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        model, args, keywords = _from_function(_existing(file), function)
    elif name.endswith(".py"):
        raise InputError(f"name the function that returns the model, as in {name}:build")
    elif name.endswith(".mlp"):
        raise InputError(f"{name} is a saved program, and this command needs the model: {_FORMS}")
    elif name.endswith(".pt2"):
        model, args, keywords = _from_archive(_existing(name)), None, None
    else:
        raise InputError(f"cannot tell what {name!r} is: {_FORMS}")
    inputs = example_arguments(model, args, keywords)
    if len(shapes) > len(inputs.tensors):
        raise InputError(f"{len(shapes)} shapes were given for {len(inputs.tensors)} inputs")
    for position, shape in enumerate(shapes):
        inputs.tensors[position] = _random_like(inputs.tensors[position], shape)
    return model, inputs


def _first_parameter(model: torch.nn.Module) -> str:
    return next(iter(inspect.signature(model.forward).parameters))


def _existing(name: str) -> Path:
    if not Path(name).is_file():
        raise InputError(f"there is no file {name}")
    return Path(name)


def _from_archive(path: Path) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is damaged, or was not written by torch.export.save")
    # torch logs the real cause with a traceback, and raises an error that points at the log.
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        causes.extend(filter(None, (record.exc_info or ())[1:2]))
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep_cause)
    try:
        return torch.export.load(path)
    except Exception as error:
        raise (causes or [error])[0] from None
    finally:
        logger.removeFilter(keep_cause)


def _from_function(path: Path, function: str) -> tuple[Any, Any, Any]:
    # As for a script, the modules beside it can be imported.
    sys.path.insert(0, str(path.resolve().parent))
    name = f"_model_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(build := getattr(module, function, None)):
        raise InputError(f"{path} has no function {function!r}")
    built = build()
    if isinstance(built, ExportedProgram):
        return built, None, None
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise InputError(
            f"{path}:{function} must return (model, args) or (model, args, kwargs), "
            f"not a {type(built).__name__}"
        )
    return built[0], built[1], built[2] if len(built) == 3 else None


def _random_like(example: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Integers are drawn from the example's own, so that indices stay in range."""
    if example.is_floating_point():
        return torch.randn(shape, dtype=example.dtype, device=example.device)
    return example.flatten()[torch.randint(example.numel(), shape)]


def _convert(model: Any, tensors: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    if isinstance(model, ExportedProgram):
        raise InputError("--dtype cannot change an exported program: export it in that dtype")
    if (root := root_module(model)) is not None:
        root.to(dtype)
    return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]


def _on_gpu(model: Any) -> Any:
    if isinstance(model, ExportedProgram):
        return move_to_device_pass(model, "cuda")
    if (root := root_module(model)) is not None:
        root.cuda()
    return model
