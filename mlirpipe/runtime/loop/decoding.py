"""Takes a request through its stages."""

from mlirpipe.runtime.cpu.native.language import Word
from mlirpipe.runtime.loop import cache, drafting, passes, penalties, sampling
from mlirpipe.runtime.loop.records import Outcome, Stage


def advance(request: Word, frame: Word, interpret: Word) -> Word:
    """Do one stage, with at most one pass of a model. `interpret(frame)` runs a program."""
    decoder, outcome = request.decoder, Outcome.GO_ON
    match request.stage:
        case Stage.START:
            request.prompt_width, request.active = request.width, request.height
            outcome = passes.begin(decoder, request, frame, interpret)
            if request.assistant and not outcome:
                outcome = passes.begin(request.assistant, request, frame, interpret)
            request.stage = Stage.PLAN
        case Stage.PLAN:
            if request.width > decoder.context:
                return Outcome.PAST_CONTEXT
            drafting.plan_drafts(request)
            request.stage = Stage.DRAFT if request.drafted < request.draft_limit else Stage.READ
        case Stage.DRAFT:
            outcome = drafting.ask_assistant(request, frame, interpret)
            request.stage = Stage.DRAFT if request.drafted < request.draft_limit else Stage.READ
        case Stage.READ:
            end = request.width + request.drafted
            outcome = passes.read(decoder, request, end, request.drafted + 1, frame, interpret)
            request.stage = Stage.PENALISE if decoder.filled == end else Stage.READ
        case Stage.PENALISE:
            for slot in range(request.active):
                scores = passes.scores_of(decoder, slot, request.accepted)
                penalties.penalise(request, request.order[slot], request.width, scores)
            request.stage = Stage.CHOOSE
        case Stage.CHOOSE:
            outcome = _choose(request)
            request.stage = Stage.CONTINUE
        case Stage.CONTINUE:
            outcome = _continue(request)
    if outcome:
        return outcome
    return Outcome.PAUSED if request.pauses >> request.stage & 1 else Outcome.GO_ON


def _choose(request: Word) -> Word:
    """Write the next column."""
    settings, width = request.settings, request.width
    guess = request.tokens[width] if request.accepted < request.drafted else -1
    for row in range(request.height):
        request.tokens[row * request.pitch + width] = settings.pad_token_id
    for slot in range(request.active):
        row = request.order[slot]
        scores = passes.scores_of(request.decoder, slot, request.accepted)
        token = sampling.choose(request, row, width, scores)
        if token < 0:
            return Outcome.BAD_SCORES
        request.tokens[row * request.pitch + width] = token
        is_last = width + 1 - request.prompt_width >= settings.max_new_tokens
        if is_last or penalties.is_among(token, settings.eos_token_id):
            request.ends[row] = width + 1
    request.width += 1
    if guess >= 0 and guess == request.tokens[width]:
        request.accepted += 1
    else:
        drafting.end_drafts(request)
    return Outcome.GO_ON


def _continue(request: Word) -> Word:
    """Finished rows leave the cache. After a right guess, the next logits are there already."""
    slot = 0
    while slot < request.active:
        if request.ends[request.order[slot]]:
            request.active -= 1
            request.order[slot] = request.order[request.active]
            cache.move_row(request.decoder, slot, request.active)
        else:
            slot += 1
    request.stage = Stage.PENALISE if request.accepted else Stage.PLAN
    return Outcome.GO_ON if request.active else Outcome.DONE
