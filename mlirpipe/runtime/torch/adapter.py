"""Lets a native entry take and make torch's tensors, and call its ops."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda
from torch.autograd import profiler

from mlirpipe.errors import InputError
from mlirpipe.runtime.calls.adapter import NOT_A_TENSOR, NUMPY, Adapter
from mlirpipe.runtime.cpu.image import DTYPES, kind_of, names_of
from mlirpipe.runtime.program.named import find_operator
from mlirpipe.runtime.program.program import Layout, Stored, span
from mlirpipe.runtime.torch.specs import TensorSpec

_DLTENSOR_FROM_OBJECT = 5
"""The word of DLPack's exchange API that holds that function, in version 1."""


class TorchAdapter(Adapter):
    count_writes = staticmethod(torch._C._increment_version)

    def __init__(self) -> None:
        super().__init__(
            # In deterministic mode, PyTorch fills new memory.
            is_poisoning=torch._C._get_deterministic_algorithms,
            quick_make=_empty_strided_cpu,
            quick_make_on_gpu=_empty_strided_cuda,
            current_gpu=getattr(torch._C, "_cuda_getDevice", 0),
            quick_dtypes={kind_of(name, "cpu"): getattr(torch, name) for name in DTYPES},
            profiler=vars(profiler),
            profiler_flag="_is_profiler_enabled",
            **_reading_through_dlpack(),
        )

    def layout(self, tensor: Any) -> Layout:
        return TensorSpec.of(tensor).layout

    def describe(self, item: Any) -> tuple[int, ...]:
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided or item.is_nested:
            return NOT_A_TENSOR
        is_plain = torch._C._has_storage(item) and not (item.is_neg() or item.is_conj())
        has_data = is_plain and item.untyped_storage().device.type != "meta"
        try:
            address = item.data_ptr() if has_data else 0
        except RuntimeError:  # Some wrappers have a storage that refuses this.
            address = 0
        return self._description(self.layout(item), address)

    def make(self, shape: Sequence[int], strides: Sequence[int], kind: int) -> Any:
        dtype, device = _dtype_and_device(kind)
        made = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        # Now that torch has started this GPU, native code can make the next ones itself.
        if made.is_cuda and dtype in self._fields["quick_dtypes"].values():
            self._fields["quick_dtypes"][kind] = dtype
        return made

    def view(self, shape: Sequence[int], strides: Sequence[int], place: tuple[Any, int]) -> Any:
        base, offset = place
        base = base.detach() if base.requires_grad else base
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    def copy(self, target: Any, source: Any) -> None:
        if source.numel() and not self.describe(source.clone() if _is_lazy(source) else source)[0]:
            raise InputError(f"a kernel cannot read a {type(source).__name__} that holds no data")
        target.detach().copy_(source.detach())

    def clone(self, item: Any) -> Any:
        return item.detach().clone() if isinstance(item, torch.Tensor) else item

    def constant(self, value: Any) -> Any:
        return as_tensor(value)

    def from_array(self, item: Any) -> Any:
        """It shares the array's memory if it can."""
        if not isinstance(item, np.ndarray):
            return item
        is_usable = item.flags.writeable and NUMPY.describe(item)[0]
        return torch.from_numpy(item if is_usable else np.array(item, item.dtype.name))

    def operator(self, name: str) -> Callable[..., Any]:
        """It records no gradients, and the casts that autocast asked for are in the program."""
        if isinstance(function := find_operator(name), torch._ops.OpOverload):
            function = function._op  # Its own `__call__` is a Python function that only calls this.
        elif function is getitem:  # It picks one of an op's results.
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            if not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()):
                return function(*args, **kwargs)
            with torch._C._DisableAutocast(), torch.set_grad_enabled(False):
                return function(*args, **kwargs)

        return call


@functools.cache
def _dtype_and_device(kind: int) -> tuple[torch.dtype, torch.device]:
    dtype, device = names_of(kind)
    return getattr(torch, dtype), torch.device(device)


def _is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it has values, which a copy holds and its own memory does not."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def as_tensor(value: Any) -> Any:
    """What is `Stored` as a tensor that shares its memory. Anything else as it is."""
    is_stored = isinstance(value, Stored)
    return laid_out(on_device(value.memory, "cpu"), value.layout) if is_stored else value


# A buffer that is made in inference mode could not be updated outside it.
@torch.inference_mode(False)
def on_device(memory: np.ndarray, device: str) -> torch.Tensor:
    return torch.from_numpy(memory).to(device)


@torch.inference_mode(False)
def laid_out(memory: torch.Tensor, layout: Layout) -> torch.Tensor:
    spec = TensorSpec.from_layout(layout)
    if 0 in spec.shape:
        return spec.empty()
    return memory.view(spec.dtype).as_strided(spec.shape, spec.strides)


def place_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors of which `memory_of` gives the same."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise InputError("cannot save a program that holds a sparse, quantized or meta tensor")
    length = span(tensor.shape, tensor.stride())
    return tensor.device, tensor.data_ptr(), length, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def memory_of(tensor: torch.Tensor) -> np.ndarray:
    """Its bytes on the CPU, from its first element to its last."""
    elements = tensor.detach().as_strided([span(tensor.shape, tensor.stride())], [1])
    return elements.resolve_conj().resolve_neg().cpu().view(torch.uint8).numpy()


def current_gpu() -> str | None:
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else None


def _reading_through_dlpack() -> dict[str, Any]:
    """An older torch has no such API. `describe` then reads each tensor, a microsecond slower."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return {}
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    api = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    if api[0] & 0xFFFFFFFF != 1 or not api[_DLTENSOR_FROM_OBJECT]:
        return {}
    return {
        "to_dlpack": api[_DLTENSOR_FROM_OBJECT],
        "tensor_type": torch.Tensor,
        "parameter_type": torch.nn.Parameter,
        "is_negated": torch.Tensor.is_neg,
    }


TORCH = TorchAdapter()
