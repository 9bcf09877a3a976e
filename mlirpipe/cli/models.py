"""Loads what MODEL names: `model.pt2`, `file.py:function`, `hf:NAME` or `model.mlir`."""

import argparse
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from mlirpipe.cli.exported import load_exported
from mlirpipe.cli.hugging_face import load_pretrained
from mlirpipe.cli.linalg import read_linalg
from mlirpipe.cli.terminal import progress, users_code
from mlirpipe.compiler import targets
from mlirpipe.errors import InputError
from mlirpipe.import_.capture.capture import example_arguments, root_module
from mlirpipe.import_.checkpoint import Checkpoint
from mlirpipe.runtime.program.arguments import Arguments

_FORMS = "MODEL is model.pt2, file.py:function, hf:NAME or model.mlir"


@dataclass(frozen=True)
class Example:
    """A model with its inputs."""

    name: str
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    evaluation: Callable[..., Any] | None = None
    """For a file of linalg, whose path is `model`: its evaluation by torch, if there is one."""

    @property
    def is_linalg(self) -> bool:
        return isinstance(self.model, Path)

    @property
    def given(self) -> tuple[Any, ...]:
        """The positional arguments for `compile`."""
        return (self.model,) if self.is_linalg else (self.model, self.args, self.kwargs)

    @cached_property
    def eager(self) -> Any:
        """What results are compared with, if anything."""
        if self.is_linalg:
            return self.evaluation
        return self.model.module() if isinstance(self.model, ExportedProgram) else self.model

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes of its weights."""
        root = None if self.is_linalg else root_module(self.eager)
        return set() if root is None else {weight.dtype for weight in root.parameters()}

    def fresh_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies of `args` and `kwargs`, since a model may change them."""
        arguments = Arguments.of(self.args, self.kwargs)
        return arguments.with_tensors([t.detach().clone() for t in arguments.tensors], [])


def load_model(
    arguments: argparse.Namespace, on_device: bool = True, checkpoint: Checkpoint | None = None
) -> Example:
    """Load MODEL, given the options of `add_model_options`. `on_device` moves it to its GPU.

    `checkpoint` is that of `hf:NAME`, if it has been found already.
    """
    name, target = arguments.model, arguments.target
    emulate = getattr(arguments, "emulate", False)
    is_for_gpu = targets.resolve("cpu" if target == "auto" else target, emulate).name != "cpu"
    moves = on_device and is_for_gpu and not emulate and torch.cuda.is_available()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    if name.endswith(".mlir") and not name.startswith("hf:"):
        if arguments.shape or arguments.dtype:
            raise InputError("--shape and --dtype cannot change a .mlir file")
        with progress(f"Loading {name}"):
            given, evaluation = read_linalg(name)
        args = tuple(tensor.cuda() if moves else tensor for tensor in given)
        return Example(name, Path(name), args, {}, evaluation)
    with progress(f"Loading {name}"), users_code(f"could not load {name}"):
        torch.manual_seed(0)
        if name.startswith("hf:"):
            model, inputs = _from_checkpoint(checkpoint or Checkpoint(name), arguments)
        else:
            model, inputs = _load(name, arguments.shape)
        tensors = inputs.tensors
        if arguments.dtype and not name.startswith("hf:"):
            tensors = _convert(model, tensors, getattr(torch, arguments.dtype))
        if moves:
            model, tensors = _on_gpu(model), [tensor.cuda() for tensor in tensors]
    return Example(name, model, *inputs.with_tensors(tensors, []))


def _from_checkpoint(checkpoint: Checkpoint, options: argparse.Namespace) -> tuple[Any, Arguments]:
    model, kwargs = load_pretrained(checkpoint, options.shape, options.dtype)
    if list(kwargs) == [_first_parameter(model)]:
        return model, Arguments.of(tuple(kwargs.values()), {})
    return model, Arguments.of((), kwargs)


def _load(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[Any, Arguments]:
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        model, args, keywords = _from_function(_existing(file), function)
    elif name.endswith(".py"):
        raise InputError(f"name the function that returns the model, as in {name}:build")
    elif name.endswith(".mlp"):
        raise InputError(f"{name} is a saved program, and this command needs the model: {_FORMS}")
    elif name.endswith(".pt2"):
        model, args, keywords = load_exported(_existing(name), None), None, None
    elif file.endswith(".pt2"):
        model, args, keywords = load_exported(_existing(file), function), None, None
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
