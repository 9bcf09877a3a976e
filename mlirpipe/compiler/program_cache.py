"""Whole programs on disk, so that a later process repeats neither the import nor the passes.

An entry is a pickle of the compiler's result. In place of the model's tensors it says how to get
them from the model again: by packing a weight, or as a view of the snapshot.

It is stored under two keys, with and without the values of the weights. Other weights find it by
the second, and may use it if they give the same answer to all that the compiler asked of values.
"""

import contextlib
import functools
import io
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import torch
from torch_mlir import ir

from mlirpipe.compiler import cache
from mlirpipe.compiler.building import KernelBuilder
from mlirpipe.compiler.fingerprint import Fingerprint, Uncacheable
from mlirpipe.compiler.module import CompiledModule, split, weight_passes
from mlirpipe.compiler.pipeline_keys import pipeline_key
from mlirpipe.compiler.subgraph_compiler import SubgraphCompiler
from mlirpipe.compiler.weight_marks import Verdicts
from mlirpipe.compiler.weights import Given, Usage
from mlirpipe.errors import InputError
from mlirpipe.import_.graph.constants import Question
from mlirpipe.import_.graph.graph import Graph
from mlirpipe.import_.graph.identity import identity, is_finite, is_plain, storage_of
from mlirpipe.mlir.context import new_context
from mlirpipe.records.database import Database, TuningRecord
from mlirpipe.records.ranges import split_key
from mlirpipe.runtime.program.program import Program
from mlirpipe.sizes import Symbolic, parse, value_of

Result = tuple[Program, list[CompiledModule]]
_Facts = tuple[dict[tuple[Question, int], str | bool], list[tuple[Verdicts, dict[str, Given]]]]
"""The answer to each question about the weight at a position, and the verdicts on each module."""

_MOST_FOLDED_BYTES = cache.LIMIT_BYTES // 8
"""Of the constants that an entry holds itself, such as masks and position tables."""


def cache_entry(graph: Graph, compiler: SubgraphCompiler) -> "_Entry | None":
    """The place of the graph's program in the cache, or None if it can have none."""
    try:
        return _Entry(graph, compiler)
    except Uncacheable:
        return None


def _settings(compiler: SubgraphCompiler) -> list[Any]:
    """All that a program depends on besides its graph, tuning and the compiler's own version."""
    options, target, backends = compiler.options, compiler.target, torch.backends
    if (pipeline := pipeline_key(options.pipeline or target.pipeline())) is None:
        raise Uncacheable("the user's passes may have been edited")
    # PyTorch's own kernels fold some constants, and these say how they round.
    kinds = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    return [
        *(vars(options), target.identity, pipeline),
        *(compiler.device, torch.__version__, torch.get_default_dtype()),
        *(kind.fp32_precision for kind in kinds),
        torch.are_deterministic_algorithms_enabled(),
    ]


def _all_records(compiler: SubgraphCompiler) -> list[TuningRecord]:
    database = Database(compiler.options.database)
    if compiler.options.database is not None and not database.path.exists():
        raise Uncacheable("the compiler has to say that the database is missing")
    try:
        return database.records(target=compiler.target.name) if database.path.exists() else []
    except InputError as error:
        raise Uncacheable("the compiler has to say that the database is damaged") from error


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reference: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._reference = reference

    def persistent_id(self, value: Any) -> Any:
        return self._reference(value)


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


class _Entry:
    def __init__(self, graph: Graph, compiler: SubgraphCompiler) -> None:
        self._graph, self._compiler, self._snapshot = graph, compiler, compiler.snapshot
        self._size, settings = functools.cache(parse), _settings(compiler)
        self._records = _all_records(compiler)
        self._fingerprint = Fingerprint(graph, compiler.snapshot)
        self._structure = f"{settings} {self._fingerprint.text}"
        self._key = f"{self._structure} {list(self._fingerprint.positions)}"

    def read(self) -> Result | None:
        own = cache.read(self._key, "programs")
        if (stored := own or cache.read(self._structure, "programs")) is None:
            return None
        tuned_keys, tuning, facts = pickle.load(file := io.BytesIO(stored))
        if tuning != self._tuning(tuned_keys) or not (own or self._holds(facts)):
            return None
        copied, result = _Reader(file, self._resolve).load()
        program, examples = result[0], tuple(self._graph.symbols.examples)
        examples += program.example_sizes[len(examples) :]  # The import may add symbols.
        if any(value_of(guard.margin, examples) < 0 for guard in program.guards):
            return None
        specs: Any = zip(program.inputs, self._graph.interface().inputs, strict=True)
        if any(own and own.at(examples).shape != given.at(examples).shape for own, given in specs):
            return None
        summary = replace(program.summary, example_sizes=examples)
        result = replace(program, example_sizes=examples, summary=summary), result[1]
        for position in copied:  # Later shapes must see these weights as they are now.
            self._snapshot.copy(self._fingerprint.weights[position])
        if not own:
            cache.write(self._key, stored, "programs")
        return result

    def write(self, result: Result, usage: Usage) -> None:
        with contextlib.suppress(Uncacheable):
            self._write(result, usage)

    def _facts(self, usage: Usage) -> _Facts:
        own, asked = self._fingerprint, self._snapshot.asked
        answers = {
            (question, position): self._answer(question, position)
            for position in own.recipes
            for question in get_args(Question)
            if asked and (question, identity(own.weights[position].tensor)) in asked
        }
        # A weight that happens to equal a folded constant shares its place.
        names = {recipe.name for recipe in own.recipes.values()}
        for given in usage.given:
            if given.name not in names and given.key in own.positions:
                answers["elements", own.positions[given.key]] = given.key
        judged = [(each, {w.name: w for w in weights}) for each, weights in usage.verdicts]
        return answers, judged

    def _answer(self, question: Question, position: int) -> str | bool:
        recipe = self._fingerprint.recipes[position]
        return recipe.key if question == "elements" else is_finite(recipe.tensor)

    def _holds(self, facts: bytes) -> bool:
        answers, judged = _Reader(io.BytesIO(facts), self._resolve).load()
        if any(self._answer(*question) != answer for question, answer in answers.items()):
            return False
        for verdicts, weights in judged:
            tensors, again = {name: given.tensor for name, given in weights.items()}, Verdicts()
            weight_passes(tensors, again).run(ir.Module.parse(verdicts.module, new_context()))
            if again.found != verdicts.found:
                return False
        return True

    def _tuning(self, keys: set[str]) -> Any:
        """What the database says of these kernels and modules. Other records do not matter."""
        own = [record for record in self._records if split_key(record.key.kernel)[0] in keys]
        return own and (own, self._compiler.target.hardware, torch.get_num_threads())

    def _write(self, result: Result, usage: Usage) -> None:
        program, snapshot = result[0], self._snapshot
        recipes = {id(form): recipe for recipe, form in usage.forms}
        if any(
            op.reason.startswith("compiler fault") for op in program.summary.fallbacks if op.reason
        ):
            raise Uncacheable("each process should warn of the fault")
        if program.signature is not self._graph.signature:
            raise Uncacheable("the key leaves the signature out")
        copies = {
            position: storage_of(snapshot.copy(item))
            for position, item in enumerate(self._fingerprint.weights)
            if snapshot.keeps(item.tensor) or snapshot.name(item) in snapshot.copies
        }
        owners, folded = {storage: position for position, storage in copies.items()}, set()

        def reference(value: Any) -> tuple[Any, ...] | None:
            if isinstance(value, KernelBuilder):
                return ("builder",)
            if isinstance(value, Symbolic):
                return "size", str(value)
            if isinstance(value, Given) and value.key in self._fingerprint.positions:
                return "weight", self._fingerprint.positions[value.key]
            if value is not None and value is program.signature:
                return ("signature",)
            if not isinstance(value, torch.Tensor):
                return None
            if id(value) in recipes:
                return "form", recipes[id(value)]
            if not is_plain(value) or value.is_conj() or value.is_neg():
                raise Uncacheable("a tensor is more than its elements")
            if (position := owners.get(storage_of(value))) is not None:
                place = value.storage_offset(), tuple(value.shape), value.stride()
                return "view", position, value.dtype, place
            folded.add(storage_of(value))
            if sum(storage.nbytes() for storage in folded) > _MOST_FOLDED_BYTES:
                raise Uncacheable("it would push many others out of the cache")
            return None

        keys = {kernel._use.source.key for module in result[1] for kernel in module.kernels}
        keys |= {module.key for module in result[1]}
        _Writer(facts := io.BytesIO(), reference).dump(self._facts(usage))
        pickle.dump((keys, self._tuning(keys), facts.getvalue()), data := io.BytesIO())
        _Writer(data, reference).dump((list(copies), result))
        for key in (self._key, self._structure):
            cache.write(key, data.getvalue(), "programs")

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("weight", position):
                return self._fingerprint.recipes[position]
            case ("size", text):
                return self._size(text)
            case ("form", recipe):
                return self._compiler.store.get(recipe)
            case ("view", position, dtype, place):
                copy = self._snapshot.copy(self._fingerprint.weights[position])
                offset, shape, strides = place
                with torch.inference_mode(False):
                    if copy.dtype == dtype:  # A true view keeps the copy there for others to share.
                        return copy.as_strided(shape, strides, offset)
                    return copy.new_empty(0, dtype=dtype).set_(storage_of(copy), *place)
            case ("signature",):
                return self._graph.signature
        return self._builder

    @functools.cached_property
    def _builder(self) -> KernelBuilder:
        target = self._compiler.target
        return split(self._compiler.options.pipeline or target.pipeline(), target)[1]
