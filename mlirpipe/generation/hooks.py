"""What a call does in Python between steps: processors, criteria, streamers and records."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from mlirpipe.errors import InputError
from mlirpipe.generation.prompts import Prompts, as_array
from mlirpipe.generation.settings import Settings
from mlirpipe.generation.text import ends_a_string
from mlirpipe.runtime.loop.records import Stage
from mlirpipe.runtime.loop.session import Run

Convert = Callable[[np.ndarray], Any]
"""Gives an array as the caller's kind of tensor."""


class Hooks:
    """`record` gets the scores and logits that are asked for. The loop pauses before `stages`."""

    def __init__(
        self, prompts: Prompts, settings: Settings, convert: Convert, record: Any, decode: Any
    ) -> None:
        self._prompts, self._settings, self._convert = prompts, settings, convert
        self._record, self._decode, self._streamer = record, decode, settings["streamer"]
        self._processors = _listed(settings["logits_processor"])
        self._criteria = _listed(settings["stopping_criteria"])
        self._deadline = time.monotonic() + settings.number("max_time")
        for name in ("scores", "logits") if settings["return_dict_in_generate"] else ():
            if settings[f"output_{name}"]:
                record[name] = ()
        watches = self._streamer is not None or settings["max_time"] is not None
        needs = {
            Stage.PENALISE: "logits" in record,
            Stage.CHOOSE: self._processors or "scores" in record,
            Stage.CONTINUE: watches or self._criteria or decode or "scores" in record,
        }
        self.stages = {stage for stage, is_needed in needs.items() if is_needed}

    def new_columns(self, run: Run) -> np.ndarray:
        return run.tokens[:, self._prompts.packed.shape[1] :]

    def start(self) -> None:
        if self._streamer is not None:
            self._streamer.put(self._convert(self._prompts.given.copy()))

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def before(self, stage: Stage, run: Run) -> None:
        if stage == Stage.PENALISE:
            self._record["logits"] += (self._convert(_all_scores(run)),)
        elif stage == Stage.CHOOSE:
            self._process(run)
        elif stage in self.stages:
            self._after_token(run)

    def _sequences(self, run: Run) -> Any:
        return self._convert(np.hstack([self._prompts.given, self.new_columns(run)]))

    def _process(self, run: Run) -> None:
        tokens, scores = self._sequences(run), self._convert(_all_scores(run))
        shape = tuple(scores.shape)
        for processor in self._processors:
            scores = processor(tokens, scores)
            if tuple(getattr(scores, "shape", ())) != shape:
                raise InputError(
                    f"a logits processor must return scores of the shape {list(shape)}"
                )
        self._scores = as_array(scores, "the scores").copy()
        run.scores[:] = self._scores[run.running]

    def _after_token(self, run: Run) -> None:
        if "scores" in self._record:
            self._record["scores"] += (self._convert(self._final_scores(run)),)
        if self._streamer is not None:
            self._streamer.put(self._convert(run.tokens[:, -1].copy()))
        stops = np.full(len(run.ends), time.monotonic() > self._deadline)
        for criterion in self._criteria:
            verdict = criterion(self._sequences(run), self._record.get("scores"))
            stops |= as_array(verdict, "a stopping criterion's result").astype(bool)
        for row in run.running if self._decode else ():
            tokens = run.tokens[row, self._prompts.starts[row] :].tolist()
            stops[row] |= ends_a_string(self._decode, tokens, self._settings.stop_strings)
        run.ends[stops & (run.ends == 0)] = run.tokens.shape[1]

    def _final_scores(self, run: Run) -> np.ndarray:
        scores = self._scores
        if not self._settings["do_sample"]:
            return scores
        cooled = scores / np.float32(self._settings.number("temperature"))
        return np.where(scores < run.cutoffs[:, None], np.float32(-np.inf), cooled)


def _all_scores(run: Run) -> np.ndarray:
    """A copy with a row for each prompt. Those that are finished have zeros."""
    found = np.zeros((len(run.ends), run.scores.shape[1]), np.float32)
    found[run.running] = run.scores
    return found


def _listed(given: Any) -> list[Any]:
    return list(given or ()) if isinstance(given, list | tuple | None) else [given]
