"""llama.cpp as a peer: a Llama model's own weights as a GGUF file, and greedy decoding."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp as api
import numpy as np
import peers
import torch


@api.llama_log_callback
def _say_nothing(*_: object) -> None:
    pass


def write_gguf(model: torch.nn.Module, path: Path) -> None:
    """It has no vocabulary, since it is given tokens."""
    config, partial = model.config, path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's halves against each other, and llama.cpp neighbours.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        name = names.get_name(name, try_suffixes=(".weight",))
        if weight.dtype == torch.bfloat16 and weight.dim() > 1:  # It has no NumPy type.
            bits = weight.view(torch.int16).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)


def quantized_gguf(model: torch.nn.Module, folder: Path, kind: str) -> Path:
    """SmolLM2 as llama.cpp's own quantiser writes it. `kind` is `BF16`, `Q8_0` or `Q4_0`."""
    source, path = (folder / f"smollm2-{name}.gguf" for name in ("f32", kind))
    folder.mkdir(parents=True, exist_ok=True)
    if not source.exists():
        write_gguf(model, source)
    if not path.exists():
        api.llama_log_set(_say_nothing, None)
        settings = api.llama_model_quantize_default_params()
        settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
            raise SystemExit(f"llama.cpp cannot quantise {source}")
    return path


class LlamaCpp:
    """Called through its C interface, with its defaults, which keep keys and values in f16."""

    def __init__(
        self, path: Path, vocabulary: int, flash_attention: bool, context: int = 512
    ) -> None:
        api.llama_log_set(_say_nothing, None)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.flash_attn_type = context, int(flash_attention)
        settings.n_batch = max(settings.n_batch, context)
        settings.n_threads = settings.n_threads_batch = peers.THREADS
        self._context, self._vocabulary = api.llama_init_from_model(model, settings), vocabulary

    def all_logits(self, tokens: list[int]) -> np.ndarray:
        """After each token of a text that starts afresh."""
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        array = (api.llama_token * len(tokens))(*tokens)
        batch = api.llama_batch_get_one(array, len(array))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if status := api.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        pointer = api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(pointer, [len(tokens), self._vocabulary]).copy()

    def logits(self, prompt: list[int], known: int = 0) -> Iterator[np.ndarray]:
        """For each new token. The likeliest is fed back. The cache has the first `known` tokens."""
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, known, -1)
        tokens = prompt[known:]
        while True:
            array = (api.llama_token * len(tokens))(*tokens)
            if status := api.llama_decode(
                self._context, api.llama_batch_get_one(array, len(array))
            ):
                raise SystemExit(f"llama_decode returned {status}")
            pointer = api.llama_get_logits_ith(self._context, -1)
            yield (logits := np.ctypeslib.as_array(pointer, [self._vocabulary]))
            tokens = [int(logits.argmax())]
