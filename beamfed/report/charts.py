"""Line charts as inline SVG."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from beamfed.report.markup import Markup, shown, tag

_WIDTH, _HEIGHT = 360, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 348, 10, 172
_COLOURS = 7  # of the style sheet; further runs take them again, dashed
_MOST_POINTS, _MOST_DOTS = 600, 30
_LARGEST = 1e300  # beyond it, an axis's length would overflow

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    run: int  # its position among the page's runs, which gives it its colour
    name: str
    points: Sequence[Point]


def style_of(run: int) -> str:
    return f"run{run % _COLOURS}" + " dashed" * (run // _COLOURS % 2)


def chart(
    title: str, x_title: str, lines: Sequence[Line], spell: Callable[[float], str] = shown
) -> Markup:
    """Empty if there is nothing to draw. A line breaks where its value is not finite."""
    points = [point for line in lines for point in line.points if _is_drawn(point)]
    if not points:
        return Markup()
    last = max(x for x, _ in points)
    xs = [x for x in ticks(0, last, least_step=1) if x <= last]
    ys = ticks(min(y for _, y in points), max(y for _, y in points))

    def across(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / max(last, 1), 1)

    def up(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - ys[0]) / (ys[-1] - ys[0]), 1)

    labels = [spell(y) for y in ys]
    if len(set(labels)) < len(labels):
        labels = [f"{y:.8g}" for y in ys]
    parts = [tag("text", x_title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, class_="x")]
    parts += [tag("text", shown(int(x)), x=across(x), y=_BOTTOM + 16, class_="x") for x in xs]
    for y, label in zip(ys, labels, strict=True):
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=up(y), y2=up(y)))
        parts.append(tag("text", label, x=_LEFT - 6, y=up(y) + 4, class_="y"))
    for line in lines:
        marks = []
        for is_drawn, group in itertools.groupby(_thinned(line.points), _is_drawn):
            if not is_drawn:
                continue
            stretch = list(group)
            path = " ".join(f"{across(x)},{up(y)}" for x, y in stretch)
            marks.append(tag("polyline", tag("title", line.name), points=path))
            for x, y in stretch if len(line.points) <= _MOST_DOTS or len(stretch) == 1 else ():
                tip = tag("title", f"{line.name}, {x_title} {shown(x)}: {spell(y)}")
                marks.append(tag("circle", tip, cx=across(x), cy=up(y), r=2.2))
        parts.append(tag("g", *marks, class_=style_of(line.run)))
    drawing = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), drawing)


def ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Evenly spaced round numbers, from at most `low` to at least `high`."""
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
    """A long line by its ends and the extremes of each short stretch, so that spikes survive."""
    if len(points) <= _MOST_POINTS:
        return points
    size, kept = 2 * len(points) // _MOST_POINTS + 1, {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        drawn = sorted(filter(_is_drawn, stretch), key=lambda point: point[1]) or [stretch[0]]
        kept |= {drawn[0], drawn[-1]}
    return sorted(kept)
