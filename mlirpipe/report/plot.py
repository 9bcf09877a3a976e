"""The geometry of the roofline plot."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlirpipe.report import text
from mlirpipe.report.profile import Row
from mlirpipe.schedule.target import Peaks

_MOST_LABELS = 8
_LABEL_HEIGHT, _CHARACTER_WIDTH = 13, 6.5


@dataclass(frozen=True)
class Scale:
    """From powers of ten to pixels."""

    low: int
    high: int
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        values = (10.0**power for power in range(self.low, self.high + 1))
        return [(self(value), f"{value:,.0f}" if value >= 1 else f"{value:g}") for value in values]


@dataclass
class Dot:
    name: str
    row: Row
    x: float
    y: float
    radius: float
    label: tuple[float, float] | None = None
    """The centre of its name, if that is shown."""


@dataclass(frozen=True)
class Roof:
    label: str
    start: tuple[float, float]
    end: tuple[float, float]

    @property
    def degrees(self) -> float:
        return math.degrees(math.atan2(self.end[1] - self.start[1], self.end[0] - self.start[0]))


class RooflinePlot:
    """Flops per byte across, and GFLOP/s up. Rows with no flops have no place on it."""

    width, height = 960, 430

    def __init__(self, rows: Mapping[str, Row], peaks: Peaks) -> None:
        points = {
            name: (row.flops / row.bytes, row.gflops_per_second)
            for name, row in rows.items()
            if row.flops and row.bytes and row.gflops_per_second
        }
        self.left_out = len(rows) - len(points)
        plain, top = peaks.flops_per_second / 1e9, peaks.half_flops_per_second / 1e9
        slopes = {
            "memory": peaks.bytes_per_second / 1e9,
            "cache": peaks.cache_bytes_per_second / 1e9,
        }
        across = [0.2, top / slopes["memory"] * 8, *(x for x, _ in points.values())]
        self.x = Scale(*_powers(across), 64, self.width - 24)
        up = [top * 1.5, plain / 30, *(y for _, y in points.values())]
        self.y = Scale(*_powers(up), self.height - 46, 14)

        self.roofs = [self._slope(name, slope, top) for name, slope in slopes.items()]
        levels = {top: " on tensor cores", plain: ""}
        self.roofs += [self._level(level, note, slopes["cache"]) for level, note in levels.items()]
        most = max((rows[name].seconds for name in points), default=1.0)
        self.dots = [
            Dot(name, rows[name], self.x(x), self.y(y), 4 + 8 * (rows[name].seconds / most) ** 0.5)
            for name, (x, y) in points.items()
        ]
        self._choose_labels()

    def _slope(self, name: str, slope: float, top: float) -> Roof:
        first = max(10.0**self.x.low, 10.0**self.y.low / slope)
        label = f"{name}: {text.amount(slope * 1e9, 'B/s')}"
        return Roof(label, self._at(first, first * slope), self._at(top / slope, top))

    def _level(self, level: float, note: str, slope: float) -> Roof:
        first = max(10.0**self.x.low, level / slope)
        label = text.amount(level * 1e9, "FLOP/s") + note
        return Roof(label, self._at(first, level), self._at(10.0**self.x.high, level))

    def _at(self, x: float, y: float) -> tuple[float, float]:
        return self.x(x), self.y(y)

    def _choose_labels(self) -> None:
        """The slowest kernels get a label, on a side of their dot where it covers nothing."""
        taken = [_Box(dot.x, dot.y, dot.radius, dot.radius) for dot in self.dots]
        for dot in self.dots[:_MOST_LABELS]:
            across, up = len(dot.name) * _CHARACTER_WIDTH / 2, _LABEL_HEIGHT / 2
            aside, below = dot.radius + across + 2, dot.radius + up + 2
            sides = ((0, below), (aside, 0), (-aside, 0), (0, -below))
            boxes = (_Box(dot.x + x, dot.y + y, across, up) for x, y in sides)
            if free := next((box for box in boxes if not any(map(box.meets, taken))), None):
                dot.label = round(free.x, 1), round(free.y, 1)
                taken.append(free)


class _Box(NamedTuple):
    x: float
    y: float
    half_width: float
    half_height: float

    def meets(self, other: "_Box") -> bool:
        beside = abs(self.x - other.x) > self.half_width + other.half_width
        return not beside and abs(self.y - other.y) <= self.half_height + other.half_height


def _powers(values: list[float]) -> tuple[int, int]:
    return math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
