"""Runs our own Triton kernels on a GPU and emulated as that GPU, and compares their bits and verdicts.

Usage: python -m scripts.triton_kernels FOLDER. It saves a recording of each kernel there, to be committed.
It exits 1 if a verdict differs, or the bits of a kernel whose every step the emulator models.
"""

import sys
from pathlib import Path

import torch

from conformance.core.records import Environment
from conformance.skus.detection import detect
from conformance.skus.loading import shipped_registry
from tests.kernels.recorded import COMPARED, against_the_emulator, record


def compare(name: str, machine: Environment, folder: Path) -> bool:
    recording = record(name, machine.sku, machine.device)
    path = folder / f"{machine.sku}-{name}.pt"
    # The GPU's result is kept even if the emulator then fails.
    torch.save(recording, path)
    unequal, is_same_verdict = against_the_emulator(recording)
    torch.save(recording | {"unequal": unequal}, path)
    verdict = "the same" if is_same_verdict else "ANOTHER"
    print(f"{name}: {unequal} of {recording['result'].numel()} outputs differ, with {verdict} verdict. Commit {path}.")
    return is_same_verdict and not (unequal and COMPARED[name].is_exact)


def main(folder: Path) -> bool:
    if not torch.cuda.is_available():
        print("There is no GPU to compare with.")
        return False
    folder.mkdir(parents=True, exist_ok=True)
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    machine = detect(shipped_registry())
    agreed = [compare(name, machine, folder) for name in COMPARED if has_fp8 or "fp8" not in name]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
