"""Folded and packed weights: each is made once, and shared by all the shapes of a model."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirpipe.errors import InputError
from mlirpipe.index_ir.evaluate import evaluate
from mlirpipe.index_ir.tensor import Graph
from mlirpipe.runtime.memory import allocate


@dataclass(frozen=True)
class Recipe:
    """How to make a constant. Recipes with the same key make the same elements."""

    key: str
    make: Callable[[], torch.Tensor]


def derived(key: str, graph: Graph, sources: Sequence[Recipe]) -> Recipe:
    """The result of the constant kernel `graph`, whose structure has this `key`."""
    digest = hashlib.sha256(repr([key, *(source.key for source in sources)]).encode()).hexdigest()
    return Recipe(digest, lambda: evaluate(graph, [source.make() for source in sources])[0])


class WeightStore:
    """The snapshot of a model's weights. It holds only the forms that kernels read."""

    def __init__(self) -> None:
        self._made: dict[str, torch.Tensor] = {}
        self._checksums: dict[str, int] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickled tensors are copied, since kernels need them aligned."""
        self._checksums = state["_checksums"]
        self._made = {key: _aligned(value) for key, value in state["_made"].items()}

    def weight(self, name: str, tensor: torch.Tensor) -> Recipe:
        key = f"{name} {list(tensor.shape)} {tensor.dtype}"

        def checked() -> torch.Tensor:
            value = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
            checksum = zlib.crc32(value.view(-1).view(torch.uint8).numpy())
            if self._checksums.setdefault(key, checksum) != checksum:
                raise InputError(
                    f"these shapes need '{name}' in a new layout, but it has changed since the"
                    " model was compiled: compile the model again"
                )
            return value

        return Recipe(key, checked)

    @staticmethod
    def literal(value: torch.Tensor) -> Recipe:
        digest = hashlib.sha256(value.view(-1).view(torch.uint8).numpy()).hexdigest()
        return Recipe(f"{digest} {value.dtype}", lambda: value)

    def get(self, recipe: Recipe) -> torch.Tensor:
        if recipe.key not in self._made:
            self._made[recipe.key] = _aligned(recipe.make())
        return self._made[recipe.key]


def _aligned(value: torch.Tensor) -> torch.Tensor:
    copy = allocate(value.numel() * value.element_size()).view(value.dtype)
    return copy.view(value.shape).copy_(value)
