"""One folder for each operation. Importing this defines every kind of check, so that any witness can be read."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
