"""Tensors that a model assigns to itself as it runs, as in `self.total = self.total + x`.

`torch.export` follows these only for the buffers of the outermost module, and forgets the others.
"""

from typing import Any

import torch

from mlirpipe.errors import InputError


class Assignments:
    """Make it before the model is traced, and `settle` it after."""

    def __init__(self, root: torch.nn.Module | None) -> None:
        modules = root.named_modules() if root is not None else ()
        self._before = [
            (f"{path}.{name}".lstrip("."), table, name, tensor, table is module._buffers)
            for path, module in modules
            for table in (module._buffers, module._parameters, vars(module))
            for name, tensor in table.items()
            if isinstance(tensor, torch.Tensor)
        ]
        self.forgotten: set[str] = set()
        """The attributes that were assigned and are not buffers."""

    def settle(self, outputs: list[Any]) -> None:
        """Turn each assignment to a buffer into a write in place, which export does follow."""
        writes = []
        for path, table, name, old, is_buffer in self._before:
            new = table.get(name)
            if new is old:
                continue
            table[name] = old
            if not is_buffer:
                self.forgotten.add(path)
                continue
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise InputError(f"the model changes the shape or dtype of its buffer {path}")
            outputs[:] = [_apart(output, old) for output in outputs]
            writes.append((old, new.clone()))
        for old, new in writes:
            old.copy_(new)


def _apart(output: Any, buffer: torch.Tensor) -> Any:
    is_view = isinstance(output, torch.Tensor) and torch._C._is_alias_of(output, buffer)
    return output.clone() if is_view else output
