"""The report's line charts, as SVG that needs no script and no other file. The page's own style colours them."""

import decimal
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import leather
import numpy as np

WIDTH, HEIGHT = 360, 190
_MAX_POINTS = 300
_FLAT = 0.01
"""Values that differ by less than this, in a chart's unit, are not magnified."""

Point = tuple[float, float]


class Line(NamedTuple):
    name: str
    points: Sequence[Point]


class Bundle(NamedTuple):
    """Runs that are drawn as one: their mean, within their range."""

    colour: str
    runs: Sequence[Sequence[Point]]


class Chart(NamedTuple):
    title: str
    note: str
    drawing: str
    """An SVG group of WIDTH by HEIGHT."""


class _Stroke(leather.Line):  # type: ignore[misc]
    """A line without an entry in the legend, whose path has further attributes."""

    def __init__(self, colour: str, attributes: Mapping[str, str]) -> None:
        super().__init__(colour)
        self._attributes = attributes

    def to_svg(self, *arguments: Any) -> ElementTree.Element:
        group: ElementTree.Element = super().to_svg(*arguments)
        for path in group:
            path.attrib.update(self._attributes)
        return group

    def legend_to_svg(self, *_: Any) -> list[Any]:
        return []


class _Updates(leather.Linear):  # type: ignore[misc]
    """It ends at the last update. leather's own goes on to a round number, which can leave a third of a chart empty."""

    def project(self, value: Any, start: float, end: float) -> decimal.Decimal:
        return round(decimal.Decimal(start + (end - start) * float(value) / float(self._data_max)), 2)


_Layer = tuple[Line, leather.Line]


def chart(title: str, note: str, lines: Sequence[Line], updates: int) -> Chart | None:
    """One run's lines, from 0 up. None if there is nothing to draw."""
    lines = [Line(line.name, _thinned(line.points)) for line in lines if line.points]
    layers = [(line, leather.Line(f"var(--line{index})")) for index, line in enumerate(lines)]
    return Chart(title, note, _drawn(layers, updates, from_zero=True)) if layers else None


def overlay(title: str, note: str, bundles: Sequence[Bundle], updates: int) -> Chart | None:
    """Several runs' lines, on a scale that shows how they differ. A mean is dashed where it lacks one of its runs."""
    bands, means = list[_Layer](), list[_Layer]()
    for colour, runs in bundles:
        if not (spread := spread_of([_thinned(run) for run in runs if run])):
            continue
        if several := [one for one in spread if one.runs > 1]:
            outline = [(one.x, one.low) for one in several] + [(one.x, one.high) for one in reversed(several)]
            bands.append((Line("", outline), _Stroke(colour, {"class": "range", "fill": colour})))
        line = [(one.x, one.mean) for one in spread]
        whole = [point for point, one in zip(line, spread, strict=True) if one.runs == len(runs)]
        if len(whole) < len(line):
            means.append((Line("", line), _Stroke(colour, {"class": "partial"})))
        if whole:
            means.append((Line("", whole), _Stroke(colour, {"class": "mean" if len(whole) > 1 else "dot"})))
    return Chart(title, note, _drawn(bands + means, updates, from_zero=False)) if means else None


class Spread(NamedTuple):
    x: float
    runs: int
    mean: float
    low: float
    high: float


def spread_of(runs: Sequence[Sequence[Point]]) -> list[Spread]:
    """A run counts from its first point to its last, on a straight line where it has no point of its own."""
    xs = sorted({x for run in runs for x, _ in run})
    table = [np.interp(xs, [x for x, _ in run], [y for _, y in run], np.nan, np.nan) for run in runs]
    columns = (column[~np.isnan(column)] for column in np.transpose(table))
    return [Spread(x, len(ys), *map(float, (ys.mean(), ys.min(), ys.max()))) for x, ys in zip(xs, columns, strict=True)]


def _drawn(layers: Sequence[_Layer], updates: int, *, from_zero: bool) -> str:
    # leather works in decimals, which limits the size of a value. So it gets each in a unit that suits the largest.
    largest = max(abs(y) for line, _ in layers for _, y in line.points)
    unit = 10.0 ** math.floor(math.log10(largest)) if largest > 1e-12 else 1.0
    scaled = [[(x, round(y / unit, 4)) for x, y in line.points] for line, _ in layers]
    values, last = [y for points in scaled for _, y in points], max(1, updates)
    values += [0.0] * (from_zero or max(values) - min(values) < _FLAT)
    with decimal.localcontext(prec=12):  # each coordinate is written with this many digits
        drawing = leather.Chart()
        drawing.set_x_scale(_Updates(0, last))
        drawing.add_y_scale(decimal.Decimal(str(min(values))), decimal.Decimal(str(max(values))))
        drawing.add_x_axis(range(0, last + 1, math.ceil(last / 6)))
        drawing.add_y_axis(tick_formatter=lambda value, *_: f"{float(value) * unit:.6g}")
        for (line, shape), points in zip(layers, scaled, strict=True):
            exact = [tuple(decimal.Decimal(str(value)) for value in point) for point in points]
            # A line's ends are round, so even a single point shows, as a line to itself.
            drawing.add_series(leather.Series([*exact, exact[-1]], name=line.name), shape)
        return ElementTree.tostring(drawing.to_svg_group(WIDTH, HEIGHT), encoding="unicode")


def _thinned(points: Sequence[Point]) -> list[Point]:
    """A long run has more updates than a chart has pixels, so neighbours are averaged."""
    size = math.ceil(len(points) / _MAX_POINTS)
    chunks = [points[start : start + size] for start in range(0, len(points), size)]
    return [(sum(x for x, _ in chunk) / len(chunk), sum(y for _, y in chunk) / len(chunk)) for chunk in chunks]
