"""A compiled kernel, made ready to run: each operation has its step, and what the detectors need is known."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.triton_emulator import ir
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.gpu import Gpu
from conformance.triton_emulator.ir import Block, Operation, Region, entry_of
from conformance.triton_emulator.operations import BUILDERS, accesses, control, dots
from conformance.triton_emulator.target import Target
from conformance.triton_emulator.values import Type, Unknown

_WRITES = ("tt.store", "tt.descriptor_store", "tt.descriptor_scatter", "tt.call")


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    functions: dict[str, Operation]
    body: Block
    parameters: list[Type]
    # For each parameter that it may store through, by its number, the bytes of the smallest element that it stores.
    stored: dict[int, int]
    # The elements of its largest tile, and the bytes of the largest that holds no pointers.
    largest_tile: int
    most_bytes: int
    # Whether its programs tell each other of their progress, and whether they also wait for that.
    synchronises: bool
    waits: bool
    # Whether it has an operation for which the compiler may set aside several tiles of shared memory.
    buffers_tiles: bool
    # What it was made from: its Triton IR, and for each format the numbers in its source that were rounded to it.
    text: str
    literals: Mapping[str, frozenset[float]]
    target: Target

    @staticmethod
    def of(text: str, for_the_gpu: Callable[[], str], gpu: Gpu, literals: Mapping[str, frozenset[float]]) -> "Program":
        """The IR for the GPU takes longer to make, and is asked for only if there is a dot."""
        functions = ir.read(text)
        operations = [operation for function in functions for operation in function.nested()]
        has_dots = any(operation.name in dots.INSTRUCTIONS for operation in operations)
        lowered = [each for function in ir.read(for_the_gpu()) for each in function.nested()] if has_dots else []
        used = frozenset(name for operation in operations for name in operation.operands)
        target = Target(gpu, {each.calls: each for each in lowered if each.name in dots.INSTRUCTIONS}, used)
        return Program.prepared(functions, target, text, literals)

    @staticmethod
    def prepared(
        functions: list[Operation], target: Target, text: str, literals: Mapping[str, frozenset[float]]
    ) -> "Program":
        operations = [operation for function in functions for operation in function.nested()]
        has_dots = any(operation.name in dots.INSTRUCTIONS for operation in operations)
        for function in functions:
            _prepare(function.regions[0], target)
        main = next(function for function in functions if function.text("sym_visibility") != "private")
        body, kinds = entry_of(main.regions[0]), [kind for each in operations for kind in each.result_types]
        return Program(
            name=main.text("sym_name"),
            functions={function.text("sym_name"): function for function in functions},
            body=body,
            parameters=ir.types_in(main.attributes.partition("function_type = ")[2].partition(" -> ")[0]),
            stored=_stored_through(body.arguments, list(main.nested())),
            largest_tile=max((kind.size for kind in kinds), default=1),
            most_bytes=max((kind.size * kind.dtype.itemsize for kind in kinds if not kind.is_address), default=0),
            synchronises=any(accesses.synchronises(operation, target.used) for operation in operations),
            waits=any(map(control.waits_for_others, operations)),
            buffers_tiles=has_dots or "tensordesc" in text or "tt.num_stages" in text,
            text=text,
            literals=literals,
            target=target,
        )


def _step(operation: Operation, region: Region, target: Target) -> Step:
    """What cannot be emulated stops only a launch that reaches it."""
    try:
        if operation.name in ("cf.br", "cf.cond_br"):
            return control.jump(operation, region)
        if operation.name not in BUILDERS:
            raise Unknown(f"the operation {operation.name}")
        return BUILDERS[operation.name](operation, target)
    except Unknown as unknown:
        what = str(unknown)

    def refuse(frame: Frame, *operands: Any) -> None:
        raise Unknown(what)

    return refuse


def _prepare(region: Region, target: Target) -> None:
    """Each value is dropped after its last use, so that the next one gets memory that is still in the cache."""
    reads = {
        label: {name for operation in block.operations for name in (*operation.operands, *operation.captured)}
        for label, block in region.items()
    }
    for label, block in region.items():
        own = {name for operation in block.operations for name in operation.results}
        own -= {name for other, names in reads.items() if other != label for name in names}
        for operation in reversed(block.operations):
            for inner in operation.regions:
                _prepare(inner, target)
            operation.step = _step(operation, region, target)
            operation.last_uses = tuple(own & {*operation.operands, *operation.captured})
            own -= {*operation.last_uses}


def _stored_through(parameters: Sequence[str], operations: Sequence[Operation]) -> dict[int, int]:
    sources: dict[str, set[str]] = defaultdict(set)
    for operation in operations:
        ends = [block.operations[-1] for block in operation.blocks]
        pointers = {name for each in (operation, *ends) for name in _pointers_of(each)}
        for name in (*operation.results, *(name for block in operation.blocks for name in block.arguments)):
            sources[name] |= pointers
    stored: dict[int, int] = {}
    for operation in operations:
        for name, kind in _pointers_of(operation).items() if operation.name in _WRITES else ():
            reached = {name}
            while more := {source for each in reached for source in sources[each]} - reached:
                reached |= more
            for number in (number for number, parameter in enumerate(parameters) if parameter in reached):
                stored[number] = min(stored.get(number, kind.element_bytes), kind.element_bytes)
    return stored


def _pointers_of(operation: Operation) -> dict[str, Type]:
    pairs = zip(operation.operands, operation.operand_types, strict=True)
    return {name: kind for name, kind in pairs if kind.is_address}
