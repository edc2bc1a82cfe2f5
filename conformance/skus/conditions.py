"""Conditions on a number, such as ">128,%64!=0", as a region written in place uses them."""

import operator
import re
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

# The start of a condition on a listed value, as in "is:float16|bfloat16".
ONE_OF = "is:"
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}


def parse_number(text: str) -> float:
    return float.fromhex(text) if "x" in text.lower() else float(text)


@cache
def _clauses(text: str) -> list[tuple[int, str, float]]:
    """Each is a modulus or 0, a comparison and a number. A bare number means that number."""
    clauses = []
    for clause in text.replace(" ", "").split(","):
        parts = re.fullmatch(r"(?:%([1-9]\d*)(?=[<>=!]))?(<=|>=|==|!=|<|>)?(.*)", clause, re.DOTALL)
        assert parts
        try:
            clauses.append((int(parts[1] or 0), parts[2] or "==", parse_number(parts[3])))
        except (ValueError, OverflowError):
            raise ValueError(f'{text!r} is not a condition; write one like ">=3e38", ">16,<=32" or "%64!=0"') from None
    return clauses


def checked(text: str) -> str:
    if not text.startswith(ONE_OF):
        for alternative in text.split("|"):
            _clauses(alternative)
    return text.replace(" ", "")


def meets(value: Any, text: str) -> Any:
    """For a number or an array of them. "nan" is met by NaN alone, and "|" parts alternatives."""
    if text.startswith(ONE_OF):
        return str(value) in text.removeprefix(ONE_OF).split("|")
    if "|" in text:
        return reduce(operator.or_, (meets(value, alternative) for alternative in text.split("|")))
    met = True
    for modulus, comparison, number in _clauses(text):
        if number != number:
            met = met & ((value != value) == (comparison == "=="))
        else:
            met = met & _COMPARISONS[comparison](value % modulus if modulus else value, number)
    return met
