"""Reads a registry file into plain data, remembering the line of every key and item."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from conformance.core.errors import InputError
from conformance.skus.schema import RULE_SECTIONS

MAX_BYTES = 256 * 1024
MAX_NODES = 50_000
MAX_DEPTH = 32

KeyPath = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Place:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class Source:
    data: dict[str, Any]
    places: dict[KeyPath, Place]
    scalars: dict[KeyPath, str]  # as typed, since 2.10 reads as 2.1

    def place(self, *path: str | int) -> Place:
        """The place of `path`, or of its nearest ancestor that is written down."""
        while path not in self.places:
            path = path[:-1]
        return self.places[path]

    def error(self, path: KeyPath, message: str) -> InputError:
        return InputError(f"{self.place(*path)}: {message}")


def read_source(path: Path) -> Source:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path}: a registry file may be at most {MAX_BYTES // 1024} KiB")
        return _Builder(str(path), yaml.SafeLoader(raw)).build()
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{path}:{mark.line + 1 if mark else 1}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = raw[: error.position].count(b"\n") + 1
        raise InputError(f"{path}:{line}: not UTF-8 or UTF-16 text: {error.reason}") from None
    except (OverflowError, ValueError):
        raise InputError(f"{path}: not valid YAML: an escape stands for no character") from None
    except RecursionError:
        raise InputError(f"{path}: nested more than {MAX_DEPTH} deep") from None


class _Builder:
    def __init__(self, file: str, loader: yaml.SafeLoader) -> None:
        self.file, self.loader, self.nodes = file, loader, 0
        self.source = Source({}, {(): Place(file, 1)}, {})

    def build(self) -> Source:
        root = self.loader.get_single_node()
        data = None if root is None else self._value(root, (), 0)
        if not isinstance(data, dict | None):
            raise self.source.error((), "a registry file is a mapping with keys such as `expected_failures`")
        self.source.data = data or {}
        return self.source

    def _value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise self.source.error(path, f"more than {MAX_NODES:,} values once aliases are expanded")
        if depth > MAX_DEPTH:
            raise self.source.error(path, f"nested more than {MAX_DEPTH} deep, or an alias contains itself")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._child(item, item, (*path, i), depth) for i, item in enumerate(node.value)]
        self.source.scalars[path] = node.value
        try:
            # Dates stay text, so that the schema reports a bad one with its line.
            return node.value if node.tag == _TAG + "timestamp" else self.loader.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise self.source.error(path, f"cannot read {node.value[:40]!r}; put it in quotes") from None

    def _child(self, marker: yaml.Node, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self.source.places[path] = Place(self.file, marker.start_mark.line + 1)
        return self._value(node, path, depth + 1)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                for base in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(inherited := self._value(base, path, depth + 1), dict):
                        raise self.source.error(path, "`<<` merges mappings only")
                    result |= inherited
        lines: dict[str, int] = {}
        for key, value in node.value if path else _joined_sections(node):
            if not isinstance(key, yaml.ScalarNode):
                raise self.source.error(path, "a key must be a plain word")
            name, line = key.value.strip(), key.start_mark.line + 1
            name = name.lower() if path == ("skus",) else name
            if name in lines:
                raise InputError(f"{self.file}:{line}: duplicate key {name!r}, first on line {lines[name]}")
            lines[name] = line
            if key.tag != _TAG + "merge":
                result[name] = self._child(key, value, (*path, name), depth)
        return result


def _joined_sections(root: yaml.MappingNode) -> list[tuple[yaml.Node, yaml.Node]]:
    """Each suggested entry comes under its section's heading, so a file of pasted ones has that heading repeated."""
    sections: dict[str, yaml.MappingNode] = {}
    pairs = []
    for key, value in root.value:
        if key.value in RULE_SECTIONS and isinstance(value, yaml.MappingNode):
            if key.value in sections:
                sections[key.value].value += value.value
                continue
            value = sections[key.value] = yaml.MappingNode(value.tag, list(value.value))
        pairs.append((key, value))
    return pairs
