"""Replays a saved failure."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from conformance.core.errors import InputError
from conformance.core.records import Verdict
from conformance.engine import driver
from conformance.engine.call import Subject
from conformance.engine.witness import Witness
from conformance.skus import context
from conformance.skus.loading import load_registry


def replay(
    witness: Witness | str | PathLike[str],
    fn: Subject | None = None,
    *,
    device: object = None,
    raises: bool = True,
    skus: Sequence[str | PathLike[str]] | str | PathLike[str] | None = None,
) -> Verdict:
    """Runs `fn` on a saved failing input and judges it as the check that saved it did.

    Without `fn` it judges the stored outputs again, which needs no GPU. `skus` then names registry files to lay
    over the shipped one, whose expected failures and overrides replace those of the saved run.
    """
    __tracebackhide__ = True
    witness = witness if isinstance(witness, Witness) else Witness.load(witness)
    if fn is not None:
        if skus is not None:
            raise InputError("skus applies to stored outputs only; leave out the function, or use --sku-file in pytest")
        return driver.rerun(witness, fn, context.current(), device, raises)
    overlays = [skus] if isinstance(skus, str | PathLike) else skus
    registry = None if overlays is None else load_registry([Path(path) for path in overlays])
    return driver.judge_recorded(witness, registry, context.current(), raises)
