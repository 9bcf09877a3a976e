"""Changes a row's logits by its tokens, as transformers' processors do and in their order."""

import math

from mlirpipe.runtime.cpu.native.language import Word, c, int32
from mlirpipe.runtime.loop.floats import divide, is_less, load_float32, multiply, store_float32

NEVER = -math.inf


def penalise(request: Word, row: Word, width: Word, scores: Word) -> Word:
    """`scores` are for the column `width`."""
    settings, made = request.settings, width - request.prompt_width
    history = request.tokens + 8 * (row * request.pitch + request.starts[row])
    length = width - request.starts[row]
    if settings.repetition_penalty != 1.0:
        _penalise_repeats(request, scores, history, length)
    prefix = settings.no_repeat_ngram_size - 1
    for n in range(length - prefix if prefix >= 0 else 0):
        if not int32(c.memcmp(history + 8 * n, history + 8 * (length - prefix), 8 * prefix)):
            _set(request, scores, history[n + prefix], NEVER)
    if made < settings.min_new_tokens:
        _set_each(request, scores, settings.eos_token_id, NEVER)
    forces_first = request.prompt_width == 1 and not _is_empty(settings.forced_bos_token_id)
    if forces_first and made == 0:
        _force(request, scores, settings.forced_bos_token_id)
    if made == settings.max_new_tokens - 1 and not _is_empty(settings.forced_eos_token_id):
        _force(request, scores, settings.forced_eos_token_id)
    _set_each(request, scores, settings.suppress_tokens, NEVER)
    if made == forces_first:
        _set_each(request, scores, settings.begin_suppress_tokens, NEVER)


def is_among(token: Word, tokens: Word) -> Word:
    while not _is_empty(tokens) and tokens[0] != token:
        tokens += 8
    return not _is_empty(tokens)


def _is_empty(tokens: Word) -> Word:
    return not tokens or tokens[0] < 0


def _penalise_repeats(request: Word, scores: Word, history: Word, length: Word) -> Word:
    """All are read before any is written, so that a token that came twice is penalised once."""
    penalty, lowered = request.settings.repetition_penalty, request.workspace
    for n in range(length):
        score = load_float32(scores + 4 * min(history[n], request.decoder.vocabulary - 1))
        lowered[n] = multiply(score, penalty) if is_less(score, 0.0) else divide(score, penalty)
    for n in range(length):
        _set(request, scores, history[n], lowered[n])


def _force(request: Word, scores: Word, tokens: Word) -> Word:
    for token in range(request.decoder.vocabulary):
        store_float32(scores + 4 * token, NEVER)
    _set_each(request, scores, tokens, 0.0)


def _set_each(request: Word, scores: Word, tokens: Word, score: Word) -> Word:
    while not _is_empty(tokens):
        _set(request, scores, tokens[0], score)
        tokens += 8


def _set(request: Word, scores: Word, token: Word, score: Word) -> Word:
    if token < request.decoder.vocabulary:
        store_float32(scores + 4 * token, score)
