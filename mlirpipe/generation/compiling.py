"""Compiles a model's step and encoder for every size that the loop can ask for."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers

from mlirpipe import scopes
from mlirpipe.compiler.variants import ModelCompiler, Variant
from mlirpipe.compiler.variants import Options as Options
from mlirpipe.errors import CompileError, InputError
from mlirpipe.generation import speech
from mlirpipe.generation.functions import Function, Functions
from mlirpipe.import_.capture.capture import capture
from mlirpipe.import_.capture.dynamic_shapes import Freedom, Varying
from mlirpipe.import_.capture.patches.isolation import compiling
from mlirpipe.import_.capture.state.buffers import ModelState
from mlirpipe.import_.capture.state.stores import without_stores
from mlirpipe.import_.graph.graph import Graph
from mlirpipe.runtime.files.saved import Saved
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import complaint, sizes_for
from mlirpipe.runtime.program.generator import NO_CONTEXT_LIMIT, GeneratorSpec, Tokenizer
from mlirpipe.runtime.program.program import Program

Shape = tuple[str, tuple[int | str, ...]]
"""A dtype, and for each dim a size or the name of one that varies."""
Sizes = dict[str, int]

_MOST_PROGRAMS = 8
"""Of one function: enough if a model treats one row, one token and an empty cache each apart."""
_LONGEST_TRIED = 1 << 17
"""Columns. A trace may be made at this size, and its examples take up address space."""


class Compilation:
    """A model's programs for one target. `variants` has the steps, and then the encoder's."""

    def __init__(self, model: Any, tokenizer: Any, options: Options) -> None:
        _refuse_unsuitable(model)
        self._name, self._compiler = type(model).__name__, ModelCompiler(options, ())
        self.options, self._target = options, self._compiler.target.name
        self._traces: dict[int, Callable[[], Graph]] = {}
        try:
            self._functions = functions = Functions(model)
            self._state, self._context = ModelState(functions.model), _context(model.config)
            steps, encoders = self._compile_all(self._compiler)
        except CompileError as error:
            raise CompileError(f"cannot make a generator of {self._name}: {error}") from error
        self.variants = steps + encoders
        self._spec = GeneratorSpec(
            len(steps),
            functions.vocabulary,
            self._context,
            functions.cache,
            model.main_input_name,
            _generation_config(model),
            saved_tokenizer(tokenizer),
        )

    def saved(self) -> Saved:
        return Saved(self._name, self._target, [_programs(self.variants)], generator=self._spec)

    def for_level(self, name: str) -> list[Program]:
        """The same programs for another CPU."""
        steps, encoders = self._compile_all(self._compiler.for_level(name))
        return _programs(steps + encoders)

    def graph_of(self, variant: Variant) -> Graph:
        """A new trace, since compiling changes one."""
        with compiling():
            return self._traces[id(variant)]()

    def _compile_all(self, compiler: ModelCompiler) -> tuple[list[Variant], list[Variant]]:
        functions, longest = self._functions, min(self._context, _LONGEST_TRIED)
        is_for_gpu = self._target != "cpu"
        with compiling():
            sizes = list(_step_sizes(longest, is_recurrent=bool(functions.cache.states)))
            shapes = _step_shapes(functions, is_for_gpu)
            steps = self._cover(compiler, functions.step(is_for_gpu), shapes, sizes)
            if functions.source is None:
                return steps, []
            shapes = [(functions.source.dtype, ("rows", *functions.source.shape[1:]))]
            if functions.source.dtype == "int64":
                shapes = [("int64", ("rows", "source")), ("bool", ("rows", "source"))]
            return steps, self._cover(compiler, functions.encoder(), shapes, sizes)

    def _cover(
        self, compiler: ModelCompiler, function: Function, shapes: list[Shape], sizes: list[Sizes]
    ) -> list[Variant]:
        """One program usually serves all `sizes`. The model's code may branch on some, though."""
        named = {
            (position, dim): Freedom(root=size)
            for position, (_, shape) in enumerate(shapes)
            for dim, size in enumerate(shape)
            if isinstance(size, str)
        }
        variants: list[Variant] = []
        for each in sizes:
            inputs = _examples(shapes, each, "meta")
            if any(sizes_for(variant.program, inputs) is not None for variant in variants):
                continue
            if len(variants) == _MOST_PROGRAMS:
                reason = complaint(variants[0].program, inputs)
                raise CompileError(f"its code depends on sizes in too many ways: {reason}")
            trace = functools.partial(self._trace, function, shapes, each, Varying(named))
            with scopes.of_model(self.options.check_patterns(function, graph := trace())):
                variants.append(compiler.compile(graph))
            self._traces[id(variants[-1])] = trace
        return variants

    def _trace(
        self, function: Function, shapes: list[Shape], sizes: Sizes, varying: Varying
    ) -> Graph:
        arguments = Arguments.of(_examples(shapes, sizes, "cpu"), {})
        return capture(function, arguments, self._state, varying)


def _programs(variants: Sequence[Variant]) -> list[Program]:
    return [without_stores(variant.program) for variant in variants]


def _step_shapes(functions: Functions, is_for_gpu: bool) -> list[Shape]:
    count, kept = (1, 1) if functions.cache.states else ("count", "kept")
    shapes: list[Shape] = [("int64", ("rows", count)), ("int64", ("rows",))]
    shapes += [("uint8", ("end",)), ("uint8", (kept,)), *[("int64", ())] * is_for_gpu]
    return shapes + functions.cache.shapes("rows", "capacity", "source")


def _step_sizes(longest: int, is_recurrent: bool) -> Iterator[Sizes]:
    """Usual sizes, all different, and then the corners where a model may take other paths."""
    counts = [1] if is_recurrent else [min(count, longest) for count in (5, 1, 2, 256)]
    for rows, count, source in itertools.product((2, 1, 9), counts, (7, 1, 100)):
        for end in (count + 6, count, count + 1, longest):
            for kept in (3, 1, count):
                sizes = {"count": count, "end": min(end, longest), "kept": min(kept, count)}
                yield sizes | {"rows": rows, "capacity": 2 * end, "source": min(source, longest)}


def _examples(shapes: Sequence[Shape], sizes: Sizes, device: str) -> tuple[torch.Tensor, ...]:
    return tuple(
        torch.empty(
            [sizes[n] if isinstance(n, str) else n for n in shape],
            dtype=getattr(torch, dtype),
            device=device,
        )
        for dtype, shape in shapes
    )


def _refuse_unsuitable(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(
            f'the model must be from transformers, "hf:NAME" or a folder, not a {name}'
        )
    if not model.can_generate():
        raise InputError(f"a {name} cannot generate: load it with AutoModelForCausalLM or its kin")
    if model.device.type != "cpu":
        raise InputError(f'the model is on {model.device}: pass it on the CPU, with target="cuda"')
    has_own_loop = type(model).generate is not transformers.GenerationMixin.generate
    if has_own_loop and model.main_input_name != "input_features":
        raise CompileError(f"cannot make a generator of {name}: it has a `generate` of its own")


def _context(whole: Any) -> int:
    config = whole.get_text_config(decoder=True)
    names = "max_target_positions", "max_position_embeddings", "max_seq_len"
    limits = [getattr(config, name, None) for name in names]
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        # Past this length it turns all positions by other angles, which outdates the cache.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            limits.insert(0, each["original_max_position_embeddings"])
    return min(next((limit for limit in limits if limit and limit > 0), 1 << 62), NO_CONTEXT_LIMIT)


def _generation_config(model: Any) -> dict[str, Any]:
    """The entries that are set, and that transformers' `generate` would read."""
    known = {*vars(transformers.GenerationConfig()), *speech.CONFIG} - {"transformers_version"}
    config = json.loads(model.generation_config.to_json_string(use_diff=False))
    found = {k: v for k, v in config.items() if k in known and k[0] != "_" and v is not None}
    if "lang_to_id" in found:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        found["language_codes"] = dict(TO_LANGUAGE_CODE)
    return found


def saved_tokenizer(tokenizer: Any) -> Tokenizer | None:
    """None unless the `tokenizers` library can run it alone."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    templates = tokenizer.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else dict(templates)
    return Tokenizer(backend.to_str().encode(), templates, dict(tokenizer.special_tokens_map))
