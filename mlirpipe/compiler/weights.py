"""Folded and packed weights. They are known by their contents, so the process has each form once.

Shapes, Dynamo graphs and equal models therefore share them, and a weight that has changed can
never be served from an older copy. A form is freed with the last plan that reads it.
"""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch

from mlirpipe.compiler.building import KernelSource
from mlirpipe.import_.graph.constants import changed_weight_error
from mlirpipe.import_.graph.identity import content_key, dense, label
from mlirpipe.index_ir.evaluate import evaluate
from mlirpipe.index_ir.tensor import Graph
from mlirpipe.progress import showing
from mlirpipe.runtime.torch.specs import allocate

_forms: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()


class Recipe(Protocol):
    """How to make a constant. Recipes with the same key make the same elements."""

    @property
    def key(self) -> str: ...

    def make(self) -> torch.Tensor: ...


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor as it was when `key` was taken."""

    key: str
    name: str
    tensor: torch.Tensor

    def make(self) -> torch.Tensor:
        value = dense(self.tensor)
        if content_key(value) != self.key:
            raise changed_weight_error(self.name)
        return value


@dataclass(frozen=True)
class ConstantKernel:
    source: KernelSource

    @cached_property
    def graph(self) -> Graph:
        return self.source.graph()

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstantKernel, (self.source,)


@dataclass(frozen=True, eq=False)
class Derived:
    """The result of a constant kernel."""

    kernel: ConstantKernel
    operands: Sequence[Recipe]

    @cached_property
    def key(self) -> str:
        keys = [self.kernel.source.key, *(operand.key for operand in self.operands)]
        return hashlib.sha256(repr(keys).encode()).hexdigest()

    def make(self) -> torch.Tensor:
        return evaluate(self.kernel.graph, [operand.make() for operand in self.operands])[0]


class WeightStore:
    """Makes and finds the forms of one model's weights, as each was when it was first seen."""

    def __init__(self, keys: dict[str, str] | None = None) -> None:
        self.keys = {} if keys is None else keys
        """The `content_key` of each weight, by its `label`. A snapshot may share them."""
        self._latest: list[torch.Tensor] = []
        """The last program's forms, which the next may need when the weights have changed."""
        self._asked: list[tuple[Recipe, torch.Tensor]] | None = None

    def __getstate__(self) -> tuple[Any, ...]:
        latest = set(map(id, self._latest))
        return self.keys, {key: form for key, form in _forms.items() if id(form) in latest}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Unpickled tensors are copied, since kernels need them aligned."""
        (self.keys, forms), self._asked = state, None
        self._latest = [_forms.setdefault(key, _aligned(form)) for key, form in forms.items()]

    def weight(self, name: str, tensor: torch.Tensor) -> Given:
        if (known := label(name, tensor)) not in self.keys:
            self.keys[known] = content_key(tensor)
        return Given(self.keys[known], name, tensor)

    @staticmethod
    def literal(value: torch.Tensor) -> Given:
        return Given(content_key(value), "a literal", value)

    def get(self, recipe: Recipe) -> torch.Tensor:
        if (form := _forms.get(recipe.key)) is None:
            with showing("packing weights"):
                form = _forms[recipe.key] = _one_copy(_aligned(recipe.make()))
        if self._asked is not None:
            self._asked.append((recipe, form))
        return form

    @contextmanager
    def one_program(self) -> Iterator[list[tuple[Recipe, torch.Tensor]]]:
        """Collects the forms that are asked for meanwhile, which then count as the latest."""
        asked = self._asked = []
        try:
            yield asked
        finally:
            self._asked = None
        self._latest = [form for _, form in asked]


def _one_copy(form: torch.Tensor) -> torch.Tensor:
    """Different recipes pack the same words for an embedding and the output layer tied to it."""
    if form.dtype != torch.int32:
        return form
    return _forms.setdefault(content_key(form.view(-1)), form)


def _aligned(value: torch.Tensor) -> torch.Tensor:
    copy = allocate(value.numel() * value.element_size()).view(value.dtype)
    return copy.view(value.shape).copy_(value)
