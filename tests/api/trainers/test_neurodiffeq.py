"""An accelerated neurodiffeq solver trains as the plain one does."""

import copy
import pickle
import warnings

import pytest
import torch
from programs import Kernels
from replaying import recordings
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.usefixtures("without_inductor")


@pytest.fixture
def nd():
    """Importing the library sets PyTorch's defaults, so other tests need them put back."""
    with warnings.catch_warnings():
        import neurodiffeq

    neurodiffeq.utils.set_tensor_type("cpu", 64)
    yield neurodiffeq
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)


def heat(nd, cls=None, **options):
    zero = lambda t: 0 * t
    condition = nd.conditions.IBVP1D(0, 1, 0, torch.sin, x_min_val=zero, x_max_prime=zero)
    points = lambda: nd.generators.Generator2D((5, 4), (0, 0), (1, 1), "equally-spaced-noisy")
    equation = lambda u, x, t: [nd.diff(u, t) - 0.3 * nd.diff(u, x, order=2)]
    return (cls or nd.solvers.Solver2D)(
        equation, [condition], train_generator=points(), valid_generator=points(), **options
    )


def with_metrics(nd):
    metrics = {
        "slope": lambda u, x, t: nd.diff(u, x).mean(),
        "by NumPy": lambda u, x, t: u.detach().numpy().max(),
    }
    return heat(nd, metrics=metrics, n_batches_train=2), []


def changed_by_callbacks(nd):
    later = nd.callbacks.PeriodLocal(2)
    return heat(nd), [
        nd.callbacks.SetLossFn("h1").conditioned_on(later),
        nd.callbacks.SetOptimizer(torch.optim.LBFGS, (0.1, 2)).conditioned_on(later),
    ]


def with_a_penalty_that_grows(nd):
    class Penalised(nd.solvers.Solver2D):
        def additional_loss(self, residual, functions, coordinates):
            slope = nd.diff(functions[0], self.batch[self._phase][0])
            return self.global_epoch * slope.square().mean()

    return heat(nd, Penalised), []


def inverse_system(nd):
    rate = torch.tensor(1.0, requires_grad=True)
    nets = [nd.networks.FCNN(hidden_units=(8,), actv=nd.networks.SinActv) for _ in range(2)]
    return nd.solvers.Solver1D(
        lambda u, v, t: [nd.diff(u, t) - rate * v, nd.diff(v, t) + u * v],
        [nd.conditions.IVP(0, 1), nd.conditions.IVP(0, 2, 0.5)],
        t_min=0,
        t_max=1,
        nets=nets,
        optimizer=torch.optim.Adam([rate, *nets[0].parameters(), *nets[1].parameters()], 0.1),
    ), []


def bundle(nd):
    return nd.solvers.BundleSolver1D(
        lambda u, t, rate: [nd.diff(u, t) + rate * u],
        [nd.conditions.BundleIVP(0, 1)],
        *(0, 1, 0.5, 2),
        eq_param_index=(0,),
    ), []


def spherical(nd):
    one = lambda theta, phi: torch.ones_like(theta)
    laplacian = lambda u, *coordinates: [nd.operators.spherical_laplacian(u, *coordinates)]
    condition = nd.conditions.DirichletBVPSpherical(1, one, 2, one)
    return nd.solvers.SolverSpherical(laplacian, [condition], 1, 2), []


@pytest.mark.filterwarnings("ignore:jit runs this function's Python")
@pytest.mark.parametrize(
    "problem",
    [
        with_metrics,
        changed_by_callbacks,
        with_a_penalty_that_grows,
        inverse_system,
        bundle,
        spherical,
    ],
)
def test_a_solver_gives_the_same_history_and_weights(problem, nd):
    def outcome(prepare):
        torch.manual_seed(0)
        solver, callbacks = problem(nd)
        prepare(solver).fit(4, callbacks, tqdm_file=None)
        weights = [net.state_dict() for net in (*solver.nets, *solver.best_nets)]
        return solver.metrics_history, weights

    assert_close(outcome(jetfold.accelerate), outcome(lambda solver: solver))


def test_epochs_are_replayed_and_validation_takes_no_gradient(nd):
    solver = jetfold.accelerate(jetfold.accelerate(heat(nd, n_batches_valid=1)))
    solver.fit(2, tqdm_file=None)
    with recordings() as messages:
        solver.fit(5, tqdm_file=None)
    assert not messages
    rows = []
    for epoch in (solver.run_train_epoch, solver.run_valid_epoch):
        with Kernels(32) as kernels:
            epoch()
        rows.append(kernels.rows)
    assert 0 < rows[1] < 0.6 * rows[0]


def decay(nd):
    equation = lambda u, t: [nd.diff(u, t) + u]
    return jetfold.accelerate(nd.solvers.Solver1D(equation, [nd.conditions.IVP(0, 1)], 0, 1))


def test_a_copy_trains_apart_and_stays_accelerated(nd):
    solver = decay(nd)
    twin = copy.deepcopy(solver, {id(solver.generator): solver.generator})
    with recordings() as messages:
        twin.fit(1, tqdm_file=None)
    assert (solver.global_epoch, twin.global_epoch) == (0, 1) and messages


def test_a_pickled_solver_holds_the_librarys_own_loop(nd):
    """It keeps only the parts that plain `pickle` can take."""
    solver = decay(nd)
    solver.diff_eqs = solver.loss_fn = solver.generator = None
    saved = pickle.dumps(solver)
    assert b"jetfold" not in saved
    loaded, fresh = pickle.loads(saved), decay(nd)
    for name in ("diff_eqs", "loss_fn", "generator"):
        setattr(loaded, name, getattr(fresh, name))
    loaded.fit(1, tqdm_file=None)
    jetfold.accelerate(loaded).fit(1, tqdm_file=None)
    assert (solver.global_epoch, loaded.global_epoch) == (0, 2)


def test_another_training_loop_is_refused(nd):
    class Own(nd.solvers.Solver2D):
        def _run_epoch(self, key):
            super()._run_epoch(key)

    with pytest.raises(jetfold.UnsupportedError, match="`_run_epoch` is not the library's"):
        jetfold.accelerate(heat(nd, Own))
