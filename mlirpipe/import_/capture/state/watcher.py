"""Notes what a traced model does to tensors that leaves no trace in the exported graph."""

from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


def is_view_or_copy(name: str, kwargs: Any) -> bool:
    """Whether a call returns a view for some strides of its operand, and a copy for others."""
    reshapes = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")
    return name in reshapes or (name == "to" and "memory_format" in kwargs)


def _guard_squeezed(tensor: Tensor, *dims: Any) -> None:
    """Tracing would take a symbolic size not to be 1, and leave no guard."""
    for dim in pytree.tree_leaves(dims) or range(tensor.dim()):
        size = (
            tensor.shape[dim] if isinstance(dim, int) and -tensor.dim() <= dim < tensor.dim() else 0
        )
        if isinstance(size, torch.SymInt) and size.node.has_hint():
            bool(size == 1)


def _assigns_varying_rows(tensor: Tensor, index: Any, value: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not torch.is_tensor(value) or not any(isinstance(n, torch.SymInt) for n in value.shape):
        return False
    is_view = all(type(part) in (int, slice, NoneType, EllipsisType) for part in parts)
    return is_view and value.dim() <= tensor[index].dim()


class Watcher(TorchFunctionMode):
    """`run_op` calls a function with its arguments. `held` is what `held_buffers` gives."""

    def __init__(
        self,
        before_op: Callable[[], None],
        run_op: Callable[..., Any],
        held: dict[int, tuple[str, Tensor]],
    ) -> None:
        super().__init__()
        self._before_op, self._run_op, self._held = before_op, run_op, held
        self.used_directly: set[str] = set()
        """The buffers that the model has reached through some other object than their module."""
        self.new_data: dict[int, tuple[Tensor, Tensor]] = {}
        """By id, each tensor whose `.data` was assigned, and what stands for it since."""
        self.reads_strides = False
        self._versions: list[tuple[Tensor, int]] = []

    @property
    def writes_view_or_copy(self) -> bool:
        """Whether a write in place would reach other tensors if the strides were different."""
        return any(tensor._version != version for tensor, version in self._versions)

    def current(self, value: Any) -> Any:
        if id(value) in self._held:
            path, value = self._held[id(value)]
            self.used_directly.add(path)
        return self.new_data[id(value)][1] if id(value) in self.new_data else value

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # In a branch or loop, which has no side effects.
            return function(*args, **(kwargs or {}))
        return self._run_op(self._call, function, args, kwargs or {})

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._before_op()
        if function == Tensor.data.__set__:
            self.new_data[id(args[0])] = args[0], self.current(args[1]).detach()
            return None
        if function == Tensor.data.__get__:
            function = Tensor.detach
        first = next(iter(args), None)
        leaves = pytree.tree_leaves((args, kwargs)) if self.new_data or self._held else ()
        if any(self.current(leaf) is not leaf for leaf in leaves):
            args, kwargs = pytree.tree_map(self.current, (args, kwargs))
        name = getattr(function, "__name__", "")
        if name == "__setitem__" and _assigns_varying_rows(*args):
            # PyTorch drops the value's leading sizes of 1, which would make 1 a case of its own.
            function, name, args = Tensor.copy_, "copy_", (args[0][args[1]], args[2])
        if name == "copy_" and len(args) > 1 and torch.is_tensor(args[1]):
            # Export drops the copy, and then fails if two buffers end with one value.
            args = args[0], args[1].clone(), *args[2:]
        if name.startswith("squeeze") and torch.is_tensor(first):
            _guard_squeezed(first, *args[1:], *kwargs.values())
        result = function(*args, **kwargs)
        self.reads_strides |= name == "stride"
        if is_view_or_copy(name, kwargs):
            tensors = pytree.tree_leaves((args[:1], result))
            self._versions += [(t, t._version) for t in tensors if not torch.is_inference(t)]
        # `self.b += x` must assign the buffer itself back, not what stands for it.
        return first if args and result is args[0] else result
