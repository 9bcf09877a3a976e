"""The geometry of the roofline plot, and of the curve of time against error."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mlirpipe.report import text
from mlirpipe.report.row import Row
from mlirpipe.schedule.target import Peaks
from mlirpipe.tuning.precision.findings import Findings

_SMALLEST_RADIUS, _LARGEST_RADIUS, _LABEL_RADIUS = 3, 9, 8
_GAP, _STEP = 1, 4
_LETTER_WIDTH = 6.5

Point = tuple[float, float]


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


@dataclass(frozen=True)
class Dot:
    name: str
    row: Row
    point: Point
    """Its place, from its flops per byte and its rate. Dots may overlap."""
    label: Point
    """Where its number is: as near as the dots and the slower kernels' numbers leave room."""
    radius: float
    roof: float
    """The height that it would have at 100% of its roofline."""

    @property
    def beside_label(self) -> Point:
        """Where the line from its number starts."""
        (x, y), share = self.label, _LABEL_RADIUS / (math.dist(self.label, self.point) or 1)
        return round(x + share * (self.point[0] - x), 1), round(y + share * (self.point[1] - y), 1)

    @property
    def description(self) -> str:
        row = self.row
        return (
            f"{self.name}: {text.duration(row.seconds)}, {text.rate(row.gflops_per_second)} GFLOP/s"
            f" at {text.rate(row.flops_per_byte)} flops per byte,"
            f" {text.percent(row.roofline_share)} of its {row.bound} roof"
        )


@dataclass(frozen=True)
class Roof:
    label: str
    start: Point
    end: Point

    @property
    def degrees(self) -> float:
        return math.degrees(math.atan2(self.end[1] - self.start[1], self.end[0] - self.start[0]))

    @property
    def letters(self) -> list[Point]:
        """About where the letters of its label are."""
        angle, (x, y) = math.radians(self.degrees), self.start
        first, up = (14, 10) if angle else (0, 22)
        cos, sin = math.cos(angle), math.sin(angle)
        along = (first + _LETTER_WIDTH * n for n in range(len(self.label)))
        return [(x + n * cos + up * sin, y + n * sin - up * cos) for n in along]


class RooflinePlot:
    """Flops per byte across, and GFLOP/s up. Rows with no flops have no place on it."""

    width, height, label_radius = 620, 440, _LABEL_RADIUS

    def __init__(self, rows: Mapping[str, Row], peaks: Peaks) -> None:
        points = {
            name: (row.flops_per_byte, row.gflops_per_second)
            for name, row in rows.items()
            if row.flops_per_byte and row.gflops_per_second
        }
        self.left_out = len(rows) - len(points)
        plain, top = peaks.flops_per_second / 1e9, peaks.half_flops_per_second / 1e9
        note = " on tensor cores"
        if peaks.int8_speedup > 1 and any(y > plain for _, y in points.values()):
            top, note = max(top, plain * peaks.int8_speedup), " in int8"
        slopes = {
            "memory": peaks.bytes_per_second / 1e9,
            "cache": peaks.cache_bytes_per_second / 1e9,
        }
        across = [0.2, top / slopes["memory"] * 8, *(x for x, _ in points.values())]
        self.x = Scale(*_powers(across), 62, self.width - 22)
        roofs = {name: y / (rows[name].roofline_share or 1) for name, (_, y) in points.items()}
        up = [
            top * 1.5,
            plain / 30,
            max(roofs.values(), default=top),
            *(y for _, y in points.values()),
        ]
        self.y = Scale(*_powers(up), self.height - 46, 14)

        self.roofs = [self._slope(name, slope, top) for name, slope in slopes.items()]
        levels = {top: note, plain: ""}
        self.roofs += [self._level(level, note, slopes["cache"]) for level, note in levels.items()]
        most = max((rows[name].seconds for name in points), default=1.0)
        growth = _LARGEST_RADIUS - _SMALLEST_RADIUS
        radii = {
            name: round(_SMALLEST_RADIUS + growth * (rows[name].seconds / most) ** 0.5, 1)
            for name in points
        }
        taken = [(self._at(*points[name]), radii[name]) for name in points]
        taken += [(letter, _LETTER_WIDTH) for roof in self.roofs for letter in roof.letters]
        self.dots: list[Dot] = []
        for name, (x, y) in points.items():
            label = self._free_place(point := self._at(x, y), taken)
            taken.append((label, _LABEL_RADIUS))
            self.dots.append(Dot(name, rows[name], point, label, radii[name], self.y(roofs[name])))

    def _slope(self, name: str, slope: float, top: float) -> Roof:
        first = max(10.0**self.x.low, 10.0**self.y.low / slope)
        label = f"{name}: {text.amount(slope * 1e9, 'B/s')}"
        return Roof(label, self._at(first, first * slope), self._at(top / slope, top))

    def _level(self, level: float, note: str, slope: float) -> Roof:
        first = max(10.0**self.x.low, level / slope)
        label = text.amount(level * 1e9, "FLOP/s") + note
        return Roof(label, self._at(first, level), self._at(10.0**self.x.high, level))

    def _at(self, x: float, y: float) -> Point:
        return self.x(x), self.y(y)

    def _free_place(self, point: Point, taken: list[tuple[Point, float]]) -> Point:
        """The nearest place to `point` in the plot and in no circle of `taken`, or else `point`."""

        def is_free(place: Point) -> bool:
            x, y = place
            is_inside = self.x.start <= x <= self.x.end and self.y.end <= y <= self.y.start
            return is_inside and all(
                math.dist(place, other) >= _LABEL_RADIUS + radius + _GAP for other, radius in taken
            )

        return next(filter(is_free, _rings(point, self.width)), point)


class ErrorCurve:
    """Error across, and time up. Only a trial with some finite error has a place on it."""

    width, height, top, bottom = 620, 280, 24, 234

    def __init__(self, findings: Findings) -> None:
        self.points = [point for point in findings.curve if 0 < point.error < math.inf]
        errors = [point.error for point in self.points] + [findings.tolerance or 1]
        self.x = Scale(*_powers([min(errors) * 0.9, max(errors) * 1.1]), 62, self.width - 40)
        self._slowest = max(point.seconds for point in findings.curve)

    def y(self, seconds: float) -> float:
        return round(self.bottom + seconds / self._slowest * (self.top - self.bottom), 1)


def _rings(centre: Point, reach: int) -> Iterator[Point]:
    """Places ever further around it, starting on the right and going down."""
    for distance in range(_STEP, reach, _STEP):
        count = max(8, distance // 2)
        for angle in (math.tau * turn / count for turn in range(count)):
            x = centre[0] + distance * math.cos(angle)
            y = centre[1] + distance * math.sin(angle)
            yield round(x, 1), round(y, 1)


def _powers(values: list[float]) -> tuple[int, int]:
    return math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
