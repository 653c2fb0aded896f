"""The meaning of ATen operations, family by family. Importing a module registers its rules."""

import functools
import importlib
import pkgutil


@functools.cache
def load() -> None:
    """Register every family. The first trace does this, so that `import jetfold` stays quick."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
