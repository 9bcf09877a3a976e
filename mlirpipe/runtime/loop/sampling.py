"""Chooses a token from a row of scores: the best, or one that is drawn as transformers draws.

A candidate is one word, with a key above the token, so that sorting words sorts by the key.
"""

import math

from mlirpipe.runtime.cpu.native.language import Word, c, int32, load32
from mlirpipe.runtime.loop import floats
from mlirpipe.runtime.loop.floats import BLOCK, is_less, load_float32, multiply, subtract
from mlirpipe.runtime.loop.penalties import NEVER

TOKEN_BITS = 24
_TOKEN = (1 << TOKEN_BITS) - 1
_BEST_WEIGHT = float(1 << 62 - TOKEN_BITS)
"""Probabilities are integers, and this is that of the best token."""
_LAST_OF_53_BITS = 2.0**-53
_GOLDEN = 0x9E3779B97F4A7C15


def choose(request: Word, row: Word, width: Word, scores: Word) -> Word:
    """The token for the column `width`, or -1 if the scores allow none."""
    settings, vocabulary = request.settings, request.decoder.vocabulary
    best = _best(scores, vocabulary)
    if best < 0 or not settings.do_sample:
        return best
    highest, found = load_float32(scores + 4 * best), request.workspace
    if not is_less(highest, math.inf):
        return -1
    count, total = _top_k(scores, vocabulary, settings.top_k, found), 0
    for n in range(count):
        token = found[n] & _TOKEN
        gap = floats.divide(
            subtract(load_float32(scores + 4 * token), highest), settings.temperature
        )
        weight = floats.to_int(multiply(floats.exp(gap), _BEST_WEIGHT))
        found[n], total = weight << TOKEN_BITS | token, total + weight
    if is_less(settings.top_p, 1.0):
        unwanted = multiply(subtract(1.0, settings.top_p), floats.from_int(total))
        count = _top_p(found, count, floats.to_int(unwanted))
    least = floats.to_int(multiply(settings.min_p, _BEST_WEIGHT))
    count, total, lowest = _keep_from(found, count, least << TOKEN_BITS), 0, highest
    for n in range(count):
        score = load_float32(scores + 4 * (found[n] & _TOKEN))
        total, lowest = (
            total + (found[n] >> TOKEN_BITS),
            score if is_less(score, lowest) else lowest,
        )
    request.cutoffs[row] = lowest
    share = _random(settings.seed, row, width - request.starts[row])
    return _draw(found, min(floats.to_int(multiply(share, floats.from_int(total))), total - 1))


def _best(scores: Word, vocabulary: Word) -> Word:
    best, highest, token = -1, NEVER, _next_from(scores, vocabulary, 0, NEVER)
    while token < vocabulary:
        score = load_float32(scores + 4 * token)
        if floats.is_nan(score):
            return -1
        if is_less(highest, score):
            best, highest = token, score
        token = _next_from(scores, vocabulary, token + 1, highest)
    return best


def _next_from(scores: Word, vocabulary: Word, token: Word, least: Word) -> Word:
    """The first token from this one on whose score is not below `least`."""
    while token + BLOCK <= vocabulary and floats.are_all_less(scores + 4 * token, least):
        token += BLOCK
    while token < vocabulary and is_less(load_float32(scores + 4 * token), least):
        token += 1
    return token


def _top_k(scores: Word, vocabulary: Word, k: Word, found: Word) -> Word:
    """The best `k` and their equals, or all if `k` is 0. Returns how many."""
    count, least, token = 0, NEVER, 0
    room = 2 * k if k > 0 and k < vocabulary else 0
    while token < vocabulary:
        bits = load32(scores + 4 * token)
        key = bits ^ (0xFFFFFFFF if bits >> 31 else 1 << 31)  # In the order of the floats.
        found[count], count = key << TOKEN_BITS | token, count + 1
        token = _next_from(scores, vocabulary, token + 1, least)
        if room and count > k and (count == room or token == vocabulary):
            c.qsort(found, count, 8, _compare_falling)
            least = load_float32(scores + 4 * (found[k - 1] & _TOKEN))
            count = _keep_from(found, count, found[k - 1] >> TOKEN_BITS << TOKEN_BITS)
            room = 2 * count
    return count


def _top_p(found: Word, count: Word, unwanted: Word) -> Word:
    """Drop the least likely, while they weigh no more than `unwanted`. Returns how many stay."""
    # Most weigh so little that together they surely go, and those need no sorting.
    light = min(unwanted // count, floats.to_int(_BEST_WEIGHT)) << TOKEN_BITS
    for n in range(count):
        unwanted -= found[n] >> TOKEN_BITS if found[n] < light else 0
    count = _keep_from(found, count, light)
    c.qsort(found, count, 8, _compare_falling)
    while count > 1 and found[count - 1] >> TOKEN_BITS <= unwanted:
        count, unwanted = count - 1, unwanted - (found[count - 1] >> TOKEN_BITS)
    return count


def _keep_from(found: Word, count: Word, least: Word) -> Word:
    kept = 0
    for n in range(count):
        found[kept], kept = found[n], kept + (found[n] >= least)
    return kept


def _compare_falling(left: Word, right: Word) -> Word:
    return int32((left[0] < right[0]) - (left[0] > right[0]))


def _draw(found: Word, point: Word) -> Word:
    while point >= found[0] >> TOKEN_BITS:
        point, found = point - (found[0] >> TOKEN_BITS), found + 8
    return found[0] & _TOKEN


def _random(seed: Word, row: Word, position: Word) -> Word:
    """From 0 to 1. It has no state, so it depends neither on other rows nor on wrong guesses."""
    bits = _mixed(_mixed(_mixed(seed + _GOLDEN) + row * _GOLDEN) + position * _GOLDEN)
    return multiply(floats.from_int(bits >> 11), _LAST_OF_53_BITS)


def _mixed(word: Word) -> Word:
    """The finaliser of SplitMix64."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31
