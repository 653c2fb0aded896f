"""The adapter for DeepXDE.

`Model.compile` makes three closures. `outputs_losses_train` and `outputs_losses_test` go from NumPy
arrays to the network's outputs and a vector of losses, and `train_step` calls the first of them,
adds its losses up and hands the sum to the optimiser. The adapter puts a compiled function into
`train_step`'s closure, so that optimisers, schedules and mixed precision stay DeepXDE's own.
"""

import copy
import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn

from jetfold._api.jit import jit
from jetfold._api.trainers.insides import names_used_by, unknown_release
from jetfold._caches.programs import traced
from jetfold._errors import UnsupportedError, unsupported

Data = np.ndarray | Tensor | tuple["Data", ...] | None
Losses = Callable[[Data, Data, Data], tuple[object, Tensor]]
"""`(inputs, targets, auxiliary_vars)` gives the outputs and the losses."""

_READ_OWN_ROWS = {"DirichletBC", "NeumannBC", "RobinBC", "PeriodicBC", "PointSetBC", "IC"}
_SETTLING = 50
"""Making a recording fit for replay costs about so many plain ones. So new boundary points, which
need a new recording, must last this many steps first."""


class Problem(Protocol):
    bcs: list[object]
    train_x: np.ndarray
    train_x_bc: np.ndarray
    losses_train: Callable[..., list[Tensor]]
    losses_test: Callable[..., list[Tensor]]


class Model(Protocol):
    data: Problem
    net: nn.Module
    outputs_losses_train: Losses
    outputs_losses_test: Losses
    train_step: Callable[[Data, Data, Data], None] | None
    _compile_pytorch: Callable[..., None]


def adapt(model: Model) -> None:
    backend = importlib.import_module("deepxde.backend").backend_name
    if backend != "pytorch":
        remedy = "Set DDE_BACKEND=pytorch in the environment before DeepXDE is imported."
        raise unsupported(f"accelerate for DeepXDE on {backend}", remedy)
    if "_compile_pytorch" not in names_used_by(_library_compile(model)):
        raise _unknown("`compile` does not call `_compile_pytorch`")
    if getattr(model._compile_pytorch, "__func__", None) is _compile_and_install:
        return
    if model.train_step is not None:
        _install(model)
    model._compile_pytorch = types.MethodType(_compile_and_install, model)


def _library_compile(model: Model) -> Callable[..., object]:
    library = next(cls for cls in type(model).__mro__ if cls.__module__ == "deepxde.model")
    return cast("Callable[..., object]", inspect.unwrap(vars(library)["compile"]))


def _unknown(difference: str) -> UnsupportedError:
    return unknown_release("DeepXDE", "1.15", difference)


def _compile_and_install(model: Model, /, *args: object, **kwargs: object) -> None:
    type(model)._compile_pytorch(model, *args, **kwargs)
    _install(model)


# A bound method is pickled by its name, so the model then comes back with DeepXDE's own.
_compile_and_install.__name__ = "_compile_pytorch"


def _install(model: Model) -> None:
    step, losses = model.train_step, getattr(model, "outputs_losses_train", None)
    cells = [x for x in getattr(step, "__closure__", None) or () if x.cell_contents is losses]
    if step is None or losses is None or not cells:
        raise _unknown("`train_step` does not hold `outputs_losses_train` in its closure")
    if len(inspect.signature(losses).parameters) != 3:
        raise _unknown("`outputs_losses_train` does not take three arguments")
    # DeepXDE's own steps only add the losses up. With that sum inside, its gradient comes from the
    # same pass. A subclass's step may weigh them, and so gets them all.
    adds_up = step.__module__.startswith("deepxde.") and "sum" in names_used_by(step)
    cells[0].cell_contents = _Training(model, losses, adds_up)
    model.outputs_losses_train = _for_reports(model, losses, training=True)
    model.outputs_losses_test = _for_reports(model, model.outputs_losses_test, training=False)


def _on_steady_data(model: Model, losses: Losses, training: bool) -> tuple[Losses, object]:
    """The same losses, and the array whose replacement makes `jit` record them again.

    Boundary conditions get all the points as a NumPy array, `data.train_x`, which `jit` must
    guard. Most kinds read only their own rows. Those come first, and are also `data.train_x_bc`,
    which usually outlasts a resampling. So they get that array, on a copy of `data`.
    """
    data = model.data
    points = getattr(data, "train_x", None)
    if not (
        _is_library(data, {"PDE", "TimePDE"})
        and all(_is_library(condition, _READ_OWN_ROWS) for condition in data.bcs)
        and np.array_equal(data.train_x[: len(data.train_x_bc)], data.train_x_bc)
        and (general := _closed_over(losses).get("outputs_losses")) is not None
    ):
        return losses, points
    steady = copy.copy(data)
    steady.train_x = data.train_x_bc
    terms = steady.losses_train if training else steady.losses_test
    return functools.partial(general, training, losses_fn=terms), steady.train_x


def _is_library(item: object, names: set[str]) -> bool:
    return type(item).__module__.startswith("deepxde.") and type(item).__name__ in names


def _closed_over(function: Losses) -> dict[str, Callable[..., tuple[object, Tensor]]]:
    if function.__module__ != "deepxde.model":
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _derivative_caches() -> list[tuple[object, str]]:
    """Each global object in which DeepXDE keeps derivatives, and the name of its table."""
    reverse, forward = (
        importlib.import_module(f"deepxde.gradients.gradients_{mode}")
        for mode in ("reverse", "forward")
    )
    try:
        caches = [(x.jacobian._Jacobians, "Js") for x in (reverse, forward)]
        caches.append((reverse.hessian._Hessians, "Hs"))
        if all(type(getattr(cache, name)) is dict for cache, name in caches):
            return caches
    except AttributeError:
        pass
    raise _unknown("it keeps its derivatives elsewhere")


class _Training:
    """The losses as `train_step` gets them."""

    def __init__(self, model: Model, losses: Losses, adds_up: bool) -> None:
        self.model, self.losses = model, losses
        step = functools.partial(_step, _derivative_caches(), adds_up)
        self.replayed, self.recorded = jit(step), jit(step, retrace=True)
        self.points: object = None
        self.age = _SETTLING

    def __call__(self, inputs: Data, targets: Data, auxiliary: Data) -> tuple[object, Tensor]:
        if not self.model.net.training:  # after a report. Changed inside, it costs a recording.
            self.model.net.train()
        losses, points = _on_steady_data(self.model, self.losses, training=True)
        self.age = self.age + 1 if self.points is None or self.points is points else 0
        self.points = points
        step = self.recorded if self.age < _SETTLING else self.replayed
        result: tuple[object, Tensor] = step(losses, *map(_tensors, (inputs, targets, auxiliary)))
        return result


def _step(
    caches: list[tuple[object, str]], adds_up: bool, losses: Losses, inputs: Data, *rest: Data
) -> tuple[object, Tensor]:
    tables = [getattr(cache, name) for cache, name in caches]
    outputs, terms = losses(_own(inputs), *rest)
    # DeepXDE empties each cache by giving it a new table. To `jit` that is a change, after which it
    # would record every step. So the old table is emptied and put back.
    for (cache, name), table in zip(caches, tables, strict=True):
        if not getattr(cache, name):
            table.clear()
            setattr(cache, name, table)
    return (None, terms.sum()) if adds_up else (outputs, terms)


def _for_reports(model: Model, losses: Losses, training: bool) -> Losses:
    """Reports are rare, so compiling would not pay. Their plan keeps memory as low as training."""

    def for_reports(inputs: Data, targets: Data, auxiliary: Data) -> tuple[object, Tensor]:
        steady, _ = _on_steady_data(model, losses, training)
        points, *rest = map(_tensors, (inputs, targets, auxiliary))
        result: tuple[object, Tensor] = traced(lambda _: steady(_own(points), *rest))
        return result

    return for_reports


def _tensors(data: Data) -> Data:
    if isinstance(data, tuple):
        return tuple(map(_tensors, data))
    return torch.as_tensor(data) if isinstance(data, np.ndarray) else data


def _own(points: Data) -> Data:
    """DeepXDE makes its points require gradients. Made inside, they get none in `backward`."""
    if isinstance(points, tuple):
        return tuple(map(_own, points))
    return points.detach() if isinstance(points, Tensor) and not points.requires_grad else points
