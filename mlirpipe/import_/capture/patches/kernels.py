"""Swaps the Python kernels that PyTorch's ops run while they are traced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

Kernels = dict[tuple[OpOverload, DispatchKey], Callable[..., Tensor] | None]
"""The Python kernel for each op and dispatch key, or None where PyTorch's C++ one runs."""

DECOMPOSING_KEYS = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
"""A kernel for both of these takes an op apart before autograd sees it."""


@contextmanager
def lending(kernels: Kernels) -> Iterator[None]:
    own = {(op, key): op.py_kernels.get(key) for op, key in kernels}
    try:
        _install(kernels)
        yield
    finally:
        _install(own)


def _install(kernels: Kernels) -> None:
    for (op, key), kernel in kernels.items():
        if kernel is None:
            op.py_kernels.pop(key, None)
        else:
            op.py_kernels[key] = kernel
        op._dispatch_cache.clear()
