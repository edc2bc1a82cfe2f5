"""Error against K, as inline SVG whose colours follow the page's theme."""

import io
import math
import re
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from conformance.records import ErrorPoint

# Placeholders, swapped for the page's CSS variables once the SVG is written.
_COLOURS = {"ink": "#010101", "line": "#020202", "normal": "#030303", "uniform": "#040404"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "conformance",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _COLOURS["line"],
    "grid.color": _COLOURS["line"],
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), _COLOURS["ink"]),
}


def error_against_k(points: Sequence[ErrorPoint]) -> str:
    """Only numbers reach the SVG. Text from the report is set by the page, which escapes it."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.6, 2.3))
        axes = figure.add_axes((0.15, 0.19, 0.8, 0.77), xscale="log", yscale="log", xlabel="K")
        for inputs in ("normal", "uniform"):
            own = sorted(
                (each for each in points if each.inputs == inputs and each.k > 0 and each.bound),
                key=lambda each: each.k,
            )
            measured = [each for each in own if each.max]
            axes.plot(
                [each.k for each in own], [each.bound for each in own], "--", color=_COLOURS[inputs], linewidth=1.2
            )
            axes.plot(
                [each.k for each in measured],
                [each.max for each in measured],
                "o-",
                color=_COLOURS[inputs],
                markersize=4,
            )
        if shown := [value for point in points for value in (point.max, point.bound) if value]:
            axes.set_ylim(10 ** math.floor(math.log10(min(shown) / 1.2)), 10 ** math.ceil(math.log10(max(shown) * 1.2)))
        ks = sorted({point.k for point in points if point.k > 0})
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
