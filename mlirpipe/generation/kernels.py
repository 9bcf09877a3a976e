"""What a saved program still says of its kernels."""

from dataclasses import dataclass
from typing import NoReturn

from mlirpipe.errors import InputError
from mlirpipe.runtime.program.plan import Step
from mlirpipe.runtime.program.program import Program
from mlirpipe.sizes import Size


@dataclass(frozen=True)
class SavedKernel:
    """As `compiler.kernel.Kernel`, without the IR."""

    name: str
    scopes: tuple[str, ...]
    calls: int
    flops: Size | None
    bytes: Size

    def ir(self, stage: str = "linalg") -> NoReturn:
        raise InputError("a loaded generator has no IR: compile the model to see that")

    @property
    def schedule(self) -> NoReturn:
        self.ir()


def kernels_of(program: Program) -> list[SavedKernel]:
    calls: dict[tuple[str, bytes], list[Step]] = {}
    for plan in program.plans:
        for step in plan.steps:
            calls.setdefault((step.kernel, plan.kernels[step.kernel].code), []).append(step)
    return [
        SavedKernel(
            name,
            tuple(dict.fromkeys(scope for step in steps for scope in step.scopes)),
            len(steps),
            steps[0].flops,
            sum(slot.nbytes for slot in steps[0].slots),
        )
        for (name, _), steps in calls.items()
    ]
