"""One self-contained HTML file: no script, and nothing fetched."""

import jinja2
from markupsafe import Markup

from conformance.reporting.document import printable
from conformance.reporting.own_tests import own_tests
from conformance.reporting.plots import SERIES, SYMBOLS, error_against_k
from conformance.reporting.side_by_side import SideBySide
from conformance.reporting.summary import Fleet, percent


def render(fleet: Fleet) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("conformance.reporting", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    compared = SideBySide(fleet.devices)
    curves = {case: lines for case, lines in compared.curves.items() if any(lines)}
    errors = [error for lines in curves.values() for line in lines for _, error in line]
    emulated = [each.environment.origin == "emulated" for each in fleet.devices]
    # All share one range, so that a small error looks small.
    plots = {
        case: Markup(error_against_k(lines, emulated, (min(errors), max(errors)))) for case, lines in curves.items()
    }
    environment.filters["percent"] = percent
    environment.tests["web_address"] = lambda text: text.startswith(("https://", "http://"))
    return environment.get_template("report.html").render(
        fleet=fleet, own_tests=own_tests(fleet.devices), compared=compared, plots=plots, series=SERIES, symbols=SYMBOLS
    )
