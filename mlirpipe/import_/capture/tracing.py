"""Runs one of PyTorch's tracers, and reports its failure at the user's own line."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlirpipe.errors import CompileError, Error
from mlirpipe.import_.capture.patches.export import (
    copying_without_guards,
    scanning_with_real_tensors,
)
from mlirpipe.import_.capture.patches.isolation import tracing_alone
from mlirpipe.import_.capture.patches.padding_masks import keeping_padding_masks
from mlirpipe.import_.failures import cause_of, reraise_interrupt
from mlirpipe.import_.graph.scopes import user_line

_NEEDS_DATA = re.compile(r"numpy|data pointer|data.dependent|FakeTensor|meta tensor", re.IGNORECASE)
"""In the errors of code that wants the values of the tensors that it is traced with."""
_ADVICE = (
    "it branches on data or reads a tensor's values in Python, which mlirpipe.compile "
    'cannot trace but torch.compile(model, backend="mlirpipe") can run. '
)


def needs_data(message: str) -> bool:
    """Whether a trace has failed, with this message, where eager would not."""
    return _ADVICE in message


@contextmanager
def tracing(failure: str) -> Iterator[None]:
    with (
        tracing_alone(),
        copying_without_guards(),
        scanning_with_real_tensors(),
        keeping_padding_masks(),
        reported(failure),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


@contextmanager
def reported(failure: str) -> Iterator[None]:
    """Reports any error in one line, with the user's own line of code."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        reraise_interrupt(error)
        kind, cause, advice = type(error).__name__, cause_of(error), ""
        if "DataDependent" in kind or _NEEDS_DATA.search(cause):
            advice = _ADVICE
        file, line = user_line("".join(traceback.format_tb(error.__traceback__)))
        raise CompileError(f"{failure} at {file}:{line}: {advice}{kind}: {cause}") from error
