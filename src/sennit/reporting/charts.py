"""Lines and points, placed on axes with round ticks. A template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

Point = tuple[float, float]
Span = tuple[float, float]

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 396, 10, 190
"""The edges of the plot, in a picture of 420 by 230."""
_MOST_POINTS, _FEW_POINTS, _STEPS = 400, 30, 5


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    colour: int = 0
    style: Literal["line", "curve", "dots", "guide"] = "line"
    """A line of few points also marks them, a curve never does, and a guide is dashed."""
    marks: Sequence[Point] = ()

    @property
    def dots(self) -> Sequence[Point]:
        has_dots = self.style == "dots" or (self.style == "line" and len(self.points) < _FEW_POINTS)
        return self.points if has_dots else ()


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    """In the coordinates of the picture."""
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    note: str = ""


def round_ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Returns multiples of 1, 2 or 5 times a power of ten that cover a span."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        low, high = low - abs(low or 1) / 10, high + abs(high or 1) / 10
    rough = max((high - low) / _STEPS, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [count * step for count in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _tick_texts(ticks: list[float]) -> list[str]:
    step = ticks[1] - ticks[0]
    units = ((1e9, "B"), (1e6, "M"), (1e3, "k"))
    size, unit = next(((size, unit) for size, unit in units if step >= size / 10 and ticks[-1] >= 3 * size), (1, ""))
    return [f"{float(f'{tick / size:.10g}'):,.10g}{unit}" if tick else "0" for tick in ticks]


def chart(
    title: str,
    labels: tuple[str, str],
    series: Sequence[Series],
    span: Span | None = None,
    note: str = "",
) -> Chart:
    """`span` gives both axes one range. Without it, x counts steps from 0."""
    points = [point for one in series for point in one.points]
    if span:
        x_ticks = y_ticks = round_ticks(*span)
    else:
        x_ticks = round_ticks(0, max(x for x, _ in points), least_step=1)
        y_ticks = round_ticks(min(y for _, y in points), max(y for _, y in points))

    def place(point: Point) -> Point:
        x = _LEFT + (point[0] - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (_RIGHT - _LEFT)
        y = _BOTTOM - (point[1] - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (_BOTTOM - _TOP)
        return round(x, 1), round(y, 1)

    placed = [replace(one, points=list(map(place, one.points)), marks=list(map(place, one.marks))) for one in series]
    on_x = [(place((tick, 0))[0], text) for tick, text in zip(x_ticks, _tick_texts(x_ticks), strict=True)]
    on_y = [(place((0, tick))[1], text) for tick, text in zip(y_ticks, _tick_texts(y_ticks), strict=True)]
    return Chart(title, *labels, placed, on_x, on_y, note)


def history_points(history: Sequence[Mapping[str, Any]], split: str, metric: str) -> list[Point]:
    """Returns a metric by step. Of a long history it gives the means of short stretches."""
    points = [(row["step"], row[metric]) for row in history if row["split"] == split and row.get(metric) is not None]
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [(stretch[-1][0], fmean(value for _, value in stretch)) for stretch in stretches]
