"""Reads Triton's IR from MLIR's generic form, in which every operation is written alike and lists all its types."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from conformance.triton_emulator.values import Type, Unknown

_OPERATION = re.compile(r'(?:(%[^"]*) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_TYPE = re.compile(r"((?:\d+x)*)((?:!tt\.ptr<)*)(?:[su](?=i))?(f\dE\w+|bf16|[fi]\d+)")
_IN_A_LOCATION = re.compile(r'"([^"]*)":(\d+):(\d+)|(#loc\d*)')


@dataclass(frozen=True)
class Place:
    """A place in a Python file."""

    file: str
    line: int
    column: int = 0

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(eq=False)
class Block:
    arguments: list[str]
    operations: list["Operation"] = field(default_factory=list)


# Blocks by their labels. The first is the entry.
Region = dict[str, Block]


@dataclass(eq=False)
class Operation:
    """`calls` has the place of the operation, and then those of the calls that led there."""

    name: str
    results: list[str]
    operands: list[str]
    successors: list[str]
    attributes: str = ""
    signature: str = ""
    calls: tuple[Place, ...] = ()
    regions: list[Region] = field(default_factory=list)
    # These are set when the kernel is prepared: what carries it out, and the values that nothing needs afterwards.
    step: Callable[..., Any] | None = None
    last_uses: tuple[str, ...] = ()

    @property
    def place(self) -> Place:
        """The innermost one in the user's code, and not in Triton's own library."""
        own = (place for place in self.calls if Path(place.file).parent.parts[-2:] != ("triton", "language"))
        return next(own, self.calls[0] if self.calls else Place("an unknown file", 0))

    @cached_property
    def operand_types(self) -> list[Type]:
        return types_in(self.signature.rpartition(" -> ")[0])

    @cached_property
    def result_types(self) -> list[Type]:
        return types_in(self.signature.rpartition(" -> ")[2])

    @property
    def result_type(self) -> Type:
        return self.result_types[0]

    def attribute(self, name: str) -> str:
        """Its text, without its type. Empty if there is none."""
        found = re.search(rf'\b{name} = (@?"[^"]*"|array<[^>]*>|[^ ,}}]+)', self.attributes)
        return found[1] if found else ""

    def integer(self, name: str, default: int = 0) -> int:
        return int(self.attribute(name) or default)

    def integers(self, name: str) -> list[int]:
        return list(map(int, re.findall(r"\d+", self.attribute(name).partition(":")[2])))

    def text(self, name: str) -> str:
        return _unescaped(self.attribute(name).removeprefix("@").strip('"'))

    @property
    def blocks(self) -> list[Block]:
        return [block for region in self.regions for block in region.values()]

    def nested(self) -> Iterator["Operation"]:
        for block in self.blocks:
            for operation in block.operations:
                yield operation
                yield from operation.nested()

    @cached_property
    def captured(self) -> frozenset[str]:
        """The values from outside that its regions use."""
        inner = [operation for block in self.blocks for operation in block.operations]
        used = {name for operation in inner for name in (*operation.operands, *operation.captured)}
        used -= {name for operation in inner for name in operation.results}
        return frozenset(used - {name for block in self.blocks for name in block.arguments})


def entry_of(region: Region) -> Block:
    return next(iter(region.values()))


def _unescaped(text: str) -> str:
    """MLIR writes a byte as a backslash and two hexadecimal digits."""
    return unquote(text.replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%"))


@lru_cache(4096)
def types_in(text: str) -> list[Type]:
    """Those of a list such as `(i32, tensor<8x!tt.ptr<f32>>)`."""
    text, depth, items = text.removeprefix("(").removesuffix(")"), 0, [""]
    for piece in text.split(", "):
        items[-1] += piece + " "
        depth += piece.count("<") - piece.count(">")
        if not depth:
            items.append("")
    return [_type_of(item) for item in items if item.strip()]


def _type_of(text: str) -> Type:
    if (found := _TYPE.search(text)) is None:
        raise Unknown(f"the type {text.strip()}")
    lengths, pointers, element = found.groups()
    shape = tuple(map(int, lengths.split("x")[:-1]))
    return Type(shape, "i64" if pointers.count("<") > 1 else element, bool(pointers) or "tensordesc" in text)


def _result_names(text: str) -> list[str]:
    """`%a:2` stands for `%a#0` and `%a#1`."""
    names = []
    for name, count in re.findall(r"(%[^,:]+)(?::(\d+))?", text):
        names += [f"{name}#{number}" for number in range(int(count))] if count else [name]
    return names


class _Reader:
    def __init__(self, text: str) -> None:
        self._aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))
        self._calls = cache(self._calls_in)
        self.module = Operation("", [], [], [], regions=[{}])
        self._open = [self.module]

    def _calls_in(self, location: str) -> tuple[Place, ...]:
        places: list[Place] = []
        for file, line, column, alias in _IN_A_LOCATION.findall(location):
            places += self._calls(self._aliases[alias]) if alias else [Place(_unescaped(file), int(line), int(column))]
        return tuple(places)

    def _finish(self, operation: Operation, ending: str) -> None:
        ending, _, location = ending.rpartition(" loc(") if " loc(" in ending else (ending, "", "")
        attributes, _, signature = ending.rpartition(" : (")
        operation.attributes += attributes
        operation.signature, operation.calls = f"({signature}", self._calls(location)

    def take(self, line: str) -> None:
        region = self._open[-1].regions[-1]
        if line.startswith("^"):
            region[re.split(r"[(:]", line)[0]] = Block(re.findall(r"(?:\(|, )(%[^:\s]+): ", line))
        elif line == "}, {":
            self._open[-1].regions.append({})
        elif line.startswith("})"):
            self._finish(self._open.pop(), line[2:])
        elif found := _OPERATION.fullmatch(line):
            results, name, operands, successors, rest = found.groups("")
            operation = Operation(name, _result_names(results), re.findall(r"%[^,]+", operands), successors.split(", "))
            if not region:
                region["^entry"] = Block([])
            next(reversed(region.values())).operations.append(operation)
            if rest.endswith("({"):
                operation.attributes, operation.regions = rest, [{}]
                self._open.append(operation)
            else:
                self._finish(operation, rest)


def read(text: str) -> list[Operation]:
    """The functions of a module."""
    reader = _Reader(text)
    for line in text.splitlines():
        reader.take(line.strip())
    return [operation for operation in reader.module.nested() if operation.name == "tt.func"]
