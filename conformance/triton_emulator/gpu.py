"""The GPU that is emulated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from conformance.core.errors import InputError
from conformance.skus.registry import Registry
from conformance.skus.schema import Arithmetic, Board


@dataclass(frozen=True)
class Gpu:
    sku: str
    board: Board
    adders: Mapping[str, Arithmetic] = field(hash=False)

    @staticmethod
    def named(registry: Registry, name: object) -> "Gpu":
        sku, board = registry.sku(name), registry.board(name)
        if board is None:
            raise InputError(f"the SKU {sku} has no `boards` in the registry, so it cannot run Triton kernels")
        return Gpu(sku.id, board, sku.arithmetic)

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = map(int, self.board.capability.split("."))
        return major, minor
