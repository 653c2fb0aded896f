"""The check that the installed PyTorch has the private names that jetfold uses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

C: Any = torch._C
"""PyTorch's extension module. Its stubs leave out many of the private names."""


@contextlib.contextmanager
def required() -> Iterator[None]:
    """Each module looks its private names up in this context, so a lack shows at import."""
    try:
        yield
    except (ImportError, AttributeError, KeyError) as error:
        raise ImportError(
            f"jetfold needs a private hook that PyTorch {torch.__version__} lacks ({error}). "
            "Install one of the PyTorch releases that jetfold's README lists."
        ) from error
