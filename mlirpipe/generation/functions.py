"""The step and the encoder of a transformers model, as functions of tensors to trace.

`runtime.program.generator` says what a step takes and returns.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_outputs import BaseModelOutput

from mlirpipe.errors import CompileError
from mlirpipe.generation.caches import Columns, Contents, empty_cache, with_cross_attention
from mlirpipe.generation.routing import ComparingRouters
from mlirpipe.import_.capture.tracing import reported
from mlirpipe.runtime.program.generator import CacheSpec
from mlirpipe.runtime.program.program import Layout
from mlirpipe.runtime.torch.specs import TensorSpec

Function = Callable[..., Any]
_ATTENTION = "sdpa_for_mlirpipe"


class Functions:
    """It works on a copy of the model's modules, which shares their parameters."""

    def __init__(self, model: Any) -> None:
        self._keywords = set(inspect.signature(model.forward).parameters)
        if "cache" not in self._keywords or not model._supports_default_dynamic_cache():
            raise CompileError("it does not keep its past in one of transformers' own caches")
        self.source = _example_source(model)
        self.model = _twin(model)
        # The first call may store tensors in the modules, and those must not be fakes.
        probed = _twin(model, experts="batched_mm")
        failure, fakes = (
            "it could not be run on tensors with no values",
            FakeTensorMode(allow_non_fake_inputs=True),
        )
        with reported(failure), fakes, torch.no_grad():
            output, cache, sources = self._first_call(probed, *self.source_inputs(1, 2))
        self._contents = Contents.of(cache)
        self.vocabulary = output.logits.shape[-1]
        growing, states = self._contents.keys_and_values(cache), self._contents.state_tensors(cache)
        self.cache = CacheSpec(*map(_layouts, (growing, states, sources)))
        if not growing and not states:
            raise CompileError("it leaves its cache empty; an encoder needs is_decoder=True")
        if any(len(each.shape) != 4 or each.shape[2] != 1 for each in growing):
            raise CompileError("its cache does not gain one key and one value for each token")

    def source_inputs(self, rows: int, length: int) -> list[torch.Tensor]:
        """Examples for the encoder: tokens and their mask, or features of a fixed size."""
        if self.source is None:
            return []
        if self.source.dtype != "int64":
            shape = rows, *self.source.shape[1:]
            return [torch.zeros(shape, dtype=getattr(torch, self.source.dtype))]
        return [torch.zeros(rows, length, dtype=torch.int64), torch.ones(rows, length).bool()]

    def encoder(self) -> Function:
        model = self.model  # The compiler takes its scopes from the module in this closure.

        def encode(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with ComparingRouters():
                sources = self._first_call(model, *inputs)[2]
            return tuple(each.clone(memory_format=torch.contiguous_format) for each in sources)

        return encode

    def step(self, is_for_gpu: bool) -> Function:
        model = self.model

        def step(tokens: Any, starts: Any, seen: Any, kept: Any, *tensors: Any) -> torch.Tensor:
            count, end, rest = tokens.shape[1], seen.shape[0], iter(tensors)
            first = next(rest) if is_for_gpu else end - count
            columns = Columns(first, end, torch.arange(count) + first)
            cache = self._contents.cache(model.config, columns, rest)
            states = self._contents.state_tensors(cache)
            if self.source is None:
                inputs = self._decoder_inputs(tokens, starts, columns, cache)
            else:
                inputs = self._conditioned_inputs(tokens, cache, *rest)
            wanted = torch.arange(kept.shape[0]) + count - kept.shape[0]
            with ComparingRouters():
                if "logits_to_keep" in self._keywords:
                    logits = model(**inputs, use_cache=True, logits_to_keep=wanted).logits
                else:
                    logits = model(**inputs, use_cache=True).logits[:, wanted]
            for state, new in zip(states, self._contents.state_tensors(cache), strict=True):
                if new is not state:
                    state.copy_(new)
            return logits.float()

        return step

    def _decoder_inputs(self, tokens: Any, starts: Any, columns: Columns, cache: Any) -> Any:
        inputs = {"input_ids": tokens, "cache": cache}
        # Recurrent layers are never shown padding: a row joins the batch at its first token.
        if self._contents.attending:
            inputs["attention_mask"] = torch.arange(columns.end) >= starts[:, None]
        if "position_ids" in self._keywords:
            inputs["position_ids"] = (columns.indices - starts[:, None]).clamp(min=0)
        return inputs

    def _conditioned_inputs(self, tokens: Any, cache: Any, encoded: Any, *rest: Any) -> Any:
        mask, cross = (rest[0], rest[1:]) if len(rest) % 2 else (None, rest)
        return {
            "decoder_input_ids": tokens,
            "encoder_outputs": BaseModelOutput(encoded),
            "attention_mask": mask,
            "cache": with_cross_attention(cache, cross),
        }

    def _first_call(self, model: Any, *sources: torch.Tensor) -> tuple[Any, Any, list[Any]]:
        """For one token: the output, the cache, and what later steps need of the encoder."""
        cache = empty_cache(model.config)
        tokens = torch.zeros(sources[0].shape[0] if sources else 1, 1, dtype=torch.int64)
        if not sources:
            return model(input_ids=tokens, cache=cache, use_cache=True), cache, []
        inputs = dict(zip((model.main_input_name, "attention_mask"), sources, strict=False))
        both = with_cross_attention(cache)
        output = model(**inputs, decoder_input_ids=tokens, cache=both, use_cache=True)
        cross = both.cross_attention_cache
        kept = [output.encoder_last_hidden_state, *sources[1:]]
        return output, cache, kept + Contents.of(cross).keys_and_values(cross)


def _layouts(tensors: list[torch.Tensor]) -> tuple[Layout, ...]:
    return tuple(TensorSpec.of(tensor.contiguous()).layout for tensor in tensors)


def _example_source(model: Any) -> Layout | None:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return Layout((1, 1), "int64", ()) if config.is_encoder_decoder else None
    if name == "input_features" and hasattr(config, "num_mel_bins") and config.is_encoder_decoder:
        frames = 2 * config.max_source_positions  # Its second convolution has a stride of 2.
        return Layout((1, config.num_mel_bins, frames), str(model.dtype).removeprefix("torch."), ())
    raise CompileError(f"its input is {name}, and only tokens and mel spectrograms are supported")


def _twin(model: Any, experts: str = "grouped_mm") -> Any:
    twin = copy.deepcopy(model, {id(each): each for each in model.parameters()}).eval()
    for module in twin.modules():
        if isinstance(module, transformers.PreTrainedModel):
            if module._can_set_experts_implementation():
                module.config._experts_implementation_internal = experts
            is_fused = module.config._attn_implementation not in ("eager", _ATTENTION)
            if is_fused and module._can_set_attn_implementation():
                name = _ATTENTION if module._supports_sdpa else "eager"
                module.config._attn_implementation_internal = name
    return twin


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **more: Any) -> Any:
    """As transformers' "sdpa", which asks if there is one query and so would be traced twice."""
    if attention_mask is None or more.get("softcap") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **more)
    if (bias := more.get("position_bias")) is not None:
        is_bool = attention_mask.dtype == torch.bool
        attention_mask = (
            bias.where(attention_mask, -torch.inf) if is_bool else bias + attention_mask
        )
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, scale=more.get("scaling"), enable_gqa=True
    )
    return mixed.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(_ATTENTION, _attend)
transformers.AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
