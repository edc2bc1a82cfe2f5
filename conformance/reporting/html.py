"""One self-contained HTML file: no script, and nothing fetched."""

import jinja2
from markupsafe import Markup

from conformance.reporting.outline import printable
from conformance.reporting.plots import error_against_k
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
    environment.filters |= {"percent": percent, "plot": lambda points: Markup(error_against_k(points))}
    environment.tests["web_address"] = lambda text: text.startswith(("https://", "http://"))
    return environment.get_template("report.html").render(fleet=fleet)
