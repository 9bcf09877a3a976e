"""The matmuls that a plan leaves to cuBLAS, which torch calls for it."""

import functools
import operator
from collections.abc import Sequence

import torch

from mlirpipe.runtime.gpu.driver import Pointer, Values
from mlirpipe.runtime.program.program import span

_DTYPES = {
    "f16": torch.half,
    "bf16": torch.bfloat16,
    "tf32": torch.float,
    "f32": torch.float,
    "f64": torch.double,
}


class LibraryProduct:
    """Each operand is a pointer, and the positions of its shape and then its strides."""

    def __init__(
        self, dtype: str, device: torch.device, operands: Sequence[tuple[Pointer, Sequence[int]]]
    ) -> None:
        self._is_rounded, self._dtype, self._device = dtype == "tf32", _DTYPES[dtype], device
        self._operands = [operator.itemgetter(p.base, p.offset, *dims) for p, dims in operands]

    def launch(self, values: Values) -> None:
        """With the precision that held when compiling, whatever torch's setting is now."""
        left, right, result = [_at(self._device, self._dtype, *of(values)) for of in self._operands]
        matmul = torch.backends.cuda.matmul
        if self._dtype != torch.float or self._is_rounded == (matmul.fp32_precision == "tf32"):
            torch.bmm(left, right, out=result)
            return
        setting = matmul.fp32_precision
        matmul.fp32_precision = "tf32" if self._is_rounded else "ieee"
        try:
            torch.bmm(left, right, out=result)
        finally:
            matmul.fp32_precision = setting


@functools.lru_cache(maxsize=1 << 12)
@torch.inference_mode(False)
def _at(
    device: torch.device, dtype: torch.dtype, base: int, offset: int, *dims: int
) -> torch.Tensor:
    """A tensor that does not own its memory, and so can be kept for the next call."""
    shape, strides = dims[: len(dims) // 2], dims[len(dims) // 2 :]
    nbytes = span(shape, strides) * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(base + offset, device, nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
