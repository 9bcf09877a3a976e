"""What a search of precisions found."""

import dataclasses
import hashlib
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from mlirpipe.errors import InputError
from mlirpipe.precisions import Precisions
from mlirpipe.records.database import Database, DatabasePath, Key, TuningRecord
from mlirpipe.schedule.target import Target

_RECORD = "precision"


@dataclass(frozen=True)
class Layer:
    scope: str
    kind: str
    error: float
    """The relative L2 error that it alone gives the outputs, as its gradients predict."""
    saved_seconds: float


@dataclass(frozen=True)
class Point:
    """One compile of the model, on the curve of time against error."""

    name: str
    """A uniform kind, or `mixed` with a number."""
    precisions: dict[str, str]
    seconds: float
    error: float
    """The worst on the workload."""
    is_too_close: bool = False
    """Whether it meets the tolerance, but leaves too small a margin for other inputs."""


@dataclass(frozen=True)
class Findings:
    tolerance: float
    curve: tuple[Point, ...]
    """In the order that they were tried. The first is the model as it is."""
    chosen: Point
    layers: tuple[Layer, ...]
    held_back_error: float | None
    """The worst on the calls that the search did not learn from. None if there was one call."""

    def to_dict(self) -> dict[str, Any]:
        """As JSON can hold it, with None for an infinite error."""
        return json.loads(json.dumps(dataclasses.asdict(self)), parse_constant=lambda _: None)

    def record(self, database: Database, target: Target, weights: Iterable[str]) -> None:
        """Keep it for the profile of any model with these `weights`, by hash, and precisions."""
        key, first = _key(Precisions.of(self.chosen.precisions), target, weights), self.curve[0]
        text, choices = json.dumps(dataclasses.asdict(self)), {"tolerance": str(self.tolerance)}
        times = self.chosen.seconds, first.seconds
        database.adopt([TuningRecord(key, "", _RECORD, choices, text, *times, True, time.time())])

    @classmethod
    def recorded(
        cls, path: DatabasePath, precisions: Precisions, target: Target, weights: Iterable[str]
    ) -> "Findings | None":
        try:
            (record,) = Database(path).records(**_key(precisions, target, weights)._asdict())
            fields = json.loads(record.script)
            curve = tuple(Point(**point) for point in fields["curve"])
            layers = tuple(Layer(**layer) for layer in fields["layers"])
            chosen = Point(**fields["chosen"])
            return cls(**fields | {"curve": curve, "layers": layers, "chosen": chosen})
        except (InputError, ValueError, TypeError, KeyError):
            return None  # A profile is whole without them, and `compile` warns of a damaged file.


def _key(precisions: Precisions, target: Target, weights: Iterable[str]) -> Key:
    digest = hashlib.sha256(repr((precisions.to_dict(), sorted(set(weights)))).encode())
    threads = torch.get_num_threads() if target.name == "cpu" else 0
    return Key(digest.hexdigest(), target.name, target.hardware, threads, "")
