"""The meaning of ATen operations, family by family. Importing a module registers its rules."""

import functools
import importlib
import pkgutil


@functools.cache
def load() -> None:
    """Register every family. The first trace does this, so that `import jetfold` stays quick."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
