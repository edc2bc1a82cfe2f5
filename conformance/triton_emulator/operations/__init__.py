"""What each operation of the IR does. Each module has a table, from an operation's name to what builds its step."""

from conformance.triton_emulator.operations import (
    accesses,
    arithmetic,
    control,
    descriptors,
    dots,
    inline_ptx,
    libdevice,
    reductions,
    tiles,
)
from conformance.triton_emulator.target import Builder

BUILDERS: dict[str, Builder] = {
    name: builder
    for module in (accesses, arithmetic, control, descriptors, dots, inline_ptx, libdevice, reductions, tiles)
    for name, builder in module.BUILDERS.items()
}
