"""What `compile_generator` returns, and what `load` makes of a saved one."""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike
from typing import Any

import numpy as np

from mlirpipe.errors import InputError, needing_the_compiler
from mlirpipe.generation import speech
from mlirpipe.generation.hooks import Convert, Hooks
from mlirpipe.generation.kernels import kernels_of
from mlirpipe.generation.prompts import Prompts, as_array, is_tensor, prompts_of
from mlirpipe.generation.settings import Settings, merged
from mlirpipe.generation.text import Text
from mlirpipe.runtime import forks
from mlirpipe.runtime.calls.adapter import Adapter, NeedsTorch, present_adapter, torch_adapter
from mlirpipe.runtime.calls.entry import Entry
from mlirpipe.runtime.files.saved import (
    Saved,
    from_plain_data,
    to_plain_data,
    to_stored,
    write_saved,
)
from mlirpipe.runtime.loop.records import Stage
from mlirpipe.runtime.loop.session import Run, Session
from mlirpipe.runtime.program.summary import Summary

_USUAL_PROMPT = 128
"""The tokens that `profile` and `tune` take if they are given none."""


class Output(dict[str, Any]):
    """With `return_dict_in_generate`: `sequences`, and `scores` and `logits` if asked for."""

    sequences = property(lambda self: self["sequences"])
    scores = property(lambda self: self.get("scores"))
    logits = property(lambda self: self.get("logits"))


class Generator:
    """A model that generates tokens. Threads may share it; each call then has its own cache.

    `compilation` gives its `compiling.Compilation`, which a loaded generator lacks.
    """

    def __init__(
        self, saved: Saved, compilation: Callable[[], Any] | None = None, emulate: bool = False
    ) -> None:
        assert saved.generator is not None
        self._emulate = emulate
        self._saved, self._spec, self._compilation = saved, saved.generator, compilation
        self._idle: deque[Session] = deque(maxlen=1)
        self._known_assistants = weakref.WeakKeyDictionary[Any, Generator]()

    @property
    def generation_config(self) -> dict[str, Any]:
        """The model's defaults for the keywords of `generate`. Changes to it count."""
        return self._spec.generation_config

    @property
    def summary(self) -> Summary:
        """What was compiled of the step, and what falls back."""
        return self._saved.levels[0][0].summary

    @property
    def kernels(self) -> list[Any]:
        """The distinct kernels of the step."""
        if self._compilation is None:
            return kernels_of(self._saved.programs[0])
        return self._compilation().variants[0].kernels

    def generate(self, inputs: Any = None, /, **keywords: Any) -> Any:
        """As transformers' `generate`. Given torch's tensors it returns them, and else NumPy's."""
        for name in ("inputs", self._spec.source_name):
            inputs = keywords.pop(name) if inputs is None and name in keywords else inputs
        convert = (
            functools.partial(sys.modules["torch"].as_tensor, device=inputs.device)
            if is_tensor(inputs)
            else np.asarray
        )
        values = merged(self.generation_config, keywords)
        if is_speech := speech.is_steered(self._spec):
            rows = len(np.atleast_1d(as_array(inputs, self._spec.source_name)))
            values = speech.with_prompt(values, rows, self._spec, lambda **v: self._all(inputs, v))
        settings = Settings(values)
        prompts, record = self._prompts(inputs, settings), Output()
        (new,) = deque(self._steps(prompts, settings, convert, record, streams=False), maxlen=1)
        if settings["return_dict_in_generate"]:
            return Output(sequences=convert(np.hstack([prompts.given, new])), **record)
        if is_speech:
            padding = settings.for_loop(0, self._spec.context)["pad_token_id"]
            return convert(speech.transcripts(new, settings.tokens("eos_token_id"), padding))
        return convert(np.hstack([prompts.given, new]))

    def chat(
        self,
        messages: Sequence[dict[str, Any]],
        *,
        tools: Sequence[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> Iterator[str]:
        """Yield the text of the reply as it comes. `keywords` are those of `generate`."""
        tokens = self._text.conversation(messages, tools, chat_template_kwargs or {})
        return self._text.pieces(self._stream(tokens, keywords))

    def complete(self, text: str, **keywords: Any) -> Iterator[str]:
        """As `chat`, for a plain text: yield its continuation, or an encoder-decoder's answer."""
        tokens = self._text.encode(text)
        return self._text.pieces(
            self._stream(tokens, keywords), () if self._spec.cache.sources else tokens
        )

    def profile(self, inputs: Any = None) -> Any:
        """Time each kernel as it reads these prompts, or 128 tokens, and in the step after them."""
        with needing_the_compiler("profiling"):
            from mlirpipe.generation.profiling import profile

        compilation = self._compilation and self._compilation()
        return profile(self._checked(), compilation, self._example(inputs), self._emulate)

    def save(self, path: str | PathLike[str], also_for: Sequence[str] = ()) -> None:
        """Write one file for `mlirpipe.load`, with the tokenizer and the chat template.

        `also_for` names further levels of CPU, of which `load` takes the highest that it can run.
        """
        write_saved(path, self._with_levels([also_for] if isinstance(also_for, str) else also_for))

    def export_library(self, folder: str | PathLike[str], name: str = "model") -> None:
        """Write `model.o`, `model.h` and `model.weights`, which give C the loop on tokens."""
        from mlirpipe.runtime.library.export import export_library

        if self._first_input.dtype != "int64":
            raise InputError(f"a library for C takes only tokens, not {self._spec.source_name}")
        settings = Settings(merged(self.generation_config, {"seed": 0}))
        first = self._prompts([[0]], Settings({**settings.values, "attention_mask": [[1]]})).given
        defaults = settings.for_loop(1, self._spec.context) | {"first_token": first[0, 0]}
        export_library(self._checked(), folder, name, defaults)

    def __repr__(self) -> str:
        return f"<mlirpipe.Generator {self._saved.name} for {self._saved.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is as a loaded generator, and starts with an empty cache."""
        return _unpickle, (*to_plain_data(self._checked()), self._emulate)

    def _with_levels(self, names: Sequence[str]) -> Saved:
        if not names:
            return self._checked()
        compilation = self._compiled("other levels of CPU")
        levels = [*compilation.saved().levels, *map(compilation.for_level, names)]
        return replace(self._saved, levels=levels)

    def _compiled(self, wanted: str) -> Any:
        if self._compilation is None:
            raise InputError(f"a loaded generator has no IR: compile the model for {wanted}")
        return self._compilation()

    def _checked(self) -> Saved:
        """Raises an error if the file's weights have changed under it."""
        if (file := self._saved.file) and not file.is_safe:
            file.check()
        return self._saved

    @functools.cached_property
    def _text(self) -> Text:
        return Text(self._spec.tokenizer)

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        def linked(adapter: Adapter) -> list[Entry]:
            flags = {"checks_strides": False, "counts_writes": False}
            with forks.native_state:
                return [Entry(each, adapter, None, None, **flags) for each in self._saved.programs]

        if self._saved.target != "cpu":
            from mlirpipe.runtime.gpu.generating import entries_of

            return entries_of(to_stored(self._saved, self._emulate).programs, self._emulate)
        try:
            return linked(present_adapter())
        except NeedsTorch:
            if not find_spec("torch"):
                raise
            return linked(torch_adapter())

    @contextmanager
    def _session(self, rows: int) -> Iterator[Session]:
        """Only a single text's cache can be reused, so only that is kept."""
        self._checked()
        is_kept = rows == 1 and not self._spec.cache.sources
        try:
            session = self._idle.pop() if is_kept else self._new_session()
        except IndexError:
            session = self._new_session()
        try:
            yield session
        finally:
            if is_kept:
                self._idle.append(session)

    def _new_session(self) -> Session:
        if self._saved.target == "cpu":
            return Session(self._spec, self._entries)
        from mlirpipe.runtime.gpu.generating import GpuSession

        return GpuSession(self._spec, self._entries)

    @property
    def _first_input(self) -> Any:
        """The layout of that of the encoder, or else of the step."""
        return self._saved.levels[0][-1].inputs[0]

    def _prompts(self, inputs: Any, settings: Settings) -> Prompts:
        return prompts_of(inputs, settings, self._spec, self._first_input)

    def _example(self, inputs: Any) -> Prompts:
        """To profile or tune with."""
        if inputs is None:
            shape, dtype, *_ = self._first_input
            length = min(_USUAL_PROMPT, self._spec.context)
            inputs = np.zeros((1, length), int) if dtype == "int64" else np.zeros((1, *shape[1:]))
        return self._prompts(inputs, Settings({"decoder_start_token_id": 0}))

    def _all(self, inputs: Any, values: dict[str, Any]) -> np.ndarray:
        settings = Settings(values)
        steps = self._steps(self._prompts(inputs, settings), settings, np.asarray, {}, False)
        return list(steps)[-1]

    def _stream(self, tokens: list[int], keywords: dict[str, Any]) -> Iterator[int]:
        """The keywords are checked at once, and the work starts when a token is asked for."""
        if not tokens:
            raise InputError("the text has no tokens to continue")
        values = merged(self.generation_config, keywords)
        if values.get("max_new_tokens") is None and keywords.get("max_length") is None:
            values["max_new_tokens"] = self._spec.context + 1
        settings = Settings(values | {"attention_mask": [[1] * len(tokens)]})
        if settings.number("num_return_sequences") > 1:
            raise InputError("a stream of text has one reply: use generate for several")
        prompts = self._prompts([tokens], settings)
        settings.for_loop(prompts.given.shape[1], self._spec.context)
        has_hooks = any(settings[n] for n in ("logits_processor", "stopping_criteria", "streamer"))
        convert = (
            torch.from_numpy if has_hooks and (torch := sys.modules.get("torch")) else np.asarray
        )
        ends, steps = settings.tokens("eos_token_id"), self._steps(prompts, settings, convert, {})
        return (token for new in steps if (token := int(new[0, -1])) not in ends)

    def _steps(
        self,
        prompts: Prompts,
        settings: Settings,
        convert: Convert,
        record: dict[str, Any],
        streams: bool = True,
    ) -> Iterator[np.ndarray]:
        """The new columns: after each step if it `streams`, and in any case after the last."""
        fields = settings.for_loop(prompts.given.shape[1], self._spec.context)
        models = [self, *self._assistants(settings, len(prompts.given))]
        decode = settings.stop_strings and (settings["tokenizer"] or self._text).decode
        hooks = Hooks(prompts, settings, convert, record, decode)
        pauses = hooks.stages | ({Stage.CONTINUE} if streams else set())
        with ExitStack() as stack:
            sessions = [stack.enter_context(each._session(len(prompts.given))) for each in models]
            run = Run(sessions, fields, *prompts[1:], pauses)
            hooks.start()
            for stage in run:
                hooks.before(stage, run)
                if streams and stage == Stage.CONTINUE:
                    yield hooks.new_columns(run)
        hooks.end()
        if not streams:
            yield hooks.new_columns(run)

    def _assistants(self, settings: Settings, rows: int) -> list["Generator"]:
        assistant = settings["assistant_model"]
        if assistant is None and not settings.number("prompt_lookup_num_tokens"):
            return []
        name = "prompt_lookup_num_tokens" if assistant is None else "assistant_model"
        if assistant is not None and not isinstance(assistant, Generator):
            assistant = self._compiled_assistant(assistant)
        found = [] if assistant is None else [assistant]
        if rows > 1:
            raise InputError(f"{name} is for one row at a time, as in transformers")
        if any(each._spec.cache.states for each in (self, *found)):
            raise InputError(
                f"{name} cannot work with recurrent layers, which cannot take back a token"
            )
        if found and assistant._spec.vocabulary != self._spec.vocabulary:
            sizes = f"{self._spec.vocabulary} tokens, and it has {assistant._spec.vocabulary}"
            raise InputError(f"assistant_model must have the model's vocabulary of {sizes}")
        if len({(x._spec.source_name, bool(x._spec.cache.sources)) for x in (self, *found)}) > 1:
            raise InputError("the model and assistant_model must have one kind of encoder, or none")
        return found

    def _compiled_assistant(self, model: Any) -> "Generator":
        """It is compiled once. A later change of its weights could change only the speed."""
        with needing_the_compiler("an assistant_model that is not a generator"):
            from mlirpipe.generation.compiling import Compilation, Options

        if not hasattr(model, "can_generate"):
            raise InputError("assistant_model must be a generator or a transformers model")
        if model not in self._known_assistants:
            self._known_assistants[model] = Generator(Compilation(model, None, Options()).saved())
        return self._known_assistants[model]


def _unpickle(contents: Any, blocks: list[bytes], emulate: bool) -> Generator:
    return Generator(from_plain_data(contents, blocks, emulate), None, emulate)
