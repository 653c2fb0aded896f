"""The adapter for neurodiffeq.

For each batch, a solver's `_run_epoch` calls `compute_func_val`, the metrics, `diff_eqs`, `loss_fn`
and `additional_loss` in turn. They differentiate each other's results, so they have to be one
compiled function. The adapter runs the library's own loop on a stand-in for the solver, which
answers all of those calls from that function's results.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from jetfold._api.jit import jit
from jetfold._api.trainers.insides import names_used_by, unknown_release

Term = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], Tensor]
"""`(residuals, functions, coordinates)` gives a part of the loss."""

_STEPS = {"compute_func_val", "metrics_fn", "diff_eqs", "cat", "loss_fn", "additional_loss"}


class Solver(Protocol):
    nets: Sequence[object]
    conditions: Sequence[object]
    metrics_fn: Mapping[str, Callable[..., object]]
    compute_func_val: Callable[..., Tensor]
    diff_eqs: Callable[..., list[Tensor]]
    loss_fn: Term
    additional_loss: Term
    _run_epoch: Callable[..., None]


def adapt(solver: Solver) -> None:
    if isinstance(getattr(solver, "_run_epoch", None), _Epochs):
        return
    loop = getattr(type(solver), "_run_epoch", None)
    if loop is None or loop.__module__ != "neurodiffeq.solvers":
        raise unknown_release("neurodiffeq", "0.7", "its `_run_epoch` is not the library's")
    if missing := sorted(_STEPS - names_used_by(loop)):
        raise unknown_release("neurodiffeq", "0.7", f"`_run_epoch` does not use `{missing[0]}`")
    solver._run_epoch = _Epochs(solver)


class _Results(NamedTuple):
    loss: Tensor
    metrics: dict[str, object]


def _evaluate(solver: Solver, batch: list[Tensor], training: bool) -> _Results:
    pairs = zip(solver.nets, solver.conditions, strict=False)
    functions = [solver.compute_func_val(net, condition, *batch) for net, condition in pairs]
    metrics = {name: _detached(f(*functions, *batch)) for name, f in solver.metrics_fn.items()}
    residuals = torch.cat(solver.diff_eqs(*functions, *batch), dim=1)
    loss = solver.loss_fn(residuals, functions, batch)
    loss = loss + solver.additional_loss(residuals, functions, batch)
    return _Results(loss if training else loss.detach(), metrics)


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) else value


class _Epochs:
    """Takes the place of one solver's `_run_epoch`."""

    def __init__(self, solver: Solver) -> None:
        self.solver, self.evaluate = solver, jit(functools.partial(_evaluate, solver))

    def __call__(self, key: str) -> None:
        evaluate = lambda batch: self.evaluate(batch, key == "train")
        type(self.solver)._run_epoch(_StandIn(self.solver, evaluate), key)

    def __deepcopy__(self, memo: dict[int, object]) -> _Epochs:
        return _Epochs(copy.deepcopy(self.solver, memo))

    def __reduce__(self) -> tuple[object, ...]:
        """A saved solver holds the library's own loop, so that it loads without jetfold."""
        return functools.partial, (type(self.solver)._run_epoch, self.solver)


class _StandIn:
    """A solver for one epoch. Whatever it does not define, it reads and writes on the real one."""

    _solver: Solver
    _evaluate: Callable[[list[Tensor]], _Results]
    _batch_results: list[Callable[[], _Results]]

    def __init__(self, solver: Solver, evaluate: Callable[[list[Tensor]], _Results]) -> None:
        vars(self).update(_solver=solver, _evaluate=evaluate, _batch_results=[])

    def __getattr__(self, name: str) -> object:
        return getattr(self._solver, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._solver, name, value)

    def compute_func_val(self, net: object, condition: object, *batch: Tensor) -> None:
        """Each evaluation starts here, once for each network. The work waits for its first use."""
        self._batch_results[:] = [functools.cache(lambda: self._evaluate(list(batch)))]

    @property
    def metrics_fn(self) -> dict[str, Callable[..., object]]:
        read = lambda name, *_: self._batch_results[0]().metrics[name]
        return {name: functools.partial(read, name) for name in self._solver.metrics_fn}

    def diff_eqs(self, *_: object) -> list[Tensor]:
        return [torch.empty(0, 0)]

    def loss_fn(self, *_: object) -> Tensor:
        return self._batch_results[0]().loss

    def additional_loss(self, *_: object) -> float:
        return 0.0
