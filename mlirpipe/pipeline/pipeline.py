"""`Pipeline`: an ordered list of passes that can be printed, parsed, edited and run."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

from torch_mlir import ir

from mlirpipe.errors import InputError
from mlirpipe.mlir.diagnostics import PassError
from mlirpipe.pipeline.registry import suggestion
from mlirpipe.pipeline.reproducer import leave_reproducer
from mlirpipe.pipeline.runner import Runner
from mlirpipe.pipeline.stages import MODULE, Nested, Stage, as_stages, name_of, parse_stages

Root = TypeVar("Root")


class Pipeline:
    """Stages that run in order on a module.

    It is built from Python passes, strings in the syntax of `--pass-pipeline`, transform-dialect
    schedules (text or `ir.Module`), other pipelines, and lists of these. A pipeline never changes:
    each edit returns a new one.
    """

    def __init__(self, *stages: Any) -> None:
        self._stages = tuple(as_stages(stages))

    @classmethod
    def parse(cls, text: str) -> "Pipeline":
        """The inverse of `str`. The outer `builtin.module(...)` may be left out."""
        return cls(parse_stages(text))

    @staticmethod
    def default(target: str = "cpu") -> "Pipeline":
        """The pipeline that `mlirpipe.compile` runs for `target`."""
        from mlirpipe.compiler.targets import resolve  # The targets are built on this class.

        return resolve(target).pipeline()

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self._stages

    def run(
        self,
        module: Root,
        *,
        verify_each: bool = True,
        remake_input: Callable[[], str | ir.Module] | None = None,
    ) -> Root:
        """Transform `module` (or any op) in place and return it. A failure is a `PassError`.

        With `remake_input`, which is only called after a failure and gives `module` as it was
        before, the error comes with a reproducer and the command that runs it.
        """
        if not isinstance(module, ir.Module | ir.Operation | ir.OpView):
            raise InputError(f"a pipeline runs on an ir.Module, not on {type(module).__name__}")
        try:
            Runner(verify_each).run(self._stages, module.operation)
        except PassError as error:
            if remake_input is not None:
                leave_reproducer(error, self._stages, remake_input())
            raise
        return module

    def index(self, name: str) -> int:
        """The position of the first stage called `name`."""
        names = [name_of(stage) for stage in self._stages]
        if name not in names:
            hint = suggestion(name, names) or f"; it has: {', '.join(names) or 'none'}"
            raise InputError(f"the pipeline has no stage '{name}'{hint}")
        return names.index(name)

    def insert_before(self, stage: str | int, *new: Any) -> "Pipeline":
        """`stage` is a position, or a name, which means the first stage of that name."""
        position = self._position(stage)
        return Pipeline(self[:position], new, self[position:])

    def insert_after(self, stage: str | int, *new: Any) -> "Pipeline":
        position = self._position(stage) + 1
        return Pipeline(self[:position], new, self[position:])

    def replace(self, stage: str | int, *new: Any) -> "Pipeline":
        position = self._position(stage)
        return Pipeline(self[:position], new, self[position + 1 :])

    def remove(self, stage: str | int) -> "Pipeline":
        return self.replace(stage)

    def append(self, *new: Any) -> "Pipeline":
        return Pipeline(self, new)

    def _position(self, stage: str | int) -> int:
        if isinstance(stage, str):
            return self.index(stage)
        if not -len(self) <= stage < len(self):
            raise InputError(f"the pipeline has {len(self)} stages, so none at position {stage}")
        return stage % len(self)

    @overload
    def __getitem__(self, key: slice) -> "Pipeline": ...
    @overload
    def __getitem__(self, key: int | str) -> Stage: ...
    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return Pipeline(self._stages[key])
        return self._stages[self.index(key) if isinstance(key, str) else key]

    def __contains__(self, stage: Any) -> bool:
        return stage in (map(name_of, self._stages) if isinstance(stage, str) else self._stages)

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __add__(self, other: Any) -> "Pipeline":
        return Pipeline(self, other)

    def __radd__(self, other: Any) -> "Pipeline":
        return Pipeline(other, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and self._stages == other._stages

    def __hash__(self) -> int:
        return hash(tuple(map(name_of, self._stages)))

    def __str__(self) -> str:
        return str(Nested(MODULE, self._stages))

    def __repr__(self) -> str:
        return f"Pipeline.parse({str(self)!r})"
