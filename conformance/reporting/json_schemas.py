"""The published JSON Schemas. Usage: python -m conformance.reporting.json_schemas FOLDER"""

import json
import sys
from pathlib import Path
from typing import Any

from conformance.core.records import Report
from conformance.skus.schema import RegistryFile

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def _as_an_overlay(node: Any) -> Any:
    """A registry file may leave out any key or remove it with null, and give a lone value for a list."""
    if not isinstance(node, dict):
        return [_as_an_overlay(each) for each in node] if isinstance(node, list) else node
    node = {
        key: value if key == "default" else _as_an_overlay(value) for key, value in node.items() if key != "required"
    }
    if "properties" in node:
        node["properties"] = {key: _or_null(value) for key, value in node["properties"].items()}
    if isinstance(node.get("additionalProperties"), dict):
        node["additionalProperties"] = _or_null(node["additionalProperties"])
    return {"anyOf": [node, node["items"]]} if node.get("type") == "array" else node


def _or_null(node: dict[str, Any]) -> dict[str, Any]:
    null = {"type": "null"}
    return node if null in node.get("anyOf", ()) else {"anyOf": [node, null]}


def published_schemas() -> dict[str, Any]:
    registry = RegistryFile.model_json_schema()
    registry["$defs"]["Scope"]["properties"]["sm_count"]["anyOf"].append({"type": "integer"})
    return {"report": _DIALECT | Report.model_json_schema(), "registry": _DIALECT | _as_an_overlay(registry)}


if __name__ == "__main__":
    for name, schema in published_schemas().items():
        (Path(sys.argv[1]) / f"{name}.schema.json").write_text(json.dumps(schema, indent=1) + "\n")
