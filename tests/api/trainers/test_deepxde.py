"""An accelerated DeepXDE model trains as the plain one does."""

import copy
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from replaying import recordings
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.usefixtures("without_inductor")


@pytest.fixture
def dde(monkeypatch):
    import deepxde

    for option in ("maxiter", "iter_per_step"):
        monkeypatch.setitem(deepxde.optimizers.LBFGS_options, option, 3)
    deepxde.config.set_default_float("float64")
    yield deepxde
    deepxde.config.set_default_autodiff("reverse")
    deepxde.config.set_default_float("float32")


def diffusion(dde, coefficient=0.3, model=None, extra=()):
    def equation(x, u):
        u_t, u_xx = dde.grad.jacobian(u, x, j=1), dde.grad.hessian(u, x, i=0, j=0)
        if isinstance(u_t, tuple):  # forward mode also gives a function
            u_t, u_xx = u_t[0], u_xx[0]
        return u_t - coefficient * u_xx

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.IC(domain, lambda x: np.sin(np.pi * x[:, :1]), lambda _, on: on),
        dde.icbc.DirichletBC(domain, lambda x: x[:, 1:], lambda x, on: on and x[0] < 0.5),
        *(make(domain) for make in extra),
    ]
    data = dde.data.TimePDE(domain, equation, conditions, 40, 10, 6, "pseudo", num_test=16)
    return (model or dde.Model)(data, dde.nn.FNN([2, 8, 8, 1], "tanh", "Glorot normal"))


def train(model, steps=4, **options):
    model.train(steps, display_every=2, verbose=0, **options)


def adam_then_lbfgs(dde, prepare):
    model = prepare(diffusion(dde))
    model.compile("adam", lr=0.01, loss_weights=[1, 2, 3], decay=("step", 2, 0.5), verbose=0)
    train(model)
    model.compile("L-BFGS", verbose=0)
    model.train(verbose=0)
    return model


def resampled_and_anchored(dde, prepare):
    flux = lambda domain: dde.icbc.NeumannBC(domain, lambda x: 1, lambda x, on: on and x[0] > 0.5)
    model = diffusion(dde, extra=[flux])
    model.compile("adam", lr=0.01, verbose=0)
    train(prepare(model), 7, callbacks=[dde.callbacks.PDEPointResampler(period=3)])
    model.data.add_anchors(np.random.rand(3, 2))
    train(model)
    return model


def with_conditions_that_read_all_points(dde, prepare):
    slope = lambda x, u, points: dde.grad.jacobian(u, x, j=0) - float(points[-1, 1])
    wall = lambda domain: dde.icbc.OperatorBC(domain, slope, lambda x, on: on and x[0] > 0.5)
    model = prepare(diffusion(dde, extra=[wall]))
    model.compile("adam", lr=0.01, verbose=0)
    train(model, 7, callbacks=[dde.callbacks.PDEPointResampler(period=3)])
    return model


def inverse_problem(dde, prepare):
    coefficient = dde.Variable(1.0)
    seen = lambda _: dde.icbc.PointSetBC(np.random.rand(5, 2), np.random.rand(5, 1))
    model = diffusion(dde, coefficient, extra=[seen])
    model.net.apply_feature_transform(lambda x: 2 * x - 1)
    model.net.apply_output_transform(lambda x, u: u * x[:, :1] + torch.sin(x[:, 1:]))
    model.net.regularizer = ["l1", 1e-3]
    model.compile("adam", lr=0.01, external_trainable_variables=coefficient, verbose=0)
    train(prepare(model))
    assert coefficient != 1
    return model


def forward_mode(dde, prepare):
    dde.config.set_default_autodiff("forward")
    model = prepare(diffusion(dde))
    model.compile("adam", lr=0.01, verbose=0)
    train(model)
    return model


def operator_network(dde, prepare):
    line = dde.geometry.Interval(0, 1)
    zero = dde.icbc.DirichletBC(line, lambda x: 0, lambda _, on: on)
    equation = lambda x, u, source: dde.grad.hessian(u, x) + source
    problem = dde.data.PDE(line, equation, zero, 12, 2)
    sensors = np.linspace(0, 1, 5)[:, None]
    data = dde.data.PDEOperatorCartesianProd(
        problem, dde.data.PowerSeries(3), sensors, 6, [0], 3, 3
    )
    net = dde.nn.DeepONetCartesianProd([5, 8, 8], [1, 8, 8], "tanh", "Glorot normal")
    model = prepare(dde.Model(data, net))
    model.compile("adam", lr=0.01, verbose=0)
    train(model)
    return model


def fitted_to_data(dde, prepare):
    data = dde.data.Function(dde.geometry.Interval(0, 1), np.sin, 8, 8)
    model = prepare(dde.Model(data, dde.nn.FNN([1, 8, 1], "tanh", "Glorot normal")))
    model.compile("adam", lr=0.01, metrics=["l2 relative error"], verbose=0)
    train(model)
    return model


def weighing_its_own_losses(dde, prepare):
    class Weighing(dde.Model):
        def _compile_pytorch(self, *args):
            super()._compile_pytorch(*args)
            losses = self.outputs_losses_train

            def step(*data):
                self.opt.zero_grad()
                losses(*data)[1].sqrt().sum().backward()
                self.opt.step()

            self.train_step = step

    model = prepare(diffusion(dde, model=Weighing))
    model.compile("adam", lr=0.01, verbose=0)
    train(model)
    return model


@pytest.mark.parametrize(
    "script",
    [
        adam_then_lbfgs,
        resampled_and_anchored,
        with_conditions_that_read_all_points,
        inverse_problem,
        forward_mode,
        operator_network,
        fitted_to_data,
        weighing_its_own_losses,
    ],
)
def test_a_script_gives_the_same_losses_and_weights(script, dde):
    def outcome(prepare):
        dde.config.set_random_seed(0)
        model = script(dde, prepare)
        history = model.losshistory
        losses = np.concatenate([*history.loss_train, *history.loss_test])
        return losses, model.net.state_dict(), model.train_state.y_pred_test

    expected = outcome(lambda model: model)
    with recordings() as messages:
        assert_close(outcome(jetfold.accelerate), expected)
    assert messages


def test_steps_are_replayed_across_resampling_and_after_each_compile(dde):
    model = jetfold.accelerate(jetfold.accelerate(diffusion(dde)))
    for optimiser in ("adam", "sgd"):
        model.compile(optimiser, lr=0.01, verbose=0)
        with recordings() as messages:
            train(model, 12, callbacks=[dde.callbacks.PDEPointResampler(period=3)])
        assert len(messages) == 1, messages


def test_predicting_saving_and_restoring(dde, tmp_path):
    model, other = (jetfold.accelerate(diffusion(dde)) for _ in range(2))
    for each in (model, other):
        each.compile("adam", lr=0.01, verbose=0)
        train(each, 2)
    other.restore(model.save(str(tmp_path / "model")))
    x, slope = np.random.rand(4, 2), lambda x, u: dde.grad.jacobian(u, x, j=0)
    assert_close(other.predict(x), model.predict(x))
    assert_close(other.predict(x, operator=slope), model.predict(x, operator=slope))
    train(other, 1)
    assert_close(other.train_state.y_pred_train, other.predict(other.train_state.X_train))


def test_a_model_that_is_not_compiled_yet_is_copied_and_pickled(dde):
    model = jetfold.accelerate(dde.Model(None, torch.nn.Linear(1, 1)))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin._compile_pytorch.__self__ is twin


def test_other_insides_and_other_back_ends_are_refused(dde, monkeypatch):
    model = diffusion(dde)
    model.compile("adam", lr=0.01, verbose=0)
    model.train_step = lambda *data: None
    with pytest.raises(jetfold.UnsupportedError, match=r"DeepXDE 1\.\d+.*`train_step` does not"):
        jetfold.accelerate(model)
    monkeypatch.setattr(dde.backend, "backend_name", "jax")
    with pytest.raises(jetfold.UnsupportedError, match="DDE_BACKEND=pytorch"):
        jetfold.accelerate(model)


@pytest.mark.parametrize("trainer", [torch.nn.Linear(1, 1), None, torch.nn.Linear])
def test_any_other_object_is_refused(trainer):
    with pytest.raises(TypeError, match=r"deepxde\.Model or a solver.*jetfold\.jit"):
        jetfold.accelerate(trainer)


def test_the_example_gives_the_same_error_with_and_without_the_line(dde, monkeypatch, capsys):
    errors = []
    for flags in ([], ["--plain"]):
        monkeypatch.setattr(sys, "argv", ["example", "--points=32", "--steps=5", *flags])
        runpy.run_path(str(Path(__file__).parents[3] / "examples/heat_deepxde.py"))["main"]()
        errors.append(float(capsys.readouterr().out.split()[-1]))
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)
