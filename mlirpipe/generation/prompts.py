"""Puts the inputs of `generate` as the loop takes them."""

import sys
from typing import Any, NamedTuple

import numpy as np

from mlirpipe.errors import InputError
from mlirpipe.generation.settings import Settings
from mlirpipe.runtime.program.generator import GeneratorSpec
from mlirpipe.runtime.program.program import Layout


class Prompts(NamedTuple):
    given: np.ndarray
    """The decoder's tokens, with which the result starts."""
    packed: np.ndarray
    """The same, with the tokens that the mask hides moved to the left or left out."""
    starts: np.ndarray
    sources: list[tuple[str, np.ndarray]]
    """The encoder's inputs, with their dtypes."""


def prompts_of(inputs: Any, settings: Settings, spec: GeneratorSpec, first: Layout) -> Prompts:
    """`first` is the first input of the encoder, if there is one."""
    copies = settings.number("num_return_sequences")
    if not spec.cache.sources:
        if settings["decoder_input_ids"] is not None:
            raise InputError("decoder_input_ids is for encoder-decoders, and this is a decoder")
        if inputs is None and settings["bos_token_id"] is not None:
            inputs = [settings.tokens("bos_token_id")]
        given = _tokens(inputs, spec.source_name)
        given, mask = (x.repeat(copies, 0) for x in (given, _mask(given, settings)))
        width = int(mask.sum(1).max())
        packed = np.take_along_axis(given, np.argsort(mask, kind="stable"), 1)[:, -width:]
        return _checked(Prompts(given, packed, width - mask.sum(1), []), spec)
    if first.dtype == "int64":
        tokens = _tokens(inputs, spec.source_name)
        sources = [("int64", tokens), ("bool", _mask(tokens, settings))]
    else:
        sources = [(first.dtype, _features(inputs, first, spec.source_name))]
    given = _decoder_prompts(len(sources[0][1]), settings).repeat(copies, 0)
    sources = [(dtype, np.ascontiguousarray(x.repeat(copies, 0))) for dtype, x in sources]
    return _checked(Prompts(given, given, np.zeros(len(given), np.int64), sources), spec)


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def as_array(value: Any, name: str) -> np.ndarray:
    if is_tensor(value):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError:
        raise InputError(f"the rows of {name} must be padded to one length") from None


def _tokens(value: Any, name: str) -> np.ndarray:
    found = as_array(value, name)
    if found.ndim != 2 or not found.size or found.dtype.kind not in "iu":
        what = f"{found.dtype}{list(found.shape)}" if found.ndim else f"a {type(value).__name__}"
        raise InputError(f"{name} must be integers of the shape [rows, tokens], not {what}")
    return found.astype(np.int64)


def _mask(tokens: np.ndarray, settings: Settings) -> np.ndarray:
    """With none given, the padding token is hidden, unless it also ends a text."""
    padding = settings["pad_token_id"]
    if settings["attention_mask"] is not None:
        mask = as_array(settings["attention_mask"], "attention_mask") != 0
    elif padding is None or padding in settings.tokens("eos_token_id"):
        mask = np.ones(tokens.shape, bool)
    else:
        mask = tokens != int(padding)
    if mask.shape != tokens.shape:
        shapes = f"{list(tokens.shape)}, not {list(mask.shape)}"
        raise InputError(f"attention_mask must have the shape of the tokens, {shapes}")
    if not mask.any(1).all():
        raise InputError(f"row {mask.any(1).argmin()} of the prompts is all padding")
    return mask


def _features(value: Any, layout: Layout, name: str) -> np.ndarray:
    found = as_array(value, name)
    if found.shape[1:] != layout.shape[1:] or not found.size or found.dtype.kind != "f":
        shape = ", ".join(map(str, ["rows", *layout.shape[1:]]))
        raise InputError(f"{name} must be floats of the shape [{shape}], not {list(found.shape)}")
    if layout.dtype != "bfloat16":
        return found.astype(layout.dtype)
    bits = found.astype(np.float32).view(np.uint32)  # NumPy lacks it: round to even by hand.
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _decoder_prompts(rows: int, settings: Settings) -> np.ndarray:
    start = settings.tokens("decoder_start_token_id") or settings.tokens("bos_token_id")
    if len(start) not in (1, rows):
        raise InputError("an encoder-decoder needs one decoder_start_token_id, or one for each row")
    first = np.broadcast_to(np.array(start, np.int64)[:, None], (rows, 1))
    if settings["decoder_input_ids"] is None:
        return first
    given = _tokens(settings["decoder_input_ids"], "decoder_input_ids")
    if len(given) != rows:
        raise InputError(f"decoder_input_ids must have {rows} rows, not {len(given)}")
    return np.hstack([first, given]) if (given[:, :1] != first).all() else given


def _checked(prompts: Prompts, spec: GeneratorSpec) -> Prompts:
    width = prompts.packed.shape[1]
    if width > spec.context:
        raise InputError(
            f"the prompt has {width} tokens, and the model's context is {spec.context}"
        )
    if (prompts.packed[np.arange(width) >= prompts.starts[:, None]] < 0).any():
        raise InputError("the prompt has a negative token")
    return prompts
