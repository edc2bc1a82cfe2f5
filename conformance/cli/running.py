"""`conformance run`: the main job, from any folder."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from conformance.catalogue import DEPTHS
from conformance.cli.options import SkuFiles
from conformance.core.errors import InputError, one_of
from conformance.core.resources import shipped
from conformance.plugin.workers import thread_limits, worker_count
from conformance.skus.loading import load_registry

_TIMEOUTS = {"quick": 300, "full": 1800, "exhaustive": 3600}
_GRACE_SECONDS = 10  # pytest-timeout goes first, since it prints more
_USAGE_ERROR, _INTERRUPTED = 4, 2


def run(
    pytest_arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- PYTEST ARGUMENTS]")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N, or all for one run on each GPU.")] = None,
    emulate: Annotated[
        str | None, typer.Option(metavar="SKU|all", help="Run as this GPU on the CPU, or as each in turn.")
    ] = None,
    tests: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", exists=True, help="Your own tests, to run in place of the built-in suites."),
    ] = None,
    skus: SkuFiles = None,
    require: Annotated[str | None, typer.Option(metavar="SKU", help="Fail unless the device is this SKU.")] = None,
    depth: Annotated[str, typer.Option(help="quick, full or exhaustive.")] = "quick",
    report: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the reports.")] = Path("reports"),
    timeout: Annotated[float | None, typer.Option(min=1, help="Seconds after which a case counts as hung.")] = None,
) -> None:
    """Run the built-in suites or your own tests, and write one report per device."""
    registry = load_registry(skus or ())
    if require:
        for name in require.split(","):
            registry.sku(name)
    if emulate and device:
        raise InputError("an emulated run has no device; give --emulate or --device")
    if emulate:
        names = registry.gpu_skus if emulate.lower() == "all" else [registry.sku_id(emulate)]
        targets = [[f"--sku-emulate={name}"] for name in names]
    else:
        targets = [[f"--sku-device={each}"] for each in _devices(device)] if device else [[]]

    seconds = timeout or _TIMEOUTS[one_of("depth", depth, DEPTHS)]
    devices: Sequence[str | None] = ["cpu"] if emulate else _devices(device) if device else [None]
    workers = min(worker_count("quick" if emulate else depth, each) for each in devices)
    command = [
        *(sys.executable, "-m", "pytest", *(map(str, tests) if tests else _built_in_suites())),
        *("-m", "sku", "-q", "-p", "no:cacheprovider", f"--sku-depth={one_of('depth', depth, DEPTHS)}"),
        f"--sku-report={report.resolve()}",
        *(f"--sku-file={path.resolve()}" for path in skus or ()),
        *([f"--sku-require={require}"] if require else []),
        # xdist replaces a worker that dies. The timeout kills a hung one, and faulthandler one that holds the GIL.
        *(f"--numprocesses={workers}", "--max-worker-restart=10000", f"--timeout={seconds}", "--timeout-method=thread"),
        # Slow cases lie side by side, so they are handed out one at a time.
        "--maxschedchunk=1",
        f"--sku-exit-after={seconds + _GRACE_SECONDS}",
    ]
    statuses = []
    with tempfile.TemporaryDirectory() as scratch:
        # The tests import what this process would, and leave nothing but reports in the current folder.
        environment = os.environ | {
            "PYTHONSAFEPATH": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "HYPOTHESIS_STORAGE_DIRECTORY": scratch,
            **thread_limits(workers),
        }
        for target in targets:
            statuses.append(_wait(subprocess.Popen([*command, *target, *(pytest_arguments or ())], env=environment)))
            if statuses[-1] in (_USAGE_ERROR, _INTERRUPTED):
                break
    raise typer.Exit(2 if _USAGE_ERROR in statuses else int(any(statuses)))


def _built_in_suites() -> list[str]:
    suites = shipped("suites")
    # Any other import mode puts the folder that holds this package first on the path, ahead of PYTHONPATH.
    return [str(suites), "-c", str(suites / "run.ini"), f"--confcutdir={suites}", "--import-mode=importlib"]


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """Ctrl-C reaches pytest too, and it needs a moment to close the report."""
    try:
        return process.wait()
    except KeyboardInterrupt:
        process.wait()
        return _INTERRUPTED


def _devices(device: str) -> list[str]:
    from conformance.skus.detection import cuda_devices, resolve_device

    return (cuda_devices() or ["cpu"]) if device.lower() == "all" else [resolve_device(device)]
