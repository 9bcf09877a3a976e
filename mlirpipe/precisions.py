"""What `quantize=` asks for: a kind of precision for each scope."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from mlirpipe import scopes
from mlirpipe.errors import InputError

BLOCK = 32
"""The most numbers that share a scale, where there is one for each block."""


class Kind(NamedTuple):
    """How a layer's two operands are stored. None leaves one as the model has it."""

    weights: str | None
    """`bf16`, `int8` or `int4` with a scale for each block, or `int8-channels` for each output."""
    inputs: str | None
    """`bf16`, `int8` with a scale for each block, or `int8-coarse` with one for each token."""


NONE, BF16, INT4 = "none", "bf16", "int4"
INT8, INT8_CHANNELS, INT8_COARSE = "int8", "int8-channels", "int8-coarse"
KINDS = {
    NONE: Kind(None, None),
    BF16: Kind(BF16, BF16),
    INT8: Kind(INT8, INT8),
    INT8_CHANNELS: Kind(INT8_CHANNELS, INT8),
    INT8_COARSE: Kind(INT8_CHANNELS, INT8_COARSE),
    INT4: Kind(INT4, INT8),
    "int8-weights": Kind(INT8_CHANNELS, None),
    "int4-weights": Kind(INT4, None),
}

Quantize: TypeAlias = "str | Mapping[str, str] | Precisions | None"


@dataclass(frozen=True)
class Precisions:
    rules: tuple[tuple[str, str], ...] = ()
    """Patterns, each with a kind. The last that matches a scope wins."""

    @classmethod
    def of(cls, quantize: Quantize) -> "Precisions":
        if isinstance(quantize, Precisions):
            return quantize
        if quantize is None:
            return cls()
        given = {"": quantize} if isinstance(quantize, str) else quantize
        if not isinstance(given, Mapping):
            raise InputError(f"quantize must be a kind or a dict of kinds, not {quantize!r}")
        for pattern, kind in given.items():
            if not isinstance(pattern, str):
                raise InputError(f"a pattern of scopes must be a string, not {pattern!r}")
            if not isinstance(kind, str) or kind not in KINDS:
                raise InputError(f"unknown precision {kind!r}: use one of {', '.join(KINDS)}")
        return cls(tuple(given.items()))

    @classmethod
    def parse(cls, texts: Iterable[str]) -> "Precisions":
        """From rules that are spelt `KIND` or `PATTERN=KIND`."""
        return sum((cls.of(dict([text.rpartition("=")[::2]])) for text in texts), cls())

    def spell(self) -> list[str]:
        return [f"{pattern}={kind}" if pattern else kind for pattern, kind in self.rules]

    def to_dict(self) -> dict[str, str]:
        """As `quantize=` takes it. A pattern that is repeated keeps its last place."""
        last = {pattern: place for place, (pattern, _) in enumerate(self.rules)}
        return dict(self.rules[place] for place in sorted(last.values()))

    def kind_of(self, scope: str | None) -> str:
        """An op with no scope, as in hand-written IR, belongs to the model itself."""
        found = (kind for pattern, kind in self.rules[::-1] if scopes.matches(pattern, scope or ""))
        return next(found, NONE)

    def check(self, known: Collection[str]) -> None:
        """Raise for a pattern that matches none of a model's scopes."""
        scopes.check_patterns((pattern for pattern, _ in self.rules), known)

    def __add__(self, later: "Precisions") -> "Precisions":
        return Precisions(self.rules + later.rules)

    def __bool__(self) -> bool:
        """Whether it may change anything."""
        return any(kind != NONE for _, kind in self.rules)
