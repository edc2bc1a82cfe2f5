"""Writes reference.md from the signatures and docstrings. Usage: python docs/write_reference.py"""

import inspect
import re
from pathlib import Path

import conformance as cf
from conformance import catalogue
from conformance.api.derived import KernelOptions, ReferencePrecision
from conformance.api.gemm import Precision
from conformance.api.keywords import Options, choices_of, keyword_types
from conformance.api.quantize import Policies
from conformance.strategies import Limits

OPENING = """\
# Reference

<!-- Written by docs/write_reference.py. Edit the docstrings, and run it again. -->

Everything here is reached through `import conformance as cf`. A dtype is a `torch.dtype`, its name, or a short name
such as `"e4m3"`. A keyword that does not apply to a call raises `InputError`. The [glossary](glossary.md) explains
the terms."""
SHARED = {
    "Keywords of every check": Options,
    "Keywords of a GEMM": Precision,
    "Keywords of a check against a reference": ReferencePrecision,
    "Keywords for running any kernel": KernelOptions,
    "Policies": Policies,
    "Keywords of a strategy": Limits,
}


def parsed(documented):
    """The prose of a docstring, and the text that it gives for each argument or attribute."""
    prose, described, name = [], {}, None
    for line in inspect.getdoc(documented).splitlines():
        if start := re.match(r"(?:    )?([a-z][a-z_0-9]*): (.*)", line):
            name, described[start[1]] = start[1], start[2]
        elif name:
            described[name] = f"{described[name]} {line.strip()}"
        elif line not in ("Args:", "Attributes:"):
            prose.append(line)
    return "\n".join(prose).strip(), described


def table(heading, described, types):
    rows = [f"| {heading} | Meaning |", "|---|---|"]
    for name, text in described.items():
        words = [f'"{word}"' for word in choices_of(types.get(name)) if isinstance(word, str)]
        listed = "" if all(word in text for word in words) else f" One of {', '.join(words)}."
        rows.append(f"| `{name}` | {text.strip()}{listed} |")
    return "\n".join(rows) if described else ""


def function_entry(name, function):
    plain = inspect.unwrap(function)
    signature, types = inspect.signature(plain), keyword_types(plain)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    spelled = str(signature.replace(parameters=parameters, return_annotation=signature.empty)).replace("'", '"')
    prose, described = parsed(plain)
    groups = [title for title, keywords in SHARED.items() if inspect.getdoc(keywords) in (function.__doc__ or "")]
    links = " and ".join(f"the [{title[0].lower()}{title[1:]}](#{title.lower().replace(' ', '-')})" for title in groups)
    return [
        f"### {name}",
        f"`{name}{spelled}`",
        prose,
        table("Argument", described, types),
        links and f"It also takes {links}.",
    ]


def text():
    public = {name: getattr(cf, name) for name in cf.__all__}
    functions = {name: each for name, each in public.items() if inspect.isfunction(each)}
    sections = {
        "Checks that call your kernel": [name for name in functions if name.startswith("check_")],
        "Checks of a result that you have": [name for name in functions if name.startswith("assert_")],
        "Tools": [name for name in functions if not name.startswith(("check_", "assert_"))],
    }
    for prefix, module in public.items():
        if inspect.ismodule(module):
            functions |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
            sections[f"The module {prefix}"] = [f"{prefix}.{name}" for name in module.__all__]
    parts = [OPENING]
    for title, names in sections.items():
        parts += [f"## {title}", *(part for name in names for part in function_entry(name, functions[name]))]
    for title, keywords in SHARED.items():
        prose, described = parsed(keywords)
        parts += [f"## {title}", prose, table("Keyword", described, keywords.__annotations__)]
    parts.append("## Classes")
    for name, each in public.items():
        if inspect.isclass(each):
            prose, described = parsed(each)
            parts += [f"### {name}", prose, table("Attribute", described, {})]
    regions = {
        name: each.description[0].upper() + each.description[1:] + "." for name, each in catalogue.REGIONS.items()
    }
    parts += [
        "## Regions",
        "An [expected failure](registry.md#expect-only-some-outputs-to-be-wrong) covers only the outputs in its "
        "region.",
    ]
    return "\n\n".join(filter(None, [*parts, table("Region", regions, {})])) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(text(), encoding="utf-8")
