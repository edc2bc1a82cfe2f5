"""`conformance detect` and `probe`."""

from typing import Annotated

import typer

from conformance.cli.options import AsJson, SkuFiles, print_json
from conformance.core.errors import InputError
from conformance.reporting import terminal
from conformance.reporting.document import Grid, Listing, printable
from conformance.skus.loading import load_registry


def detect(skus: SkuFiles = None, as_json: AsJson = False) -> None:
    """List every GPU that CUDA or NVML sees, with its SKU."""
    from conformance.skus.detection import list_devices

    devices = list_devices(load_registry(skus or ()))
    if as_json:
        print_json([each.model_dump(exclude={"origin"}) | {"device": each.device or None} for each in devices])
        return
    rows = [
        (
            each.device or "none",
            f"{each.name} (MIG)" if each.mig else each.name,
            each.sku,
            each.capability or "",
            str(each.sm_count or ""),
        )
        for each in devices
    ]
    notes = list(dict.fromkeys(note for each in devices for note in (each.version_line, *each.notices)))
    if not any(each.device_type == "cuda" for each in devices):
        notes.append("A run here is on the CPU.")
    terminal.show([Grid(["torch device", "name", "SKU", "capability", "SMs"], rows), Listing("\n".join(notes))])


def probe(
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.")] = None,
    emulate: Annotated[str | None, typer.Option(metavar="SKU", help="Probe the model of this SKU instead.")] = None,
    skus: SkuFiles = None,
) -> None:
    """Measure how a GPU's tensor cores add.

    It prints a registry file, and exits 1 if the GPU differs from its entry in the registry.
    """
    from conformance.skus import context, detection
    from conformance.tools.probe_device import survey

    registry = load_registry(skus or ())
    if emulate and device:
        raise InputError("give --emulate or --device")
    environment = detection.emulated(registry, emulate) if emulate else detection.detect(registry, device)
    with context.activated(context.Context(registry, environment)):
        text, departs = survey(registry, environment)
    print(printable(text))
    raise typer.Exit(int(departs))
