"""Runs the native loop from Python."""

import ctypes
import functools
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlirpipe.errors import Error, InputError
from mlirpipe.runtime import forks
from mlirpipe.runtime.calls.entry import Linked
from mlirpipe.runtime.cpu.image import DTYPES
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.cpu.native.arguments import MAX_RANK
from mlirpipe.runtime.cpu.native.language import Struct, array
from mlirpipe.runtime.cpu.native.layout import Frame
from mlirpipe.runtime.cpu.native.python_calls import FAIL, IMAGE, OBJECTS
from mlirpipe.runtime.loop import cache, decoding, drafting, passes, penalties, sampling
from mlirpipe.runtime.loop.records import (
    LISTS,
    MESSAGES,
    Decoder,
    Outcome,
    Request,
    Settings,
    Stage,
)
from mlirpipe.runtime.program.generator import LEADING_INPUTS, GeneratorSpec

MODULES = (decoding, passes, cache, penalties, sampling, drafting)
_LEADING = (("int64", (1, 1)), ("int64", (1,)), ("uint8", (1,)), ("uint8", (1,)))
_ERRORS = {Outcome.NO_MEMORY: MemoryError, Outcome.PAST_CONTEXT: InputError}


@functools.cache
def _library() -> Any:
    return linker().compile(MODULES, ("advance", "clear"), level=1)


def _function(name: str) -> int:
    with forks.native_state:
        return _library()[f"mlirpipe_{name}"]


def argument_words(dtype: str, shape: Sequence[Any], address: int = 0) -> list[Any]:
    code, bits = DTYPES[dtype]
    return [address, code | bits << 8 | len(shape) << 32, *shape, *[0] * (MAX_RANK - len(shape))]


def operand_words(spec: GeneratorSpec) -> list[int]:
    """`Decoder.operands` with an empty cache."""
    tensors = spec.cache.shapes(1, 1, 1)
    return [word for each in (*_LEADING, *tensors) for word in argument_words(*each)]


def decoder_fields(spec: GeneratorSpec, programs: int) -> dict[str, int]:
    """Those of a `Decoder` that are not addresses."""
    growing_end = LEADING_INPUTS + len(spec.cache.keys_and_values)
    return {
        "step_count": spec.step_count,
        "callee_count": programs,
        "vocabulary": spec.vocabulary,
        "context": spec.context,
        "growing_end": growing_end,
        "state_end": growing_end + len(spec.cache.states),
        "operand_count": growing_end + len(spec.cache.states) + len(spec.cache.sources),
    }


class _Record:
    """A struct in memory. It keeps alive the arrays and records that its fields were given."""

    def __init__(self, kind: type[Struct], **fields: Any) -> None:
        self._kept, self._places = fields, {name: n for n, name in enumerate(kind.__annotations__)}
        self._words = array(kind.words(**{name: _word(x) for name, x in fields.items()}))
        self.address = ctypes.addressof(self._words)

    def __getitem__(self, name: str) -> int:
        return self._words[self._places[name]]


def _word(value: Any) -> Any:
    return value.ctypes.data if isinstance(value, np.ndarray) else getattr(value, "address", value)


def _words(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


class Session:
    """A model with a cache of its own, for one `Run` at a time."""

    def __init__(self, spec: GeneratorSpec, entries: Sequence[Linked]) -> None:
        self.spec, self.entries = spec, entries
        self.order = _words([])
        """The present run's `Request.order`."""
        self.logits = _words(argument_words("float32", ()))
        self.decoder = _Record(
            Decoder,
            callees=_words([(each.native[IMAGE], id(each.native[OBJECTS])) for each in entries]),
            operands=_words(operand_words(spec)),
            logits=self.logits,
            **decoder_fields(spec, len(entries)),
        )
        clear = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(_function("clear"))
        weakref.finalize(self, lambda decoder: clear(decoder.address), self.decoder).atexit = False


class Run:
    """One request. Iterating runs it, and yields the stages that are among its `pauses`.

    The rows of `prompts` are padded on the left, up to their `starts`. `sessions` has the model's,
    and then its assistant's if there is one.
    """

    def __init__(
        self,
        sessions: Sequence[Session],
        settings: Mapping[str, Any],
        prompts: np.ndarray,
        starts: np.ndarray,
        sources: Sequence[tuple[str, np.ndarray]],
        pauses: Collection[Stage],
    ) -> None:
        self._sessions, self._sources, spec = sessions, sources, sessions[0].spec
        height, width = prompts.shape
        pitch = min(width + settings["max_new_tokens"], spec.context + 1)
        self._tokens = np.zeros((height, pitch), np.int64)
        self._tokens[:, :width] = prompts
        self._order = _words(np.argsort(starts, kind="stable"))
        for session in sessions:
            session.order = self._order
        self.ends, self.cutoffs = np.zeros(height, np.int64), np.zeros(height, np.float64)
        lists = {name: _words([*settings[name], -1]) for name in LISTS}
        self._request = _Record(
            Request,
            settings=_Record(Settings, **{**settings, **lists}),
            **dict(
                zip(("decoder", "assistant"), (each.decoder for each in sessions), strict=False)
            ),
            sources=_words([argument_words(dtype, x.shape, _word(x)) for dtype, x in sources]),
            tokens=self._tokens,
            pitch=pitch,
            height=height,
            width=width,
            starts=_words(starts),
            ends=self.ends,
            order=self._order,
            cutoffs=self.cutoffs,
            workspace=np.empty(max(pitch, spec.vocabulary), np.int64),
            pauses=sum(1 << stage for stage in set(pauses)),
            stage=Stage.START,
        )

    def __iter__(self) -> Iterator[Stage]:
        # torch's adapter serves every program, and NumPy's only those with no fallback.
        adapters = [session.entries[0].adapter for session in self._sessions]
        adapter = max(adapters, key=lambda each: each.count_writes is not None)
        advance, repeat = _function("advance"), linker().repeat
        while True:
            frame = array(Frame.words(adapter=adapter.address, threads=adapter.thread_count()))
            outcome = repeat(advance, self._request.address, ctypes.addressof(frame))
            if outcome == Outcome.DONE:
                return
            if outcome != Outcome.PAUSED:
                self._fail(Outcome(outcome))
            yield Stage(self._request["stage"])

    @property
    def tokens(self) -> np.ndarray:
        """The prompts, and the columns that have been added."""
        return self._tokens[:, : self._request["width"]]

    @property
    def running(self) -> np.ndarray:
        """The rows that `scores` are for."""
        return self._order[: self._request["active"]]

    @property
    def scores(self) -> np.ndarray:
        """Those of the next token, in the loop's own memory. They last until the run goes on."""
        address, _, *shape = self._sessions[0].logits[:5].tolist()
        logits = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)
        return logits[:, self._request["accepted"]]

    def _fail(self, outcome: Outcome) -> None:
        for session in self._sessions if outcome == Outcome.PROGRAM_FAILED else ():
            if failure := session.decoder["callee_failure"]:
                fail: Any = session.entries[session.decoder["failed_callee"]].native[FAIL]
                fail(failure, None)
        limit = f" of {self._sessions[0].spec.context} tokens" * (outcome == Outcome.PAST_CONTEXT)
        raise _ERRORS.get(outcome, Error)(MESSAGES[outcome] + limit)
