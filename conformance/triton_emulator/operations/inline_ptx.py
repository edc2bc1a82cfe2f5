"""Inline PTX: moves the elements of tiles into registers, and out of them again."""

from itertools import count

import numpy as np

from conformance.reference.compiled import Array
from conformance.triton_emulator import ptx
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.ir import Operation
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import Type, spread, unsigned

_REGISTER_BYTES = 4


def _register_of(kind: Type, pack: int) -> np.dtype[np.unsignedinteger]:
    """Elements of fewer than 32 bits share a register with others of their pack."""
    size = kind.dtype.itemsize
    return np.dtype(f"u{max(size, min(size * pack, _REGISTER_BYTES))}")


def _inline(operation: Operation, target: Target) -> Step:
    run_ptx, pack = ptx.program(operation.text("asm_string")), operation.integer("packed_element", 1)
    shape, size = operation.result_type.shape, operation.result_type.size
    # The operands are numbered in order, the results first.
    numbers = count()
    names = [
        [f"${next(numbers)}" for _ in range(kind.dtype.itemsize * pack // _register_of(kind, pack).itemsize)]
        for kind in (*operation.result_types, *operation.operand_types)
    ]
    of_results, of_operands = names[: len(operation.results)], names[len(operation.results) :]

    def run(frame: Frame, *operands: Array) -> list[Array]:
        programs, packs = max(map(len, operands), default=1), -(-size // pack)
        registers: ptx.Registers = {}
        for x, kind, own in zip(operands, operation.operand_types, of_operands, strict=True):
            elements = np.zeros((programs, packs * pack), kind.word)
            elements[:, :size] = unsigned(spread(x, shape)).reshape(len(x), size)
            words = elements.view(_register_of(kind, pack)).reshape(programs * packs, len(own))
            registers.update(zip(own, words.T.astype(np.uint64), strict=True))
        run_ptx(registers)
        results = []
        for kind, own in zip(operation.result_types, of_results, strict=True):
            words = np.zeros((programs * packs, len(own)), _register_of(kind, pack))
            for column, name in enumerate(own):
                words[:, column] = registers.get(name, 0)
            results.append(words.view(kind.dtype).reshape(programs, -1)[:, :size].reshape(programs, *shape))
        return results

    return run


BUILDERS: dict[str, Builder] = {"tt.elementwise_inline_asm": _inline}
