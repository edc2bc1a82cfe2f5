"""A new expected failure, which loads as it stands and lacks only its reason and its link."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any

from conformance.catalogue import cases
from conformance.core.records import Environment
from conformance.skus.registry import release_of
from conformance.skus.schema import inline_yaml

_REVIEW_AFTER = timedelta(days=182)
Entries = dict[str, dict[str, Any]]


def suggested_entry(case_id: str, environment: Environment, skus: Sequence[str], keys: Mapping[str, Any]) -> Entries:
    """One entry under its name. It is scoped to the version of the library that the case tests."""
    needs = cases()[case_id].requires if case_id in cases() else ()
    library = next((name for name in ("torchao", "fbgemm") if name in needs), "torch")
    when: dict[str, Any] = {"skus": list(skus)}
    if release := release_of(environment.versions.get(library)):
        when[library] = f"=={release}"
    return named_entry(f"{case_id} on {environment.sku} {release or ''}", {**keys, "when": when})


def named_entry(words: str, keys: Mapping[str, Any]) -> Entries:
    """The entry with the keys that every entry needs, under a name made of these words."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", words).strip("-")
    return {name: {"reason": "", "link": "", **keys, "review_by": date.today() + _REVIEW_AFTER}}


def keys_text(keys: Mapping[str, Any], indent: str = "") -> str:
    """The keys of an entry as YAML, one to a line."""
    return "\n".join(f"{indent}{key}: {inline_yaml(value)}" for key, value in keys.items())


def entries_text(entries: Entries, section: str = "expected_failures") -> str:
    """A registry file that holds these entries."""
    return "\n".join([f"{section}:", *(f"  {name}:\n{keys_text(keys, '    ')}" for name, keys in entries.items())])
