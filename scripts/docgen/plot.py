"""Draws each speed-up over the fastest alternative, as an SVG that is the same on any machine."""

import math

from docgen import measurements

_WIDTH, _LEFT, _RIGHT, _TOP = 820, 220, 790, 62
_LANE, _GAP = 9, 12  # the height of one machine's dots, and the space between ops
_TICKS = 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#000000"


def _x(speedup: float) -> float:
    """The axis is logarithmic, and a value beyond it is drawn at its end."""
    share = math.log(speedup / _TICKS[0], _TICKS[-1] / _TICKS[0])
    return round(_LEFT + (_RIGHT - _LEFT) * min(max(share, 0), 1), 1)


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}" fill-opacity="0.75"/>'


def render() -> str:
    found = [x for x in measurements.against_the_fastest() if "forced" not in x.machine]
    machines = dict.fromkeys(x.machine for x in found)
    colours = {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(machines)}
    shapes, left = [], 20
    for name, colour in colours.items():
        shapes += [_dot(left, 18, colour), _text(left + 9, 22, name, "start")]
        left += 35 + 7 * len(name)

    y = _TOP
    for op in dict.fromkeys(x.op for x in found):
        shapes.append(f'<path d="M10 {y}H{_RIGHT}" stroke="#e4e4e4"/>')
        top, y = y, y + _GAP // 2
        for name, colour in colours.items():
            if speedups := [x.speedup for x in found if (x.op, x.machine) == (op, name)]:
                shapes += [_dot(_x(speedup), y + _LANE / 2, colour) for speedup in speedups]
                y += _LANE
        y += _GAP // 2
        shapes.append(_text(_LEFT - 10, (top + y) / 2 + 4, op, "end"))

    axes = []
    for tick in _TICKS:
        colour = "black" if tick == 1 else "#d0d0d0"
        axes.append(f'<path d="M{_x(tick)} {_TOP}V{y}" stroke="{colour}"/>')
        axes += [_text(_x(tick), height, f"{tick}x") for height in (_TOP - 8, y + 16)]
    caption = "Speed-up over the fastest alternative. Each dot is one case."
    axes.append(_text((_LEFT + _RIGHT) / 2, y + 38, caption))
    size = f'width="{_WIDTH}" height="{y + 50}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {y + 50}" '
        'font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *axes, *shapes, "</svg>\n"])
