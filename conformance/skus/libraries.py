"""The versions of the libraries that Python would import, found without importing them."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

# For each name in a report: the module, and the distributions that can provide it.
_LIBRARIES = {
    "torchao": ("torchao", ("torchao",)),
    "fbgemm": ("fbgemm_gpu", ("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-nightly")),
    "triton": ("triton", ("triton", "pytorch-triton")),
    "conformance": ("conformance", ("fp8-conformance",)),
}


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    notice: str = ""


def installed_libraries() -> Iterator[Library]:
    for name, (module, providers) in _LIBRARIES.items():
        candidates = [each for provider in providers for each in metadata.distributions(name=provider)]
        spec = find_spec(module) if candidates else None
        if spec is None or spec.origin is None:
            continue
        origin = Path(spec.origin).resolve()
        if owner := next((each for each in candidates if _provides(each, module, origin)), None):
            yield Library(name, owner.version)
            continue
        # A checkout that shadows the installed copy. "+git" makes expected failures lenient, as for a nightly.
        guess = candidates[0].version.partition("+")[0]
        notice = f"{module} is imported from {origin.parent}, which has no version; assuming {guess}, as installed"
        yield Library(name, f"{guess}+git", notice)


def _provides(distribution: metadata.Distribution, module: str, origin: Path) -> bool:
    if Path(str(distribution.locate_file(module))).resolve() == origin.parent:
        return True
    link = json.loads(distribution.read_text("direct_url.json") or "{}")
    if link.get("dir_info", {}).get("editable", False):
        return origin.as_uri().startswith(link["url"].rstrip("/") + "/")
    # tox installs an editable build as a plain wheel, so only its .pth file tells where the source is.
    pointers = [each for each in distribution.files or () if each.suffix == ".pth"]
    folders = [line for each in pointers for line in each.read_text().splitlines()]
    return str(origin.parents[1]) in map(os.path.realpath, folders)
