"""Each kind of cache, mask and position, against transformers."""

import pytest
import torch
import transformers
from small import (
    DECODERS,
    ENCODER_DECODERS,
    WINDOW,
    model_of,
    padded,
    prompt,
    same_logits,
    same_tokens,
)

import mlirpipe
from mlirpipe.errors import CompileError, InputError

_QUICK = ("lfm2",)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in _QUICK else pytest.mark.slow)
        for kind in (*DECODERS, *ENCODER_DECODERS)
    ],
)
def test_turns_and_padded_batches(kind):
    model = model_of(kind)
    generator, side = (
        mlirpipe.compile_generator(model),
        "right" if kind in ENCODER_DECODERS else "left",
    )
    assert not [op for each in generator._saved.programs for op in each.summary.fallbacks]
    first = same_logits(model, generator, prompt(5), max_new_tokens=2 * WINDOW).clamp(min=3)
    for tokens in (torch.cat([first, prompt(WINDOW + 3)], 1), first[:, :9], prompt(1), prompt(270)):
        same_logits(model, generator, tokens, max_new_tokens=3)
    inputs = padded(3, 20, 1, 12, side=side)
    free = same_logits(model, generator, **inputs, max_new_tokens=WINDOW)
    same_tokens(model, generator, **inputs, eos_token_id=free[1, -WINDOW + 1].item())
    repeating = prompt(6).repeat(1, 4)
    if generator._spec.cache.states:
        with pytest.raises(InputError, match="cannot work with recurrent layers"):
            generator.generate(repeating, prompt_lookup_num_tokens=4)
        return
    want = model.generate(repeating)
    for guesses in ({"prompt_lookup_num_tokens": 4}, {"assistant_model": generator}):
        assert generator.generate(repeating, **guesses).equal(want)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "quantize"), [(torch.bfloat16, None), (torch.float32, "int8")])
def test_low_precision(dtype, quantize):
    model, tokens = model_of("llama", initializer_range=0.05).to(dtype), prompt(40, 2)
    generator = mlirpipe.compile_generator(model, quantize=quantize)
    assert {each.dtype for each in generator._spec.cache.keys_and_values} == {str(dtype)[6:]}
    got = generator.generate(
        tokens, return_dict_in_generate=True, output_logits=True, eos_token_id=None
    )
    want = model.float()(got.sequences).logits[:, 39:-1]
    assert 1e-4 < (torch.stack(got.logits, 1) - want).norm() / want.norm() < 0.03


@pytest.mark.slow
def test_whisper_takes_a_language_or_finds_it():
    sizes = {"d_model": 64, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "init_std": 0.2}
    sizes |= {"decoder_layers": 2, "decoder_attention_heads": 4, "num_mel_bins": 8}
    sizes |= {"max_source_positions": 20, "max_target_positions": 40, "decoder_start_token_id": 200}
    tokens = {"vocab_size": 207, "pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2}
    config = transformers.WhisperConfig(
        encoder_layers=2, encoder_attention_heads=4, **sizes, **tokens
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **{"decoder_start_token_id": 200, "eos_token_id": 2, "pad_token_id": 2, "max_length": 12},
        lang_to_id={"<|en|>": 201, "<|fr|>": 202, "<|de|>": 203},
        task_to_id={"transcribe": 204, "translate": 205},
        **{"no_timestamps_token_id": 206, "is_multilingual": True, "begin_suppress_tokens": [2]},
    )
    generator, features = mlirpipe.compile_generator(model), 3 * torch.randn(3, 8, 40)
    for keywords in ({}, {"language": "french"}, {"task": "translate", "max_new_tokens": 5}):
        free = same_tokens(model, generator, features, **keywords)
    same_tokens(model, generator, features, task="translate", eos_token_id=free[0, 3].item())
    with pytest.raises(InputError, match="return_timestamps"):
        generator.generate(features, return_timestamps=True)


@pytest.mark.slow
def test_angles_that_depend_on_the_length():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = model_of("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    generator = mlirpipe.compile_generator(model)
    same_logits(model, generator, prompt(20), max_new_tokens=12)
    with pytest.raises(InputError, match="context is 32"):
        generator.generate(prompt(33))
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    with pytest.raises(CompileError, match=r"(?s)generator of LlamaForCausalLM.*rope"):
        mlirpipe.compile_generator(model_of("llama", rope_parameters=rope))
