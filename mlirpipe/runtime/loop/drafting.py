"""Guesses the next tokens of a single row, from its own text or with a smaller model.

The guesses are written after the row's last token, and one pass gives the logits after each. A
token is then chosen as it would be without them, and they count for as long as they match.
"""

from mlirpipe.runtime.cpu.native.language import Word, c
from mlirpipe.runtime.loop import cache, passes, penalties, sampling
from mlirpipe.runtime.loop.records import Outcome
from mlirpipe.runtime.program.generator import FEW_TOKENS

_SHORTEST_MATCH = 3
"""Shorter runs repeat by chance, and a pass with wrong guesses is slower than one with none."""
_LONGEST_MATCH = 32
"""Where comparing stops. A text that has repeated for so long will most likely go on repeating."""
_FIRST_REACH = 3
"""The assistant's guesses at first. They grow by 2 when all were right, and else shrink by 1."""


def plan_drafts(request: Word) -> Word:
    """Look guesses up, or say in `draft_limit` how many the assistant is to make."""
    settings, width = request.settings, request.width
    wanted = request.prompt_width + settings.max_new_tokens - width - 1
    room = min(wanted, request.decoder.context - width)
    # In a longer pass, or in the prompt's, a guess would be rounded otherwise than a token alone.
    room = min(room, FEW_TOKENS - 1) if width > request.prompt_width else 0
    request.draft_limit = 0
    if settings.prompt_lookup_num_tokens > 0 and not cache.is_recurrent(request.decoder):
        request.drafted = _look_up(
            request.tokens, width, min(room, settings.prompt_lookup_num_tokens)
        )
    if request.assistant and not request.drafted:
        reach = request.assistant_reach if request.assistant_reach else _FIRST_REACH
        request.assistant_reach = min(reach, settings.num_assistant_tokens)
        room = min(room, request.assistant.context - width + 1)
        request.draft_limit = min(room, request.assistant_reach)


def ask_assistant(request: Word, frame: Word, interpret: Word) -> Word:
    """One pass of the assistant, which makes a guess once it has read all the tokens."""
    assistant, end = request.assistant, request.width + request.drafted
    outcome = passes.read(assistant, request, end, 1, frame, interpret)
    if outcome or assistant.filled < end:
        return outcome
    scores = passes.scores_of(assistant, 0, 0)
    penalties.penalise(request, 0, end, scores)
    request.tokens[end] = max(sampling.choose(request, 0, end, scores), 0)
    request.drafted += 1
    return Outcome.GO_ON


def end_drafts(request: Word) -> Word:
    """The last token was not a guess, so the caches forget the guesses from its column on."""
    decoder, assistant = request.decoder, request.assistant
    decoder.filled = min(decoder.filled, request.width - 1)
    if assistant:
        assistant.filled = min(assistant.filled, request.width - 1)
    if request.draft_limit > 0:
        change = 2 if request.accepted == request.drafted else -1
        request.assistant_reach = max(request.assistant_reach + change, 1)
    request.drafted, request.accepted = 0, 0


def _look_up(tokens: Word, width: Word, most: Word) -> Word:
    """Copy what followed the longest earlier run like the last tokens. Returns how many."""
    longest, follower = 0, 0
    for end in range(1, width):
        length = 0
        while length < min(end, _LONGEST_MATCH):
            if tokens[end - 1 - length] != tokens[width - 1 - length]:
                break
            length += 1
        if length > longest:
            longest, follower = length, end
    # The longer the match, the more tokens it is trusted for.
    count = min(min(most, width - follower), 2 * (longest - _SHORTEST_MATCH + 1))
    if count <= 0:
        return 0
    c.memcpy(tokens + 8 * width, tokens + 8 * follower, 8 * count)
    return count
