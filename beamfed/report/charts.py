"""Line charts as inline SVG."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from beamfed.report.markup import Markup, shown, tag

_WIDTH, _HEIGHT = 360, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 348, 10, 172
_COLOURS = 7  # The style sheet has this many. Further runs reuse them, with dashed lines.
_MOST_POINTS, _MOST_DOTS = 600, 30
_LARGEST = 1e300  # Larger values are not drawn, since the length of an axis would overflow.

Point = tuple[float, float]
Spell = Callable[[float], str]
# The values to mark, and a function from a value to its position in the drawing.
_Axis = tuple[list[float], Callable[[float], float]]


@dataclass(frozen=True)
class Line:
    style: int | str  # Its position among the page's runs, or a class of the style sheet.
    name: str
    points: Sequence[Point]
    deviations: Sequence[float] = ()  # One for each point. They are drawn as a band.
    has_dots: bool = True


class Level(NamedTuple):
    """A value to compare the lines with, drawn across the chart."""

    style: int | str
    name: str
    value: float


def style_of(style: int | str) -> str:
    if isinstance(style, str):
        return style
    lap, colour = divmod(style, _COLOURS)
    return f"run{colour} dashed" if lap % 2 else f"run{colour}"


def chart(
    title: str,
    x_title: str,
    lines: Sequence[Line],
    spell: Spell = shown,
    levels: Sequence[Level] = (),
    log_x: Spell | None = None,
) -> Markup:
    """Returns a line chart, or empty markup if there is nothing to draw.

    A line breaks where its value is not finite. `spell` formats the y values. If `log_x` is given,
    the x axis is logarithmic, and `log_x` formats its values.
    """
    if log_x:
        lines = [replace(line, points=list(map(_on_log_axis, line.points))) for line in lines]
    points = [point for line in lines for point in line.points if _is_drawn(point)]
    if not points:
        return Markup()
    edges = [y for line in lines for _, *band in _band(line) for y in band]
    heights = [*(y for _, y in points), *edges, *(level.value for level in levels)]
    ys = ticks(min(heights), max(heights))
    xs, across = (_log_axis if log_x else _linear_axis)([x for x, _ in points])
    spell_x = log_x or (lambda x: shown(int(x) if x == int(x) else x))

    def up(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - ys[0]) / (ys[-1] - ys[0]), 1)

    labels = [spell(y) for y in ys]
    if len(set(labels)) < len(labels):
        labels = [f"{y:.8g}" for y in ys]
    parts = [tag("text", x_title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, class_="x")]
    parts += [tag("text", spell_x(x), x=across(x), y=_BOTTOM + 16, class_="x") for x in xs]
    for y, label in zip(ys, labels, strict=True):
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=up(y), y2=up(y)))
        parts.append(tag("text", label, x=_LEFT - 6, y=up(y) + 4, class_="y"))
    for style, name, y in levels:
        path, tip = f"{_LEFT},{up(y)} {_RIGHT},{up(y)}", tag("title", f"{name}: {spell(y)}")
        parts.append(tag("g", tag("polyline", tip, points=path), class_=style_of(style)))
    for line in lines:
        marks = []
        if len(band := _band(line)) > 1:
            outline = [(x, low) for x, low, _ in band] + [(x, high) for x, _, high in band[::-1]]
            marks.append(
                tag("polygon", points=" ".join(f"{across(x)},{up(y)}" for x, y in outline))
            )
        elif band:
            ((x, low, high),) = band
            marks.append(tag("polyline", points=f"{across(x)},{up(low)} {across(x)},{up(high)}"))
        has_dots, radius = line.has_dots and len(line.points) <= _MOST_DOTS, 2.2
        if len(line.points) == 1:
            radius = 3.5
        for is_drawn, group in itertools.groupby(_thinned(line.points), _is_drawn):
            if not is_drawn:
                continue
            stretch = list(group)
            path = " ".join(f"{across(x)},{up(y)}" for x, y in stretch)
            marks.append(tag("polyline", tag("title", line.name), points=path))
            for x, y in stretch if has_dots or len(stretch) == 1 else ():
                tip = tag("title", f"{line.name}, {x_title} {spell_x(x)}: {spell(y)}")
                marks.append(tag("circle", tip, cx=across(x), cy=up(y), r=radius))
        parts.append(tag("g", *marks, class_=style_of(line.style)))
    drawing = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), drawing)


def _linear_axis(values: Sequence[float]) -> _Axis:
    last = max(values)
    marks = [x for x in ticks(0, last, least_step=1) if x <= last]
    return marks, lambda x: round(_LEFT + (_RIGHT - _LEFT) * x / max(last, 1), 1)


def _log_axis(values: Sequence[float]) -> _Axis:
    low, high = math.log10(min(values)), math.log10(max(values))
    margin = max((high - low) / 20, (0.6 - (high - low)) / 2)
    low, high = low - margin, high + margin
    sizes = (1, 2, 5) if high - low < 1.7 else (1, 3) if high - low < 2.6 else (1,)
    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 5))
    marks = [size * 10.0**power for power in powers for size in sizes]
    return (
        [x for x in marks if low <= math.log10(x) <= high],
        lambda x: round(_LEFT + (_RIGHT - _LEFT) * (math.log10(x) - low) / (high - low), 1),
    )


def _on_log_axis(point: Point) -> Point:
    return point if 0 < point[0] < _LARGEST else (1, math.nan)


def _band(line: Line) -> list[tuple[float, float, float]]:
    """Returns each x with the heights that lie one deviation below and above the line."""
    if not any(line.deviations):
        return []
    spans = ((x, y - d, y + d) for (x, y), d in zip(line.points, line.deviations, strict=True))
    drawn = [span for span in spans if abs(span[1]) + abs(span[2]) < _LARGEST]
    return drawn[:-1][:: len(drawn) // _MOST_POINTS + 1] + drawn[-1:]


def ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Returns evenly spaced round numbers, from at most `low` to at least `high`."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
        margin = max(abs(low) / 10, 1e-200) if low else 1
        low, high = low - margin * (low != 0), high + margin
    rough = max((high - low) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(size * unit for size in (1, 2, 5, 10) if size * unit >= rough * (1 - 1e-9))
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [float(f"{i * step:.14g}") for i in range(first, last + 1)]


def _is_drawn(point: Point) -> bool:
    return abs(point[1]) < _LARGEST


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Thins a long line to its ends and the extremes of each short stretch, so spikes survive."""
    if len(points) <= _MOST_POINTS:
        return points
    size, kept = 2 * len(points) // _MOST_POINTS + 1, {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        drawn = sorted(filter(_is_drawn, stretch), key=lambda point: point[1]) or [stretch[0]]
        kept |= {drawn[0], drawn[-1]}
    return sorted(kept)
