"""Finds `skus.yaml` and `suites/`: inside the package in a wheel, beside it in a clone."""

from pathlib import Path


def shipped(name: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).exists() else package.parent / name


def is_installed() -> bool:
    """In a clone, `skus.yaml` is the user's own file."""
    return shipped("skus.yaml").parent == Path(__file__).resolve().parents[1]
