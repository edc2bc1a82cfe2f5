"""Lays users' files over the shipped registry, and turns any mistake into one message with its line."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from conformance import catalogue
from conformance.core.errors import InputError, unknown
from conformance.core.resources import shipped
from conformance.skus.registry import Registry, squeezed
from conformance.skus.schema import (
    RULE_SECTIONS,
    SCHEMA_VERSION,
    FindingKind,
    OperandKind,
    RegistryFile,
    Rule,
)
from conformance.skus.source import KeyPath, Source, read_source


@cache
def shipped_registry() -> Registry:
    return load_registry()


def load_registry(overlays: Sequence[Path] = ()) -> Registry:
    source = read_source(shipped("skus.yaml"))
    for path in {each.resolve(): each for each in overlays}.values():
        overlay = read_source(path)
        if isinstance(version := overlay.data.get("schema_version"), int) and version > SCHEMA_VERSION:
            message = f"registry schema {version} is newer than this release reads ({SCHEMA_VERSION}); upgrade"
            raise overlay.error(("schema_version",), message)
        _resolve_sku_keys(overlay, source)
        _merge(source, source.data, overlay, overlay.data, ())
    try:
        registry = Registry(RegistryFile.model_validate(source.data), source)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        raise _explain(min(error.errors(), key=_rank), source) from None
    for where, message in _dangling_names(registry):
        raise source.error(where, message)
    return registry


def _resolve_sku_keys(overlay: Source, base: Source) -> None:
    """An overlay may name a SKU by an alias."""
    if not isinstance(skus := overlay.data.get("skus"), dict):
        return
    for sku_id, entry in base.data["skus"].items():
        aliases = entry.get("aliases") if isinstance(entry, dict) else None
        names = [sku_id, *aliases] if isinstance(aliases, list) else [sku_id]
        spellings = {squeezed(str(name)) for name in names}
        for alias in [name for name in skus if name != sku_id and squeezed(name) in spellings]:
            if sku_id in skus:
                raise overlay.error(("skus", alias), f"duplicate key: {alias!r} is SKU {sku_id!r}")
            skus[sku_id] = skus.pop(alias)
            for table in (overlay.places, overlay.scalars):
                _rename(table, ("skus", alias), ("skus", sku_id))


def _rename(table: dict[KeyPath, Any], old: KeyPath, new: KeyPath) -> None:
    table.update({new + path[len(old) :]: value for path, value in table.items() if path[: len(old)] == old})


def _merge(base: Source, into: dict[str, Any], overlay: Source, values: dict[str, Any], path: KeyPath) -> None:
    """Mappings merge key by key, anything else replaces, and null removes."""
    for key, value in values.items():
        here = (*path, key)
        if value is None:
            if len(path) == 1 and key not in into:
                raise overlay.error(here, f"nothing to remove: {unknown('entry', key, into)}")
            # Dropping such a key would widen the entry, as YAML reads `{skus:b200}` as one key with no value.
            if {"when", "region"} & set(here[2:3]) and key not in into:
                raise overlay.error(here, f"{key!r} has no value. Give it one, after a colon and a space, or remove it")
            if path:
                into.pop(key, None)
        elif isinstance(value, dict):
            if not isinstance(into.get(key), dict):
                into[key], base.places[here] = {}, overlay.places[here]
            _merge(base, into[key], overlay, value, here)
        else:
            into[key] = value
            for item in [here, *((*here, i) for i in range(len(value) if isinstance(value, list) else 0))]:
                base.places[item] = overlay.places[item]
                base.scalars[item] = overlay.scalars.get(item, "")


def _rank(error: ErrorDetails) -> int:
    return {"extra_forbidden": 0, "value_error": 1, "string_type": 1}.get(error["type"], 2)


def _explain(error: ErrorDetails, source: Source) -> InputError:
    loc, kind, value = error["loc"], error["type"], error["input"]
    # Pydantic adds the names of union members, and an index for a lone value, to the location.
    path: KeyPath = ()
    for part in loc:
        if (*path, part) in source.places:
            path += (part,)
    key = next((part for part in reversed(path) if isinstance(part, str)), "")
    if kind == "extra_forbidden":
        message = unknown("key", loc[-1], _keys_at(loc[:-1]))
    elif kind == "missing":
        message = f"{key!r} needs the key {loc[-1]!r}"
    elif kind == "string_type" and isinstance(value, int | float):
        typed = source.scalars.get(path, value)
        message = f'{key}: YAML reads the unquoted {typed} as {value!r}, not as text; write "{typed}"'
    elif kind == "literal_error" and isinstance(value, str) and value == error["ctx"]["expected"]:
        message = f"{key}: write {value} without quotes"
    elif kind == "literal_error":
        valid = str(error["ctx"]["expected"]).replace(" or ", ", ").replace("'", "").split(", ")
        vocabulary = get_args(FindingKind if "severity" in loc else OperandKind)
        message = unknown("key", value, vocabulary) if loc[-1] == "[key]" else unknown(key, value, valid)
    elif kind == "bool_type" and "features" in loc:
        message = unknown(f"{key} setting", value, ("true", "false", "probe"))
    elif kind in ("model_type", "dict_type"):
        message = f"{key}: expected a mapping of `key: value` lines"
    else:
        message = f"{key}: {error['msg'].removeprefix('Value error, ')}"
    return source.error(path, message)


def _keys_at(loc: KeyPath) -> list[str]:
    model: type[BaseModel] = RegistryFile
    for part in loc:
        if part in model.model_fields:
            model = next(_models_in(model.model_fields[str(part)].annotation), model)
    return list(model.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _dangling_names(registry: Registry) -> Iterator[tuple[KeyPath, str]]:
    yield from _dangling_in_skus(registry)
    for section in RULE_SECTIONS:
        for name, rule in getattr(registry.file, section).items():
            yield from _dangling_in_rule(registry, (section, name), rule)
    yield from _dangling_vocabulary(registry.file)


def _dangling_in_skus(registry: Registry) -> Iterator[tuple[KeyPath, str]]:
    file = registry.file
    for required in {"cpu", "unknown"} - set(file.skus):
        yield ("skus",), f"the SKU {required!r} cannot be removed"
    owners = {sku_id: sku_id for sku_id in file.skus}
    for sku_id, sku in file.skus.items():
        if not sku.capabilities and sku_id not in ("cpu", "unknown"):
            others = [name for name in registry.names if name != sku_id]
            yield ("skus", sku_id), f"{unknown('SKU', sku_id, others)} A new SKU needs `capabilities`."
        for key, words in (("capabilities", sku.capabilities), ("aliases", sku.aliases)):
            for word in words:
                if (owner := owners.setdefault(word.lower(), sku_id)) != sku_id:
                    yield ("skus", sku_id, key), f"{word!r} already belongs to SKU {owner!r}"
        yield from _dangling_in_sku(file, sku_id)


def _dangling_in_sku(file: RegistryFile, sku_id: str) -> Iterator[tuple[KeyPath, str]]:
    for operand, name in file.skus[sku_id].arithmetic.items():
        if name not in file.arithmetic:
            yield ("skus", sku_id, "arithmetic", operand), unknown("arithmetic", name, file.arithmetic)
    for name in file.skus[sku_id].features:
        if name not in file.features:
            yield ("skus", sku_id, "features", name), unknown("feature", name, file.features)


def _dangling_vocabulary(file: RegistryFile) -> Iterator[tuple[KeyPath, str]]:
    for name, entry in file.expected_failures.items():
        if entry.region and isinstance(entry.region, str) and entry.region not in catalogue.REGIONS:
            yield ("expected_failures", name, "region"), unknown("region", entry.region, catalogue.REGIONS)
    for name, policy in file.policies.items():
        for key, value in policy.require.items():
            if key in catalogue.MEASURED_POLICIES:
                if not re.fullmatch(r"\d+\.?\d*(e[+-]?\d+)?", value):
                    yield ("policies", name, "require", key), f'{key} takes a number in quotes, such as "1e-10"'
            elif key not in catalogue.POLICIES:
                yield ("policies", name, "require", key), unknown("policy", key, catalogue.POLICIES)
            elif value not in catalogue.POLICIES[key]:
                yield ("policies", name, "require", key), unknown(key, value, catalogue.POLICIES[key])


def _dangling_in_rule(registry: Registry, path: KeyPath, rule: Rule) -> Iterator[tuple[KeyPath, str]]:
    for i, name in enumerate(rule.when.skus or ()):
        try:
            registry.sku(name)
        except InputError as error:
            yield (*path, "when", "skus", i), str(error)
    operations = {case.operation for case in catalogue.cases().values()} | {catalogue.USER_PREFIX[:-1]}
    for i, pattern in enumerate(rule.cases):
        operation = pattern.lower().partition("/")[0]
        if "*" in pattern and "*" not in operation and operation not in operations:
            yield (*path, "cases", i), unknown("operation", operation, operations)
        elif "*" not in pattern and operation != "user" and pattern.lower() not in catalogue.cases():
            yield (*path, "cases", i), unknown("case", pattern, catalogue.cases())
