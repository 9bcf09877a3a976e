"""Reads transformers' keywords for `generate`. One that would not be obeyed is an error."""

import difflib
import math
import numbers
import secrets
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlirpipe.errors import InputError
from mlirpipe.runtime.loop.records import LISTS

_NUMBERS: dict[str, tuple[Any, float, float]] = {
    "temperature": (1.0, sys.float_info.min, sys.float_info.max),
    "top_k": (0, 0, math.inf),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "repetition_penalty": (1.0, sys.float_info.min, sys.float_info.max),
    "no_repeat_ngram_size": (0, 0, math.inf),
    "prompt_lookup_num_tokens": (0, 0, math.inf),
    "num_assistant_tokens": (20, 1, math.inf),
    # Enough to keep a CPU's multipliers busy, and little enough to stop soon on Ctrl-C.
    "prefill_chunk_size": (256, 1, math.inf),
    "num_return_sequences": (1, 1, math.inf),
    "max_new_tokens": (0, 1, math.inf),
    "max_length": (0, 1, math.inf),
    "min_new_tokens": (0, 0, math.inf),
    "min_length": (0, 0, math.inf),
    "max_time": (math.inf, 0, math.inf),
    "seed": (0, -math.inf, math.inf),
}
"""What `None` stands for, which also gives the type, and the least and the greatest value."""
_DEFAULTS = {"top_k": 50}
_DEFAULT_NEW_TOKENS = 20
_LARGEST = 1 << 40
"""Beyond any length or vocabulary, and far from overflowing a word."""
_OTHERS = (
    *("do_sample", "pad_token_id", "bos_token_id", "decoder_start_token_id", "stop_strings"),
    *("attention_mask", "decoder_input_ids", "assistant_model", "tokenizer", "streamer"),
    *("logits_processor", "stopping_criteria"),
    *("return_dict_in_generate", "output_scores", "output_logits"),
)
_WITHOUT_EFFECT = (
    *("use_cache", "cache_implementation", "max_cache_len", "compile_config", "disable_compile"),
    *("max_matching_ngram_size", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "length_penalty", "early_stopping"),
)
"""On the tokens. They steer how transformers computes them, or its beam search."""
_OFF_AT_ONE = (
    *("num_beams", "num_beam_groups", "typical_p", "guidance_scale"),
    "encoder_repetition_penalty",
)
"""These are not supported. Any other keyword that is not supported is off when it is false."""
_OFF_WHEN_FALSE = (
    *("output_attentions", "output_hidden_states", "renormalize_logits", "remove_invalid_values"),
    *("epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size", "diversity_penalty"),
    *("penalty_alpha", "token_healing", "low_memory", "is_assistant", "use_mtp", "synced_gpus"),
)


def merged(config: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords win over a `generation_config` among them, and that over the model's own."""
    rest = dict(keywords)
    given = rest.pop("generation_config", None) or {}
    entries = (given if isinstance(given, Mapping) else vars(given)).items()
    chosen = {k: v for k, v in entries if v is not None and k[0] != "_"}
    chosen.pop("transformers_version", None)
    return {**_DEFAULTS, **config, **chosen, **rest}


class Settings:
    def __init__(self, values: Mapping[str, Any]) -> None:
        _refuse_unsupported(values)
        self.values = values
        if self.number("num_return_sequences") > 1 and not self["do_sample"]:
            raise InputError("num_return_sequences above 1 needs do_sample=True")

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)

    def number(self, name: str) -> Any:
        default, least, most = _NUMBERS[name]
        if (value := self[name]) is None:
            return default
        is_whole = isinstance(default, int)
        is_number = isinstance(value, numbers.Integral if is_whole else numbers.Real)
        if not is_number or not least <= value <= most:
            bound = "above 0" if 0 < least < 1 else f"at least {least}"
            bound += f" and at most {most}" * (most == 1)
            raise InputError(
                f"{name} must be a {'whole ' * is_whole}number{f', {bound}' * (least >= 0)}, "
                f"not {value!r}"
                + "; for greedy search, pass do_sample=False"
                * (name == "temperature")
            )
        return int(value) if is_whole else float(value)

    def tokens(self, name: str) -> list[int]:
        found = np.ravel([] if self[name] is None else self[name])
        if found.size and (found.dtype.kind not in "iu" or found.min() < 0):
            raise InputError(f"{name} must be a token's id or a list of them, not {self[name]!r}")
        return found.tolist()

    @property
    def stop_strings(self) -> list[str]:
        given = self["stop_strings"] or []
        found = [given] if isinstance(given, str) else list(given)
        if not all(isinstance(each, str) and each for each in found):
            raise InputError(f"stop_strings must be a string or a list of them, not {given!r}")
        return found

    def new_tokens(self, width: int, context: int) -> int:
        """The most to add to prompts of this width."""
        if self["max_new_tokens"] is not None:
            return min(self.number("max_new_tokens"), _LARGEST)
        if self["max_length"] is None:
            return max(min(_DEFAULT_NEW_TOKENS, context - width), 1)
        if (length := self.number("max_length")) <= width:
            raise InputError(
                f"the prompt has {width} tokens, and max_length is {length}: pass max_new_tokens"
            )
        return min(length - width, _LARGEST)

    def for_loop(self, width: int, context: int) -> dict[str, Any]:
        """The fields of the loop's own `Settings`."""
        samples = bool(self["do_sample"])
        unused = () if samples else ("temperature", "top_k", "top_p", "min_p")
        found = {n: _NUMBERS[n][0] if n in unused else self.number(n) for n in _NUMBERS}
        found = {n: min(x, _LARGEST) if isinstance(x, int) else x for n, x in found.items()}
        if self["min_new_tokens"] is None:
            found["min_new_tokens"] = max(found["min_length"] - width, 0)
        padding = self["pad_token_id"]
        return found | {
            **{name: self.tokens(name) for name in LISTS},
            "max_new_tokens": self.new_tokens(width, context),
            "do_sample": samples,
            "seed": self._seed() % (1 << 63) if samples else 0,
            "pad_token_id": [*self.tokens("eos_token_id"), 0][0]
            if padding is None
            else int(padding),
        }

    def _seed(self) -> int:
        """Without one, `torch.manual_seed` makes a run repeat, as it does in transformers."""
        if self["seed"] is not None:
            return self.number("seed")
        torch = sys.modules.get("torch")
        return int(torch.randint(1 << 62, (), device="cpu")) if torch else secrets.randbits(62)


def _refuse_unsupported(values: Mapping[str, Any]) -> None:
    supported = [*_NUMBERS, *LISTS, *_OTHERS]
    for name, value in values.items():
        is_off = value == 1 if name in _OFF_AT_ONE else name in _OFF_WHEN_FALSE and not value
        if is_off or value is None or name in supported or name in _WITHOUT_EFFECT:
            continue
        near = difflib.get_close_matches(name, supported, 1, cutoff=0.8)
        raise InputError(
            f"a generator does not support {name}={value!r:.40}"
            + (f"; did you mean {near[0]}?" if near else f"; to turn it off, pass {name}=None")
        )
    if values.get("cache_implementation") == "quantized":
        raise InputError("a generator does not support cache_implementation='quantized'")
