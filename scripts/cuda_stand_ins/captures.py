"""The work in torch's CUDA graphs. Unlike on a GPU, it is also done while it is captured."""

import ctypes
import functools
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

LIBRARY = ctypes.CDLL("libcuda.so.1")
_FAILED = 999
"""`CUDA_ERROR_UNKNOWN`, and `cudaErrorUnknown`."""
_work: dict[int, list[Callable[[], None]]] = defaultdict(list)
_callbacks: list[Any] = []


def for_c(function: Callable[..., int | None], parameters: Sequence[Any]) -> int:
    """The address of a C function that returns a status. ctypes would swallow an exception."""

    @ctypes.CFUNCTYPE(ctypes.c_int, *parameters)
    def call(*arguments: Any) -> int:
        try:
            return function(*arguments) or 0
        except BaseException:
            traceback.print_exc()
            return _FAILED

    _callbacks.append(call)
    return ctypes.cast(call, ctypes.c_void_p).value or 0


def record(work: Callable[[], None], stream: int) -> None:
    """If this stream is being captured, its graph will do `work` at each replay."""
    if graph := LIBRARY.stand_in_capture(ctypes.c_void_p(stream)):
        _work[graph].append(work)


@functools.partial(for_c, parameters=[ctypes.c_long])
@torch.inference_mode()
def _replay(graph: int) -> None:
    for work in _work[graph]:
        work()


ctypes.c_void_p.in_dll(LIBRARY, "stand_in_replay").value = _replay
