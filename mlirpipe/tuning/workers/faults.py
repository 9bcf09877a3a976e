"""What can become of a candidate. A fault is a value: it is recorded, and tuning goes on."""

from dataclasses import dataclass

from mlirpipe.import_.failures import cause_of

FAILED = "failed"
WRONG = "wrong"
TOO_FAST = "too fast"
CRASHED = "crashed"
TIMED_OUT = "timed out"
OUT_OF_MEMORY = "out of memory"
ABANDONED = "abandoned"
"""Time ran out, or the machine went away. It says nothing of the candidate, and is not stored."""


@dataclass(frozen=True)
class Fault:
    kind: str
    reason: str
    note: bytes | None = None
    """The last thing that the job passed to `sandbox.note`, pickled."""
    ends_worker: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        is_memory = any(isinstance(each, MemoryError) for each in (error, error.__cause__))
        kind = OUT_OF_MEMORY if is_memory else FAILED
        return cls(kind, f"{type(error).__name__}: {cause_of(error)}".removesuffix(": "))
