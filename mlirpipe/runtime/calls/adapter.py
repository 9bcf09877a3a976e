"""What a native entry needs of a library of tensors, and those needs met by NumPy."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlirpipe.errors import InputError
from mlirpipe.runtime import forks
from mlirpipe.runtime.cpu.image import DTYPES, kind_of, names_of
from mlirpipe.runtime.cpu.native import python_host
from mlirpipe.runtime.cpu.native.language import array
from mlirpipe.runtime.program.named import find_operator
from mlirpipe.runtime.program.program import Layout, Stored, span

NOT_A_TENSOR = 0, 0, 0, False
_OPENMP = {
    "openmp_parallel": "GOMP_parallel",
    "openmp_thread": "omp_get_thread_num",
    "openmp_threads": "omp_get_num_threads",
    "openmp_barrier": "GOMP_barrier",
}


class NeedsTorch(InputError):
    def __init__(self, work: str) -> None:
        super().__init__(f"the program needs PyTorch, which is not installed, for {work}")


class Adapter:
    """For NumPy's arrays. `torch_adapter` has the subclass for torch's tensors."""

    count_writes: Callable[[Sequence[Any]], None] | None = None

    def __init__(self, **others: Any) -> None:
        """`others` are further fields of the native record: objects, or addresses as ints."""
        methods = ("describe", "make", "view", "copy", "clone", "thread_count")
        self._fields = {name: getattr(self, name) for name in methods}
        self._fields |= {"quick_dtypes": {}, "profiler": {}, "profiler_flag": "", **others}
        self._record = array(self._words())
        self.address = ctypes.addressof(self._record)

    def layout(self, tensor: Any) -> Layout:
        strides = tuple(stride // tensor.itemsize for stride in tensor.strides)
        return Layout(tensor.shape, tensor.dtype.name, strides)

    def describe(self, item: Any) -> tuple[int, ...]:
        """The first fields of `native.Tensor`, and then its dims."""
        if not isinstance(item, np.ndarray):
            return NOT_A_TENSOR
        is_plain = item.flags.aligned and item.dtype.isnative and min((0, *item.strides)) >= 0
        return self._description(self.layout(item), item.ctypes.data if is_plain else 0)

    def make(self, shape: Sequence[int], strides: Sequence[int], kind: int) -> Any:
        if (name := names_of(kind)[0]) == "bfloat16":
            raise InputError(
                "the program returns bfloat16, which NumPy lacks: pass torch's tensors"
            )
        return self.view(shape, strides, (np.empty(span(shape, strides), name), 0))

    def view(self, shape: Sequence[int], strides: Sequence[int], place: tuple[Any, int]) -> Any:
        """`place` is a tensor, and how many elements after its first the view starts."""
        base, offset = place
        steps = [stride * base.itemsize for stride in strides]
        rest = np.lib.stride_tricks.as_strided(base, [offset + 1], [base.itemsize])[offset:]
        return np.lib.stride_tricks.as_strided(rest, shape, steps)

    def copy(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def clone(self, item: Any) -> Any:
        return item.copy("K") if isinstance(item, np.ndarray) else item

    def constant(self, value: Any) -> Any:
        """A program's constant as this library's object, or else as `Stored`."""
        return value

    def operator(self, name: str) -> Callable[..., Any]:
        if not name.startswith(("_operator:", "builtins:", "math:")):
            raise NeedsTorch(name)
        return find_operator(name)

    def thread_count(self) -> int:
        """Where torch is loaded its threads are shared, and elsewhere the runtime has its own."""
        if (torch := sys.modules.get("torch")) is None:
            given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
            return max(int(given), 1) if given.isdigit() else len(os.sched_getaffinity(0))
        if "openmp_parallel" not in self._fields and (library := forks.openmp()):
            for field, name in _OPENMP.items():
                self._fields[field] = ctypes.cast(library[name], ctypes.c_void_p).value
            self._record[:] = self._words()
        forks.avoid_dead_pool()
        return torch.get_num_threads()

    def _description(self, layout: Layout, address: int) -> tuple[int, ...]:
        """With no `address`, a kernel reads a copy."""
        shape, dtype, strides, device = layout
        is_empty = 0 in shape
        is_readable = device == "cpu" and dtype in DTYPES and (is_empty or address != 0)
        dims = (number for pair in zip(shape, strides, strict=True) for number in pair)
        return 0 if is_empty else address, kind_of(dtype, device), len(shape), is_readable, *dims

    def _words(self) -> list[int]:
        fields = {name: x if isinstance(x, int) else id(x) for name, x in self._fields.items()}
        return python_host.Adapter.words(**fields)


def data_address(tensor: Any) -> int:
    return tensor.memory.ctypes.data if isinstance(tensor, Stored) else tensor.data_ptr()


NUMPY = Adapter()


def present_adapter() -> Adapter:
    """torch's if that has been imported, and else NumPy's."""
    return torch_adapter() if sys.modules.get("torch") else NUMPY


def torch_adapter() -> Any:
    with forks.native_state:  # Or a fork could leave a child waiting for this import.
        from mlirpipe.runtime.torch.adapter import TORCH

    return TORCH
