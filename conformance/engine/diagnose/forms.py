"""Finds out whether something unusual about an input, such as a view, is to blame for a failure."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from conformance.engine.call import OutOfTime, is_refusal
from conformance.engine.comparison import Observe
from conformance.engine.parts import VIEWS, Form, Inputs
from conformance.engine.returned import CallFault
from conformance.engine.samples import Sample


def to_blame(inputs: Inputs, samples: Sequence[Sample], observe: Observe) -> Form | None:
    """The form that all these failing inputs have, if each of them passes without it."""
    of_each = [{form.name: form for form in inputs.forms(sample)} for sample in samples]
    for name in of_each[-1]:
        forms = [found[name] for found in of_each if name in found]
        if len(forms) == len(samples) and all(_passes_without(form, observe) for form in forms):
            traits = [form.traits for form in forms]
            kinds = " and ".join(sorted(frozenset.intersection(*traits))) or " or ".join(
                sorted(frozenset.union(*traits))
            )
            names = _inputs_that_matter(inputs, forms, observe)
            of = f" of {' or '.join(names)}" if names else ""
            only = (
                f"only on {kinds} views{of}: contiguous copies of the same values pass"
                if name == VIEWS
                else forms[-1].only
            )
            return replace(forms[-1], inputs=names, only=only)
    return None


def _passes_without(form: Form, observe: Observe) -> bool:
    try:
        return form.plain is None or not observe(form.plain()).misses
    except CallFault:
        return False


def _inputs_that_matter(inputs: Inputs, forms: Sequence[Form], observe: Observe) -> tuple[str, ...]:
    """Those that fail when they alone have the form, so that one keyword settles them all."""
    fewest = min(len(form.inputs) for form in forms)
    known = [name for form in forms if len(form.inputs) == fewest for name in form.inputs]
    found = known if fewest == 1 else []
    with suppress(OutOfTime):
        for sample in forms[0].others():
            form = next((form for form in inputs.forms(sample) if form.name == forms[0].name), None)
            if form and not set(form.inputs) <= set(found) and _fails(sample, form, observe):
                found += form.inputs if _passes_without(form, observe) else ()
    return tuple(dict.fromkeys(found or known))


def _fails(sample: Sample, form: Form, observe: Observe) -> bool:
    try:
        return bool(observe(sample).misses)
    except CallFault as fault:
        return not (form.may_refuse and is_refusal(fault))


def declaration(form: Form) -> str:
    """A sentence with the keyword that leaves the form out, if there is one."""
    keyword = f"{form.keyword}={json.dumps(form.inputs)}" if form.inputs else form.keyword
    return keyword and f" If it is not meant to take {form.name}, pass {keyword}."
