"""Error against K, as inline SVG whose colours follow the page's theme."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

# matplotlib's markers, and the same as text for the legend.
_MARKERS, SYMBOLS = "os^Dv<>*", "○□△◇▽◁▷☆"
_SIDE_STEP = 1.15
# Placeholders, swapped for the page's CSS variables once the SVG is written.
SERIES = 8
_COLOURS = {"ink": "#010101", "line": "#020202"} | {f"series-{i}": f"#03030{i}" for i in range(SERIES)}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "conformance",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _COLOURS["line"],
    "grid.color": _COLOURS["line"],
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), _COLOURS["ink"]),
}


def error_against_k(
    curves: Sequence[Sequence[tuple[int, float]]], emulated: Sequence[bool], limits: tuple[float, float]
) -> str:
    """One curve for each device. Only numbers reach the SVG: the page sets all text, and escapes it."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.6, 2.3))
        axes = figure.add_axes((0.15, 0.19, 0.8, 0.77), xscale="log", yscale="log", xlabel="K")
        drawn = [(number, curve) for number, curve in enumerate(curves) if curve]
        for place, (number, curve) in enumerate(drawn):
            # Each device has its own hollow marker, set a little to the side, so that equal curves all show.
            style: dict[str, Any] = {
                "color": _COLOURS[f"series-{number % SERIES}"],
                "marker": _MARKERS[number % SERIES],
                "markerfacecolor": "none",
                "markersize": 5,
                "linestyle": "--" if emulated[number] else "-",
                "linewidth": 0.8,
            }
            shift = _SIDE_STEP ** (place - (len(drawn) - 1) / 2)
            axes.plot([k * shift for k, _ in curve], [error for _, error in curve], **style)
        axes.set_ylim(10 ** math.floor(math.log10(limits[0] / 1.5)), 10 ** math.ceil(math.log10(limits[1] * 1.5)))
        ks = sorted({k for curve in curves for k, _ in curve})
        axes.set_xticks(ks, [f"{k:,}" for k in ks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{value:.0e}".replace("e-0", "e-").replace("e+0", "e"))
        )
        axes.grid(axis="y", linewidth=0.5)
        buffer = io.StringIO()
        figure.savefig(
            buffer, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = buffer.getvalue()
    for name, placeholder in _COLOURS.items():
        svg = svg.replace(placeholder, f"var(--{name})")
    # Several of these share one page, so each drops the ids that nothing refers to and its global style.
    return re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :], flags=re.DOTALL)
