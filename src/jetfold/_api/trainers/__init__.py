"""`accelerate`, and one adapter for each library that it knows. None of them is a dependency."""

import importlib
from typing import TypeVar

Trainer = TypeVar("Trainer")

_ADAPTERS = {
    ("deepxde.model", "Model"): "deepxde",
    ("neurodiffeq.solvers", "BaseSolver"): "neurodiffeq",
}


def accelerate(trainer: Trainer) -> Trainer:
    """Put a DeepXDE `Model` or a neurodiffeq solver on compiled losses, in place, and return it.

    Its losses, gradients and methods stay as they are. A DeepXDE model may be compiled before or
    after, and again later.
    """
    for cls in type(trainer).__mro__:
        if (name := _ADAPTERS.get((cls.__module__, cls.__name__))) is not None:
            importlib.import_module(f"{__name__}.{name}").adapt(trainer)
            return trainer
    raise TypeError(
        "accelerate takes a deepxde.Model or a solver from neurodiffeq.solvers, but got "
        f"{type(trainer).__module__}.{type(trainer).__qualname__}. With any other trainer, put "
        "jetfold.jit on the function that goes from the points to the loss."
    )
