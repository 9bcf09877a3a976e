"""The records that the loop's modules share."""

from __future__ import annotations

import enum

from mlirpipe.runtime.cpu.native.language import Struct, Word


class Stage(enum.IntEnum):
    """What a request does next. Its caller can ask for a pause before any of these."""

    START, PLAN, DRAFT, READ = range(1, 5)
    PENALISE, CHOOSE, CONTINUE = range(5, 8)
    """The logits of the next token are there; they are penalised; the token has been written."""


class Outcome(enum.IntEnum):
    GO_ON, PAUSED, DONE, PROGRAM_FAILED, NO_MEMORY, PAST_CONTEXT, BAD_SCORES = range(7)


MESSAGES = {
    Outcome.NO_MEMORY: "there is not enough memory for the cache",
    Outcome.PAST_CONTEXT: "the text has become longer than the model's context",
    Outcome.BAD_SCORES: "no token can be chosen: a score is NaN, or the highest is infinite",
}


class Decoder(Struct):
    """A model's programs, and a cache."""

    callees: Word
    """For each program, its `Image` and the host's objects. The steps come first."""
    step_count: Word
    callee_count: Word
    vocabulary: Word
    context: Word
    operands: Word
    """An `Argument` for each input of a step."""
    growing_end: Word
    state_end: Word
    operand_count: Word
    """Where the keys and values, the states, and the encoder's outputs end among `operands`."""
    logits: Word
    """An `Argument` with the last pass's result."""
    cache_rows: Word
    cache_columns: Word
    """The cache has room for these."""
    filled: Word
    """How many columns the cache holds."""
    cached_tokens: Word
    """Those of its first row."""
    last_prompt_width: Word
    last_pass_of_prompt: Word
    """The tokens of the latest prompt, and of the pass that ended it."""
    failed_callee: Word
    callee_failure: Word


class Settings(Struct):
    """`model_settings`, with the names and meanings of transformers. A list ends with -1."""

    max_new_tokens: Word
    min_new_tokens: Word
    do_sample: Word
    temperature: Word
    top_k: Word
    top_p: Word
    min_p: Word
    seed: Word
    repetition_penalty: Word
    no_repeat_ngram_size: Word
    prompt_lookup_num_tokens: Word
    num_assistant_tokens: Word
    prefill_chunk_size: Word
    pad_token_id: Word
    eos_token_id: Word
    forced_bos_token_id: Word
    forced_eos_token_id: Word
    suppress_tokens: Word
    begin_suppress_tokens: Word


REALS = ("temperature", "top_p", "min_p", "repetition_penalty")
LISTS = tuple(Settings.__annotations__)[-5:]


class Request(Struct):
    """One call of `generate`. The caller gives the fields up to `stage`, and zeros the rest."""

    settings: Word
    decoder: Word
    assistant: Word
    """Another `Decoder`, or 0."""
    sources: Word
    """The encoder's inputs, as `Argument`s."""
    tokens: Word
    """A matrix with `pitch` words to a row. The prompts all end at the column `width`."""
    pitch: Word
    height: Word
    width: Word
    starts: Word
    """For each row, the column at which its padding ends. The least is 0."""
    ends: Word
    """For each row, 0 until it is finished. The caller may finish one during a pause."""
    order: Word
    """The row that each row of the cache is for. At first, their `starts` must not fall."""
    cutoffs: Word
    """For each row, the lowest score that sampling could have chosen."""
    workspace: Word
    """As many words as the vocabulary or the pitch, whichever is more."""
    pauses: Word
    """A bit for each `Stage`."""
    stage: Word
    prompt_width: Word
    active: Word
    """How many rows of the cache are in use."""
    draft_limit: Word
    drafted: Word
    """How many guesses follow the column `width`, or did before the last pass."""
    accepted: Word
    """How many of them have been found right since that pass."""
    assistant_reach: Word
