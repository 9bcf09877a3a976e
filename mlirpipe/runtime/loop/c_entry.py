"""A C program as the loop's caller: the functions that a generator's `model.h` adds."""

from __future__ import annotations

from mlirpipe.runtime.cpu.native import c_host, interpreter
from mlirpipe.runtime.cpu.native.arguments import ARGUMENT_BYTES
from mlirpipe.runtime.cpu.native.c_host import Exported, Status, report
from mlirpipe.runtime.cpu.native.language import (
    Struct,
    Word,
    address,
    atomic_load,
    c,
    int32,
    stack,
)
from mlirpipe.runtime.cpu.native.layout import BOOL, INT, Frame
from mlirpipe.runtime.loop import cache, decoding
from mlirpipe.runtime.loop.floats import is_less
from mlirpipe.runtime.loop.records import Decoder, Outcome, Request, Settings, Stage

_MOST = 1 << 40
"""Of any count: far from overflowing a word."""
_ROW_WORDS = 4
"""For the one row's start, end, place and cutoff."""


class Generating(Struct):
    """What `export_library` adds for a generator."""

    empty_decoder: Word
    """A `Decoder` with its `operands`, which each instance copies."""
    usual_settings: Word
    first_token: Word
    """Of an encoder-decoder's answer."""
    outcomes: Word
    """A `Status` and a message for each `Outcome`."""


def default_settings(settings: Word) -> Word:
    c.memcpy(settings, c_host.library().generating.usual_settings, 8 * Settings.WORDS)


def generate(
    model: Word, prompt: Word, count: Word, settings: Word, hear: Word, user: Word, message: Word
) -> Word:
    """Calls take turns, since they share the cache."""
    settings = settings if settings else c_host.library().generating.usual_settings
    if not prompt or count < 1 or count > _MOST or not hear:
        return report(message, Status.BAD_INPUT, "a prompt and a callback are needed")
    for n in range(count):
        if prompt[n] < 0:
            return report(message, Status.OUT_OF_RANGE, "the prompt has a negative token")
    if not _are_valid(settings):
        return report(message, Status.BAD_INPUT, "a setting is out of its range")
    c.pthread_mutex_lock(model.lock)
    status = c_host.check_file(model, message)
    if not status:
        outcome = _run(model, prompt, count, settings, hear, user)
        reason = c_host.library().generating.outcomes + 16 * outcome
        if outcome == Outcome.PROGRAM_FAILED:
            program = c_host.library().programs + 8 * Exported.WORDS * model.loop.failed_callee
            reason = program.failures + 16 * model.loop.callee_failure
        status = report(message, reason[0], reason[1]) if reason[0] else Status.OK
    c.pthread_mutex_unlock(model.lock)
    return status


def free_loop(model: Word) -> Word:
    if model.loop:
        cache.clear(model.loop)
    c.free(model.loop)


def _are_valid(settings: Word) -> Word:
    if min(settings.max_new_tokens, settings.prefill_chunk_size) < 1:
        return False
    if max(settings.max_new_tokens, settings.prefill_chunk_size) > _MOST:
        return False
    if not is_less(0.0, settings.repetition_penalty) or settings.no_repeat_ngram_size < 0:
        return False
    # The bits of doubles that are not negative are in the order of their values.
    are_shares = min(settings.top_p, settings.min_p) >= 0
    are_shares = are_shares and max(settings.top_p, settings.min_p) <= 1.0
    return not settings.do_sample or (is_less(0.0, settings.temperature) and are_shares)


def _new_decoder(model: Word) -> Word:
    empty = c_host.library().generating.empty_decoder
    nbytes = (empty.operand_count + 1) * ARGUMENT_BYTES
    decoder = c.calloc(8 * (Decoder.WORDS + 2 * empty.callee_count) + nbytes, 1)
    if decoder:
        c.memcpy(decoder, empty, 8 * Decoder.WORDS)
        decoder.callees = decoder + 8 * Decoder.WORDS
        for n in range(empty.callee_count):
            decoder.callees[2 * n] = model.images[n]
        decoder.logits = decoder.callees + 16 * empty.callee_count
        decoder.operands = decoder.logits + ARGUMENT_BYTES
        c.memcpy(decoder.operands, empty.operands, nbytes - ARGUMENT_BYTES)
    return decoder


def _run(model: Word, prompt: Word, count: Word, settings: Word, hear: Word, user: Word) -> Word:
    model.loop = model.loop if model.loop else _new_decoder(model)
    decoder, request, frame = model.loop, stack(Request.WORDS + _ROW_WORDS), stack(Frame.WORDS)
    if not decoder:
        return Outcome.NO_MEMORY
    c.memset(request, 0, 8 * (Request.WORDS + _ROW_WORDS))
    c.memset(frame, 0, 8 * Frame.WORDS)
    has_encoder = decoder.callee_count > decoder.step_count
    request.width = 1 if has_encoder else count
    if request.width > decoder.context:
        return Outcome.PAST_CONTEXT
    request.pitch = min(request.width + settings.max_new_tokens, decoder.context + 1)
    words = request.pitch + max(request.pitch, decoder.vocabulary)
    request.tokens = c.malloc(8 * words + count)
    if not request.tokens:
        return Outcome.NO_MEMORY
    first = address(c_host.library().generating.first_token)
    c.memcpy(request.tokens, first if has_encoder else prompt, 8 * request.width)
    request.workspace, request.sources = (
        request.tokens + 8 * request.pitch,
        stack(ARGUMENT_BYTES // 4),
    )
    _set_row(request.sources, prompt, INT | 64 << 8, count)
    mask = c.memset(request.tokens + 8 * words, 1, count)
    _set_row(request.sources + ARGUMENT_BYTES, mask, BOOL | 8 << 8, count)
    request.starts = request + 8 * Request.WORDS
    request.ends, request.order = request.starts + 8, request.starts + 16
    request.cutoffs, request.height = request.starts + 24, 1
    request.settings, request.decoder, request.stage = settings, decoder, Stage.START
    request.pauses, outcome = 1 << Stage.CONTINUE, Outcome.GO_ON
    while outcome <= Outcome.PAUSED:
        frame.threads = atomic_load(address(model.thread_limit))
        outcome = decoding.advance(request, frame, interpreter.run)
        if outcome == Outcome.PAUSED and int32(hear(request.tokens[request.width - 1], user)):
            outcome = Outcome.DONE
    c.free(request.tokens)
    return outcome


def _set_row(tensor: Word, elements: Word, dtype: Word, count: Word) -> Word:
    tensor.elements, tensor.dtype_and_rank = elements, dtype | 2 << 32
    tensor.shape[0], tensor.shape[1] = 1, count
