"""A compiled kernel, as `compiled.kernels` shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch_mlir import ir
from torch_mlir.dialects import transform

from mlirpipe.compiler.building import BuiltKernel, KernelBuilder, KernelSource, parsed
from mlirpipe.errors import InputError
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import Origin
from mlirpipe.records.decisions import Choices
from mlirpipe.sizes import Size, is_static, value_of

_STAGES = ("linalg", "scheduled", "llvm", "asm")
_GPU_STAGES = ("gpu", "ptx")
_MAIN = "__transform_main"


@dataclass(frozen=True)
class KernelUse:
    """A distinct kernel of a module, and what its calls add up to."""

    source: KernelSource
    calls: float
    """A count, or when tuning for a workload a mean."""
    flops: Size | None
    """Like `bytes`, it counts one call, in terms of the kernel's own symbols."""
    bytes: Size
    origins: tuple[Origin, ...]
    sizes: tuple[Size, ...] = ()
    """The kernel's symbols in its first call, in terms of the module's symbols."""
    reduced_flops: tuple[Size, ...] = ()
    """For each origin of a call, the part of `flops` that is in its reductions."""

    def at(self, symbols: Sequence[int]) -> "KernelUse":
        """As in its first call, with these values for the module's symbols."""
        if not self.sizes:
            return self
        sizes = tuple(value_of(size, symbols) for size in self.sizes)
        flops, nbytes = (value_of(count, sizes) for count in (self.flops, self.bytes))
        source = replace(self.source, sizes=sizes)
        return replace(self, source=source, flops=flops, bytes=max(1, nbytes), sizes=sizes)

    @property
    def work(self) -> Size:
        """What picks among the schedules tuned for ranges of sizes: flops, or else bytes."""
        return self.bytes if is_static(self.flops or 0) else self.flops

    @property
    def scopes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(o.scope for o in self.origins if o.scope is not None))


@dataclass(frozen=True)
class Kernel:
    """One fused linalg function. Identical ones are compiled and tuned once."""

    name: str
    scopes: tuple[str, ...]
    calls: int
    flops: Size | None
    bytes: Size
    _use: KernelUse = field(repr=False)
    _built: BuiltKernel = field(repr=False)
    _builder: KernelBuilder = field(repr=False)

    @classmethod
    def of(cls, use: KernelUse, built: BuiltKernel, builder: KernelBuilder) -> "Kernel":
        return cls(
            use.source.name, use.scopes, int(use.calls), use.flops, use.bytes, use, built, builder
        )

    @property
    def schedule(self) -> str:
        """Transform-dialect IR that turns `ir("linalg")` into `ir("scheduled")`."""
        scripts = self._built.scripts
        return scripts[0] if len(scripts) == 1 else _in_sequence(scripts)

    @property
    def changed_by(self) -> tuple[str, ...]:
        return self._built.changed_by

    def ir(self, stage: str = "linalg") -> str:
        stages = _STAGES + (() if self._builder.target.name == "cpu" else _GPU_STAGES)
        if stage not in stages:
            raise InputError(f"a kernel has no stage {stage!r}: use one of {', '.join(stages)}")
        return self._builder.print_stage(self._use.source, self._choices, stage)

    def _ir_at(self, stages: Sequence[str]) -> dict[str, str]:
        return self._builder.print_stages(self._use.source, self._choices, stages)

    @property
    def _choices(self) -> Choices:
        return {decision.name: decision.selected for decision in self._built.decisions}


def _in_sequence(scripts: tuple[str, ...]) -> str:
    """One schedule that applies each of `scripts`, which may be none."""
    with parsed("module attributes {transform.with_named_sequence} {}") as joined:
        with ir.InsertionPoint(joined.body):
            read_only = [{"transform.readonly": ir.UnitAttr.get()}]
            main = transform.NamedSequenceOp(
                _MAIN, [transform.AnyOpType.get()], [], arg_attrs=read_only
            )
        end = transform.YieldOp(ip=ir.InsertionPoint(main.body))
        for script in map(ir.Module.parse, scripts):
            for sequence in walk(script, "transform.named_sequence"):
                if sequence.attributes["sym_name"].value != _MAIN:
                    sequence.move_before(main)
                    continue
                body(sequence).arguments[0].replace_all_uses_with(main.bodyTarget)
                for op in list(body(sequence).operations)[:-1]:
                    op.move_before(end)
        return str(joined)
