"""A pretrained model from Hugging Face, with random inputs of the kind that it takes."""

from collections.abc import Sequence
from typing import Any

import torch

from mlirpipe.errors import InputError
from mlirpipe.import_.checkpoint import Checkpoint

_TOKENS, _DECODER_TOKENS, _PIXELS, _AUDIO_SAMPLES = 128, 32, 224, 16000


def load_pretrained(
    checkpoint: Checkpoint, shapes: Sequence[tuple[int, ...]], dtype: str | None
) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """The base model, by default in the checkpoint's own dtype, and its inputs by keyword."""
    import transformers

    # It would list the weights of the task's head, which a base model leaves out.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, model = checkpoint.name, checkpoint.load("AutoModel", dtype and getattr(torch, dtype))
    model.config.use_cache = False

    inputs = {model.main_input_name: _default_shape(model.main_input_name, model.config)}
    if model.config.is_encoder_decoder and hasattr(model.config, "vocab_size"):
        batch = shapes[0][0] if shapes else 1
        inputs["decoder_input_ids"] = (batch, _DECODER_TOKENS)
    if len(shapes) > len(inputs):
        raise InputError(f"{len(shapes)} shapes were given, but {name} takes {', '.join(inputs)}")
    for (keyword, default), shape in zip(list(inputs.items()), shapes, strict=False):
        if len(shape) != len(default):
            usual = "x".join(map(str, default))
            raise InputError(f"{name} takes {keyword} with {len(default)} sizes, such as {usual}")
        inputs[keyword] = shape
    return model, {key: _random_input(key, shape, model) for key, shape in inputs.items()}


def _default_shape(keyword: str, config: Any) -> tuple[int, ...]:
    if keyword == "input_ids":
        return 1, min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
    if keyword == "pixel_values":
        size = getattr(config, "image_size", _PIXELS)
        height, width = (size, size) if isinstance(size, int) else size
        return 1, getattr(config, "num_channels", 3), height, width
    if keyword == "input_values":
        return 1, _AUDIO_SAMPLES
    if keyword == "input_features" and hasattr(config, "num_mel_bins"):
        return 1, config.num_mel_bins, 2 * config.max_source_positions
    raise InputError(f"cannot make up this model's {keyword}: use file.py:function to give inputs")


def _random_input(keyword: str, shape: tuple[int, ...], model: Any) -> torch.Tensor:
    if keyword.endswith("input_ids"):
        return torch.randint(model.config.get_text_config().vocab_size, shape)
    return torch.randn(shape).to(model.dtype)
