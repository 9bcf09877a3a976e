"""Finds what a model caches, and gives it a cache whose tensors are the step's inputs.

The model sees what transformers' `DynamicCache` would show it. A layer with a sliding window keeps
all its keys, which the model's mask hides, so that any prefix of a text can be reused.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import cache_utils as stock

from mlirpipe.errors import CompileError

_STATES = {
    "conv_states": "is_conv_states_initialized",
    "recurrent_states": "is_recurrent_states_initialized",
}


class Columns(NamedTuple):
    """Those that a step reads, from `first`. Attention is shown those up to `end`."""

    first: Any
    end: int
    indices: torch.Tensor


class _Attention(stock.DynamicLayer):
    def hold(self, columns: Columns, tensors: tuple[torch.Tensor, ...]) -> None:
        self._columns, self._whole, self._length = columns, tensors, columns.first

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        for whole, new in zip(self._whole, (keys, values), strict=True):
            torch._check(self._columns.end <= whole.shape[2])
            whole.index_copy_(2, self._columns.indices, new)
        self.is_initialized, self._length = True, self._columns.first + keys.shape[2]
        self.keys, self.values = (whole[:, :, : self._columns.end] for whole in self._whole)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._columns.end, 0


class _Hybrid(_Attention, stock.LinearAttentionLayer):
    pass


class _Recorded(stock.DynamicLayer):
    """Cross-attention's keys and values, which are written once."""

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        self.is_initialized, self.keys, self.values = True, keys, values
        return keys, values


_REPLACEMENTS = {
    stock.DynamicLayer: _Attention,
    stock.DynamicSlidingWindowLayer: _Attention,
    stock.LinearAttentionAndFullAttentionLayer: _Hybrid,
    stock.LinearAttentionAndSlidingWindowAttentionLayer: _Hybrid,
    stock.LinearAttentionLayer: stock.LinearAttentionLayer,
    stock.DummyLayer: stock.DummyLayer,
}


class Contents(NamedTuple):
    """Where a cache has tensors once a model has used it."""

    attending: list[int]
    """The layers with keys and values."""
    states: list[tuple[int, str, int]]
    """A layer, one of its `_STATES`, and a key of that."""

    @classmethod
    def of(cls, cache: Any) -> "Contents":
        layers = list(enumerate(cache.layers))
        for kind in {type(layer) for _, layer in layers} - {*_REPLACEMENTS, _Recorded}:
            raise CompileError(f"its cache has a {kind.__name__}, which is not supported")
        states = [
            (number, name, key)
            for number, layer in layers
            for name in _STATES
            for key, state in getattr(layer, name, {}).items()
            if state is not None
        ]
        return cls([n for n, layer in layers if getattr(layer, "keys", None) is not None], states)

    def keys_and_values(self, cache: Any) -> list[torch.Tensor]:
        return [x for n in self.attending for x in (cache.layers[n].keys, cache.layers[n].values)]

    def state_tensors(self, cache: Any) -> list[torch.Tensor]:
        return [getattr(cache.layers[number], name)[key] for number, name, key in self.states]

    def cache(self, config: Any, columns: Columns, tensors: Iterator[torch.Tensor]) -> Any:
        """It takes the keys and values from `tensors`, and then the states."""
        cache = empty_cache(config)
        for number, layer in enumerate(cache.layers):
            layer.__class__ = _REPLACEMENTS[type(layer)]
            if isinstance(layer, _Attention):
                layer.is_sliding = hasattr(layer, "sliding_window")
                count = 2 * (number in self.attending)
                layer.hold(columns, tuple(next(tensors) for _ in range(count)))
        for number, name, key in self.states:
            layer = cache.layers[number]
            getattr(layer, name)[key] = state = next(tensors)
            getattr(layer, _STATES[name])[key] = layer.has_previous_state[key] = True
            layer.cumulative_length_linear = columns.indices[0].clone()
            if name == "conv_states":
                layer.conv_kernel_size[key] = state.shape[-1]
        return cache


def empty_cache(config: Any) -> Any:
    return stock.DynamicCache(config=config)


def with_cross_attention(cache: Any, tensors: tuple[torch.Tensor, ...] = ()) -> Any:
    """With no `tensors`, the model fills in the keys and values of its encoder's output."""
    cross = stock.Cache(layers=[_Recorded() for _ in cache.layers])
    for layer, keys, values in zip(cross.layers, tensors[::2], tensors[1::2], strict=False):
        layer.update(keys, values)
    return stock.EncoderDecoderCache(cache, cross)
