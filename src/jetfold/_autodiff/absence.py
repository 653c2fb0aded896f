"""Zeros that stand for a gradient which PyTorch would give as `None`.

The results of a user's rule are planned before it runs, so each must be a tensor. But the next
custom `backward` may rely on `None`, to skip a formula that would turn a zero into NaN. So such
zeros carry a mark: on the tensor while Python holds it, and on its storage while the program does,
since the program takes views of its values.
"""

from torch import Tensor


def absent(zeros: Tensor) -> Tensor:
    """Mark a tensor that nobody else refers to."""
    vars(zeros)["absent"] = True
    return zeros


def is_absent(tensor: Tensor) -> bool:
    return "absent" in vars(tensor)


def store(value: Tensor, result: Tensor) -> None:
    """Copy a call's value into the program's memory."""
    result.copy_(value)
    if is_absent(value):
        vars(result.untyped_storage())["absent"] = True


def load(x: Tensor) -> Tensor:
    """A value of the program, for a call. Its memory may have been used again since the mark."""
    marked = "absent" in vars(x.untyped_storage()) and not (x.is_meta or x.any())
    return absent(x.detach()) if marked else x
