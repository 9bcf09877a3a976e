"""Small seeded models of many architectures, and comparisons with transformers' `generate`."""

import functools

import torch
import transformers

import mlirpipe

VOCABULARY, CONTEXT, WINDOW = 211, 1200, 8
_USUAL = {
    **{"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "num_hidden_layers": 2},
    **{"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.2},
}
_GROUPED = {"num_key_value_heads": 2}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_BOTH_HALVES = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
DECODERS = {
    "llama": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 32},
    "gemma2": _GROUPED | _MIXED | {"head_dim": 16},
    "gemma3_text": _GROUPED | _MIXED | {"head_dim": 16},
    "phi": {},
    "phi3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "bloom": {},
    "olmo2": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 8},
    "mamba": {"state_size": 8},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
}
ENCODER_DECODERS = {
    "t5": {"d_kv": 16, "d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bart": _BOTH_HALVES | {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "init_std": 0.2},
}


def model_of(kind, seed=0, **changes):
    torch.manual_seed(seed)
    settings = _USUAL | (DECODERS | ENCODER_DECODERS).get(kind, {}) | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    return getattr(transformers, auto).from_config(config).eval()


def tokenizer():
    """A token for each of the commonest bytes, so that some characters take two."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    names = [*names[: VOCABULARY - 2], "Ġ", "Ċ"]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ bos_token + m.role }}: {% generation %}{{ m.content }}"
        "{% endgeneration %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"
    )
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **specials
    )


@functools.cache
def llama():
    """A model and its generator, which many tests share."""
    model = model_of("llama")
    return model, mlirpipe.compile_generator(model, tokenizer=tokenizer())


def prompt(length, rows=1):
    return torch.randint(3, VOCABULARY, (rows, length))


def padded(*lengths, side="left"):
    tokens, places = prompt(max(lengths), len(lengths)), torch.arange(max(lengths))
    mask = (places.flip(0) if side == "left" else places) < torch.tensor(lengths)[:, None]
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def same_tokens(model, generator, *args, **keywords):
    want = model.generate(*args, **keywords)
    assert generator.generate(*args, **keywords).tolist() == want.tolist()
    return want


def same_logits(model, generator, *args, tolerance=2e-4, **keywords):
    """A small model may repeat one token whatever it reads, but its logits show any mistake."""
    keywords |= {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    want, got = (each.generate(*args, **keywords) for each in (model, generator))
    assert got.sequences.tolist() == want.sequences.tolist()
    logits = torch.stack(want.logits)
    assert (torch.stack(got.logits) - logits).abs().max() <= tolerance * logits.abs().max()
    return want.sequences
