"""Runs a model over the columns that its cache lacks."""

from mlirpipe.runtime.cpu.native.arguments import ARGUMENT_BYTES
from mlirpipe.runtime.cpu.native.language import Word, c
from mlirpipe.runtime.loop import cache
from mlirpipe.runtime.loop.records import Outcome
from mlirpipe.runtime.program.generator import FEW_TOKENS, LEADING_INPUTS

_NARROWEST_CHUNK = 32
"""Of each prompt in a large batch. With fewer queries, attention leaves vector lanes idle."""


def begin(decoder: Word, request: Word, frame: Word, interpret: Word) -> Word:
    """Keep what the cache has of the prompt, and run the encoder if there is one."""
    decoder.filled, decoder.callee_failure = _reusable(decoder, request), 0
    if not decoder.filled:
        cache.clear(decoder)
        decoder.cache_rows = request.height
    if decoder.step_count == decoder.callee_count:
        return Outcome.GO_ON
    frame.plain_inputs = request.sources
    frame.plain_outputs = cache.operand(decoder, decoder.state_end)
    return _call(decoder, decoder.step_count, decoder.callee_count, frame, interpret)


def _reusable(decoder: Word, request: Word) -> Word:
    """The last token is always read again, for its logits. A state cannot be taken back.

    A prompt that comes twice ends with the same kind of pass, so it gets the very same logits.
    """
    if request.height != 1 or decoder.cache_rows != 1 or decoder.operand_count > decoder.state_end:
        return 0
    again = decoder.last_pass_of_prompt if request.width == decoder.last_prompt_width else 1
    count, most = 0, min(decoder.filled, request.width - min(again, FEW_TOKENS + 1))
    while count < most and decoder.cached_tokens[count] == request.tokens[count]:
        count += 1
    return count if count == decoder.filled or not cache.is_recurrent(decoder) else 0


def read(decoder: Word, request: Word, end: Word, kept: Word, frame: Word, interpret: Word) -> Word:
    """One pass, toward the column `end`. The pass that reaches it has logits for `kept` columns."""
    first = decoder.filled
    count = _chunk(decoder, request, _begun(request, first + 1))
    count = _chunk(decoder, request, _begun(request, first + count))
    if first + count > end - kept:
        count = end - first
    rows = _begun(request, first + count)
    # Its bytes also stand for the two inputs of which only the size counts.
    tokens = c.malloc(8 * rows * (count + 1) + first)
    if not tokens or not cache.reserve(decoder, first + count):
        c.free(tokens)
        cache.clear(decoder)
        return Outcome.NO_MEMORY
    starts = tokens + 8 * rows * count
    for slot in range(rows):
        row = request.order[slot]
        starts[slot] = request.starts[row]
        for n in range(count):
            token = request.tokens[row * request.pitch + first + n]
            tokens[slot * count + n] = token if first + n >= starts[slot] else 0
    for n in range(decoder.operand_count):
        cache.operand(decoder, n).shape[0] = rows
    for n in range(LEADING_INPUTS):
        cache.operand(decoder, n).elements = starts if n == 1 else tokens
    decoder.operands.shape[1] = count
    cache.operand(decoder, 2).shape[0] = first + count
    cache.operand(decoder, 3).shape[0] = kept if first + count == end else 1
    c.free(decoder.logits.elements)
    c.memset(decoder.logits, 0, ARGUMENT_BYTES)
    frame.plain_inputs, frame.plain_outputs = decoder.operands, decoder.logits
    outcome = _call(decoder, 0, decoder.step_count, frame, interpret)
    if not outcome:
        c.memcpy(decoder.cached_tokens + 8 * first, tokens, 8 * count)
        decoder.filled = first + count
        if decoder.filled == request.prompt_width:
            decoder.last_prompt_width, decoder.last_pass_of_prompt = decoder.filled, count
    c.free(tokens)
    return outcome


def scores_of(decoder: Word, slot: Word, column: Word) -> Word:
    """The address of some logits of the last pass. `column` counts among those that it kept."""
    logits = decoder.logits
    return logits.elements + 4 * decoder.vocabulary * (slot * logits.shape[1] + column)


def _begun(request: Word, end: Word) -> Word:
    """How many rows have a token before this column. The others are left out of a pass."""
    count = 0
    while count < request.active and request.starts[request.order[count]] < end:
        count += 1
    return count


def _chunk(decoder: Word, request: Word, rows: Word) -> Word:
    """A recurrent layer takes one token at a time, as it does after the prompt."""
    tokens = 1 if cache.is_recurrent(decoder) else request.settings.prefill_chunk_size
    return max(tokens // rows, min(tokens, _NARROWEST_CHUNK))


def _call(decoder: Word, first: Word, end: Word, frame: Word, interpret: Word) -> Word:
    """Run the first of these programs that serves the sizes. If none does, the first says why."""
    for n in range(first, end):
        frame.image, frame.objects = decoder.callees[2 * n], decoder.callees[2 * n + 1]
        frame.is_plain, frame.is_accepted = True, False
        failure = interpret(frame)
        if not failure:
            decoder.callee_failure = 0
            return Outcome.GO_ON
        if frame.is_accepted or n == first:
            decoder.failed_callee, decoder.callee_failure = n, failure
        if frame.is_accepted:
            break
    cache.clear(decoder)
    return Outcome.PROGRAM_FAILED
