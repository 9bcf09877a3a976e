"""Hugging Face architectures, built from small configs with random weights."""

import copy

import pytest
import torch
import transformers
from eager import assert_near
from slow_cases import slow_after

import mlirpipe

WIDTHS = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 3}
ENCODER = {**WIDTHS, "num_hidden_layers": 2}
TEXT = {**ENCODER, "vocab_size": 100}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
SEQ2SEQ = {"d_model": 24, "vocab_size": 100, "pad_token_id": 1}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 3, f"{side}_ffn_dim": 40}


def tokens(name="input_ids", length=11):
    return {name: torch.randint(3, 100, (2, length))}


def padded_tokens():
    return {**tokens(), "attention_mask": (torch.arange(11) < torch.tensor([[11], [7]])).long()}


def image(size):
    return lambda: {"pixel_values": torch.randn(1, 3, size, size)}


def with_targets(inputs):
    return lambda: {**inputs(), **tokens("decoder_input_ids", 5)}


ARCHITECTURES = {
    "ConvNextModel": ({"num_stages": 2, "hidden_sizes": [8, 20], "depths": [1, 1]}, image(36)),
    "SwinModel": (
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        image(32),
    ),
    "SegformerForSemanticSegmentation": (
        {
            "num_encoder_blocks": 2,
            "hidden_sizes": [8, 16],
            "depths": [1, 1],
            "decoder_hidden_size": 12,
        },
        image(64),
    ),
    "CLIPVisionModel": ({**ENCODER, "image_size": 30, "patch_size": 6}, image(30)),
    "DebertaV2Model": (
        {**TEXT, "relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
        padded_tokens,
    ),
    "RobertaForMaskedLM": (TEXT, padded_tokens),
    "BloomForCausalLM": ({"hidden_size": 24, "n_head": 3, "vocab_size": 100}, padded_tokens),
    "Gemma2ForCausalLM": ({**DECODER, "sliding_window": 4}, tokens),
    "Qwen3ForCausalLM": (DECODER, padded_tokens),
    "T5ForConditionalGeneration": (
        {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 3, "vocab_size": 100},
        with_targets(padded_tokens),
    ),
    "BartModel": (SEQ2SEQ, with_targets(tokens)),
    "WhisperModel": (
        {**SEQ2SEQ, "num_mel_bins": 10, "max_source_positions": 15},
        with_targets(lambda: {"input_features": torch.randn(2, 10, 30)}),
    ),
    "Wav2Vec2Model": (
        {
            **ENCODER,
            **{"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]},
            **{"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2},
        },
        lambda: {"input_values": torch.randn(1, 400)},
    ),
}


def build(name, settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval().requires_grad_(False)


@pytest.mark.parametrize("name", slow_after(4, ARCHITECTURES))
def test_an_architecture_matches_eager_with_nothing_left_to_pytorch(name):
    settings, make_inputs = ARCHITECTURES[name]
    model = build(name, settings)
    compiled = mlirpipe.compile(model, (), make_inputs(), fallback=False)
    inputs = make_inputs()
    actual, expected = compiled(**inputs), model(**inputs)
    assert type(actual) is type(expected)
    assert_near(actual, expected)


def test_decoding_grows_the_callers_cache():
    model = build("LlamaForCausalLM", DECODER)
    cache = model(**tokens()).past_key_values
    twin = copy.deepcopy(cache)
    compiled = mlirpipe.compile(
        model, (), {**tokens(length=1), "past_key_values": cache}, fallback=False
    )
    for length in (12, 13):
        step = tokens(length=1)
        actual = compiled(**step, past_key_values=cache)
        assert_near(actual, model(**step, past_key_values=twin))
        assert actual.past_key_values is cache
        assert cache.get_seq_length() == length


@pytest.mark.slow
def test_generate_gives_eagers_tokens():
    torch._dynamo.reset()
    sizes = {"n_embd": 24, "n_head": 3, "n_layer": 1, "vocab_size": 100, "initializer_range": 0.5}
    model = build("GPT2LMHeadModel", sizes)
    request = {**tokens(), "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**request)
    model.forward = torch.compile(model.forward, backend="mlirpipe", options={"fallback": False})
    assert torch.equal(model.generate(**request), expected)
    assert "transformer.h.0.attn.c_attn" in mlirpipe.summaries()[-1].by_scope()
