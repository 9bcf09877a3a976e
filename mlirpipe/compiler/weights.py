"""Folded and packed weights. They are known by their contents, so the process has each form once.

Shapes, Dynamo graphs and equal models therefore share them, and a weight that has changed can
never be served from an older copy. A form is freed with the last plan that reads it. Large
forms are also kept in the cache folder, from which a later process maps them.
"""

import hashlib
import math
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from mlirpipe.compiler import cache
from mlirpipe.compiler.constant_kernels import HOST, ConstantKernel
from mlirpipe.compiler.weight_marks import Verdicts
from mlirpipe.import_.graph.constants import changed_weight_error
from mlirpipe.import_.graph.identity import bytes_of, content_key, dense, label
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.progress import showing
from mlirpipe.runtime.torch.specs import allocate

_forms: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
_recent: dict[str, torch.Tensor] = {}
"""The latest operands that were computed, since a quantised weight's scales are read twice."""
_RECENT_BYTES = 32 << 20


class Recipe(Protocol):
    """How to make a constant. Recipes with the same key make the same elements."""

    @property
    def key(self) -> str: ...

    @property
    def type(self) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and the dtype."""

    def write(self, form: torch.Tensor) -> None:
        """Puts the elements in a contiguous tensor of its `type`."""

    def reading(self) -> AbstractContextManager[torch.Tensor]:
        """The elements, uncopied if possible. What is made of them counts only after its exit."""


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor as it was when `key` was taken."""

    key: str
    name: str
    tensor: torch.Tensor

    @property
    def type(self) -> tuple[tuple[int, ...], torch.dtype]:
        return tuple(self.tensor.shape), self.tensor.dtype

    def write(self, form: torch.Tensor) -> None:
        with self.reading() as value:
            form.copy_(value)

    @contextmanager
    def reading(self) -> Iterator[torch.Tensor]:
        """Hashes it afterwards, so that not even a write meanwhile gets a form the wrong key."""
        value = dense(self.tensor)
        try:
            yield value
        finally:
            if content_key(value) != self.key:
                raise changed_weight_error(self.name)


@dataclass(frozen=True, eq=False)
class Derived:
    """The result of a constant kernel."""

    kernel: ConstantKernel
    operands: Sequence[Recipe]

    @cached_property
    def key(self) -> str:
        keys = [self.kernel.source.key, *(operand.key for operand in self.operands)]
        return hashlib.sha256(repr(keys).encode()).hexdigest()

    @property
    def type(self) -> tuple[tuple[int, ...], torch.dtype]:
        result = self.kernel.graph.results[0]
        return tuple(map(int, result.shape)), DTYPES[result.dtype]

    def write(self, form: torch.Tensor) -> None:
        with ExitStack() as stack:
            values = [stack.enter_context(operand.reading()) for operand in self.operands]
            self.kernel.write(values, form)

    def reading(self) -> AbstractContextManager[torch.Tensor]:
        if (value := _recent.pop(self.key, None)) is None:
            value = make(self)
        if value.nbytes <= _RECENT_BYTES // 2:
            _recent[self.key] = value
        while sum(each.nbytes for each in _recent.values()) > _RECENT_BYTES:
            del _recent[next(iter(_recent))]
        return nullcontext(value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its key, since a cached program may be given other weights."""
        return Derived, (self.kernel, self.operands)


def make(recipe: Recipe) -> torch.Tensor:
    """The elements, in aligned memory of their own."""
    recipe.write(form := _empty(*recipe.type))
    return form


@dataclass
class Usage:
    """What compiling one program has done with constants."""

    forms: list[tuple[Recipe, torch.Tensor]] = field(default_factory=list)
    given: list[Given] = field(default_factory=list)
    verdicts: list[tuple[Verdicts, list[Given]]] = field(default_factory=list)
    """For each module that needed any, with its weights."""


class WeightStore:
    """Makes and finds the forms of one model's weights, as each was when it was first seen."""

    def __init__(self, keys: dict[str, str] | None = None) -> None:
        self.keys = {} if keys is None else keys
        """The `content_key` of each weight, by its `label`. A snapshot may share them."""
        self.changed: Collection[str] = ()
        """The names of this program's weights that the model has changed since then."""
        self._latest: list[torch.Tensor] = []
        """The last program's forms, which the next may need when the weights have changed."""
        self._usage: Usage | None = None

    def __getstate__(self) -> tuple[Any, ...]:
        latest = set(map(id, self._latest))
        return self.keys, {key: form for key, form in _forms.items() if id(form) in latest}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Unpickled tensors are copied, since kernels need them aligned."""
        (self.keys, forms), self.changed, self._usage = state, (), None
        self._latest = [_forms.setdefault(key, _aligned(form)) for key, form in forms.items()]

    def weight(self, name: str, tensor: torch.Tensor) -> Given:
        if (known := label(name, tensor)) not in self.keys:
            self.keys[known] = content_key(tensor)
        # The range of their present values is in the code, even if their old form is still at hand.
        is_suspect = name in self.changed and not tensor.is_floating_point()
        if is_suspect and content_key(tensor) != self.keys[known]:
            raise changed_weight_error(name)
        return self._noted(Given(self.keys[known], name, tensor))

    def literal(self, value: torch.Tensor) -> Given:
        return self._noted(Given(content_key(value), "a literal", value))

    def note_verdicts(self, verdicts: Verdicts, weights: list[Given]) -> None:
        if self._usage and verdicts.module:
            self._usage.verdicts.append((verdicts, weights))

    def _noted(self, given: Given) -> Given:
        if self._usage:
            self._usage.given.append(given)
        return given

    def get(self, recipe: Recipe) -> torch.Tensor:
        if (form := _forms.get(recipe.key)) is None:
            # The tuner's trials are no part of a program, and would fill the cache folder.
            # Nor may what the folder holds decide whether a changed weight is refused.
            uses_cache = self._usage is not None and not self.changed
            with showing("packing weights"):
                form = _forms[recipe.key] = _new_form(recipe, uses_cache)
        if self._usage:
            self._usage.forms.append((recipe, form))
        return form

    @contextmanager
    def one_program(self) -> Iterator[Usage]:
        """Collects what is asked for meanwhile. Its forms then count as the latest."""
        usage = self._usage = Usage()
        try:
            yield usage
        finally:
            self._usage = None
            _recent.clear()
        self._latest = [form for _, form in usage.forms]


def _new_form(recipe: Recipe, uses_cache: bool) -> torch.Tensor:
    shape, dtype = recipe.type
    nbytes, block = math.prod(shape) * dtype.itemsize, None

    def typed(memory: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(memory).view(dtype).view(shape)

    if uses_cache and cache.keeps_weight(nbytes):
        # These say how a form is rounded. Codes go only with scales that were rounded alike.
        rounding = torch.__version__, torch.backends.mkldnn.matmul.fp32_precision, HOST.identity
        key = f"{recipe.key} {rounding}"
        block = cache.read_weight(key, nbytes) or cache.write_weight(
            key, nbytes, lambda memory: recipe.write(typed(memory))
        )
    form = typed(block.memory) if block else make(recipe)
    if dtype not in (torch.int32, torch.bfloat16):
        return form
    # Different recipes pack the same bytes for an embedding and the output layer tied to it.
    first = _forms.setdefault(f"{(block or cache.Block.of(bytes_of(form))).hash} {dtype}", form)
    if first is not form:  # Each keeps an object of its own, by which a cached program knows it.
        form = first.view(shape)
        form._keeps_alive = first
    return form


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def _aligned(value: torch.Tensor) -> torch.Tensor:
    return _empty(value.shape, value.dtype).copy_(value)
