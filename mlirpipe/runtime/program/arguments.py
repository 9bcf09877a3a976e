"""The arguments of one call, taken apart."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlirpipe.errors import InputError
from mlirpipe.runtime.program.structure import Structure, flatten, unflatten


class Arguments(NamedTuple):
    structure: Structure
    keywords: tuple[str, ...]
    tensors: list[Any]
    mutables: list[Any]

    @classmethod
    def of(
        cls, args: tuple[Any, ...], kwargs: dict[str, Any], takes_arrays: bool = False
    ) -> "Arguments":
        """With `takes_arrays`, NumPy's arrays count as tensors."""
        keywords, tensors, mutables = tuple(sorted(kwargs)), list[Any](), list[Any]()
        values = (*args, *[kwargs[name] for name in keywords])
        structure = flatten(values, tensors, mutables, (np.ndarray,) * takes_arrays)
        try:
            hash(structure)
        except TypeError as error:
            if "numpy.ndarray" in str(error):
                raise InputError(
                    "an input is a numpy.ndarray; pass a tensor, as from torch.from_numpy(array)"
                ) from None
            raise InputError(f"inputs must be tensors or plain values; got an {error}") from None
        for tensor in (each for each in tensors if not isinstance(each, np.ndarray)):
            if str(tensor.layout) != "torch.strided" or tensor.is_nested:
                raise InputError("sparse and nested tensors cannot be inputs")
        return cls(structure, keywords, tensors, mutables)

    def with_tensors(self, tensors: Sequence[Any], mutables: list[Any]) -> tuple[Any, Any]:
        """A copy of the call's `args` and `kwargs` that holds `tensors`."""
        values = unflatten(self.structure, iter(tensors), mutables)
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))
