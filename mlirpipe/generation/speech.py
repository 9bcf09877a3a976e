"""The prompts and results of speech recognisers that are steered by tokens, as Whisper is."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlirpipe.errors import InputError
from mlirpipe.runtime.program.generator import GeneratorSpec

CONFIG = (
    *("lang_to_id", "task_to_id", "no_timestamps_token_id", "forced_decoder_ids"),
    *("language", "task", "return_timestamps"),
)
"""The entries of a generation config that only these models have."""
_UNUSED = (
    *("alignment_heads", "is_multilingual", "max_initial_timestamp_index", "prev_sot_token_id"),
    *("attention_mask", "language_codes"),
)
"""They matter only for timestamps and for audio that is longer than one window."""
_WITHOUT_LIMITS = (
    *("decoder_input_ids", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("min_new_tokens", "min_length"),
)


def is_steered(spec: GeneratorSpec) -> bool:
    return spec.source_name == "input_features" and bool(spec.cache.sources)


def with_prompt(
    values: dict[str, Any], rows: int, spec: GeneratorSpec, generate: Callable[..., Any]
) -> dict[str, Any]:
    """The keywords with `decoder_input_ids` in place of a language and a task.

    With no language, `generate(**keywords)` is asked for the likeliest one.
    """
    if values.get("return_timestamps"):
        raise InputError("a generator does not support return_timestamps=True")
    rest = {name: value for name, value in values.items() if name not in CONFIG + _UNUSED}
    if values.get("decoder_input_ids") is None:
        prompts = [_prompt(values, each) for each in _languages(values, rows, spec, generate)]
        rest["decoder_input_ids"] = prompts
    if rest.get("max_length") is not None:  # Here it does not count the prompt.
        width = len(rest["decoder_input_ids"][0])
        rest["max_length"] = min(rest["max_length"] + width, spec.context)
    return rest


def transcripts(new: np.ndarray, ends: list[int], padding: int) -> np.ndarray:
    """Of the new tokens, without the one that ends each text."""
    is_over = np.cumsum(np.isin(new, ends), 1) > 0
    return np.where(is_over, padding, new)[:, : (~is_over).sum(1).max()]


def _languages(
    values: dict[str, Any], rows: int, spec: GeneratorSpec, generate: Callable[..., Any]
) -> list[int | None]:
    known, given = values.get("lang_to_id"), values.get("language")
    if not known and (given or values.get("task")):
        raise InputError("this model knows one language, and takes neither language nor task")
    if given is not None:
        names = [given] * rows if isinstance(given, str) else list(given)
        return [_language_token(name, values) for name in names]
    if not known or _forced(values)[:1] not in ([], [None]):
        return [None] * rows
    others = np.setdiff1d(np.arange(spec.vocabulary), list(known.values()))
    plain = dict.fromkeys(_WITHOUT_LIMITS) | {"do_sample": False, "max_new_tokens": 1}
    start = {"decoder_start_token_id": values.get("decoder_start_token_id")}
    return generate(**plain, **start, suppress_tokens=others)[:, -1].tolist()


def _language_token(name: str, values: dict[str, Any]) -> int:
    code = values.get("language_codes", {}).get(name.lower(), name.lower())
    for token in (code, f"<|{code}|>"):
        if token in values["lang_to_id"]:
            return values["lang_to_id"][token]
    raise InputError(f"the model does not know the language {name!r}")


def _forced(values: dict[str, Any]) -> list[int | None]:
    """An older way to give the prompt, which a language or a task overrides."""
    is_overridden = values.get("language") or values.get("task")
    return [] if is_overridden else [token for _, token in values.get("forced_decoder_ids") or ()]


def _prompt(values: dict[str, Any], language: int | None) -> list[int]:
    tokens = [values.get("decoder_start_token_id"), *_forced(values)]
    if language is not None:
        tokens[1:2] = [language]
    if task := values.get("task") or (values.get("language") and "transcribe"):
        if task not in values["task_to_id"]:
            raise InputError(f"task must be {' or '.join(values['task_to_id'])}, not {task!r}")
        tokens.append(values["task_to_id"][task])
    if tokens[-1] != values.get("no_timestamps_token_id"):
        tokens.append(values.get("no_timestamps_token_id"))
    return [token for token in tokens if token is not None]
