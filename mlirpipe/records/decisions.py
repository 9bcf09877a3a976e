"""How the knobs of a schedule were set."""

from collections.abc import Mapping
from dataclasses import dataclass

Choice = int | float | str | bool
Choices = Mapping[str, Choice]


@dataclass(frozen=True)
class Decision:
    """A knob that a schedule met, and how it was set."""

    name: str
    options: tuple[Choice, ...]
    selected: Choice
