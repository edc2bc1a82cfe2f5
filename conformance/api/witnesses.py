"""Replays a saved failure."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from conformance.api.keywords import Device, public
from conformance.core.errors import InputError
from conformance.core.records import Verdict
from conformance.engine import driver
from conformance.engine.harness import Kernel
from conformance.engine.witness import Witness
from conformance.skus import context
from conformance.skus.loading import load_registry
from conformance.triton_emulator.session import configurations_in_turn


@public()
def replay(
    witness: Witness | str | PathLike[str],
    fn: Kernel | None = None,
    *,
    device: Device = None,
    raises: bool = True,
    skus: Sequence[str | Path] | str | Path | None = None,
) -> Verdict:
    """Runs a kernel on a saved failing input several times, and judges it as the check that saved it did.

    Args:
        witness: The witness, or the path of its file.
        fn: The kernel. Without it the stored outputs are judged again, which needs no GPU.
        device: Where to run the kernel.
        raises: False returns a failing verdict instead of raising `Mismatch`.
        skus: For stored outputs, registry files whose expected failures and overrides replace those of the saved run.
    """
    __tracebackhide__ = True
    witness = witness if isinstance(witness, Witness) else Witness.load(witness)
    if fn is not None:
        if skus is not None:
            raise InputError("skus applies to stored outputs only; leave out the function, or use --sku-file in pytest")
        with configurations_in_turn():
            return driver.rerun(witness, fn, context.current(), driver.RunOptions(device=device, raises=raises))
    overlays = [skus] if isinstance(skus, str | Path) else skus
    registry = None if overlays is None else load_registry([Path(path) for path in overlays])
    return driver.judge_recorded(witness, registry, context.current(), raises)
