"""A new expected failure as text, which loads as it stands and lacks only its reason and its link."""

import re
from collections.abc import Sequence
from datetime import date, timedelta

from conformance.catalogue import cases
from conformance.core.records import Environment
from conformance.skus.registry import release_of

_REVIEW_AFTER = timedelta(days=182)


def suggested_entry(case_id: str, environment: Environment, skus: str, keys: Sequence[str]) -> str:
    """It is scoped to the version of the library that the case tests."""
    needs = cases()[case_id].requires if case_id in cases() else ()
    library = next((name for name in ("torchao", "fbgemm") if name in needs), "torch")
    when = f"skus: [{skus}]"
    if release := release_of(environment.versions.get(library)):
        when += f', {library}: "=={release}"'
    name = re.sub(r"[^a-z0-9]+", "-", f"{case_id} on {environment.sku}".lower()).strip("-")
    lines = ['reason: ""', 'link: ""', *keys, f"when: {{{when}}}", f"review_by: {date.today() + _REVIEW_AFTER}"]
    return "\n".join(["expected_failures:", f"  {name}:", *(f"    {line}" for line in lines)])
