"""Training steps on a GPU: their results, their launches and their waits for the device."""

import copy
import importlib.util
import itertools

import pytest
import torch
from gpu.jobs import WIDTHS, counted, hessians, laplacian, loss_of, navier_stokes, network, step
from oracles import randn
from programs import mlp
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jit, jvp, sparse, vmap

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
pytestmark = pytest.mark.filterwarnings("error:jetfold.jit")


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(jetfold.config, "check_finite", False)


def normalised():
    return nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1)).double()


def weighted(api, net, weights):
    return lambda x: api.vmap(lambda t: (weights * api.hessian(net)(t)[0]).sum())(x).square().mean()


@pytest.mark.parametrize("job", WIDTHS)
def test_a_step_gives_the_hosts_results(job):
    net, x = network(job), randn(32, WIDTHS[job][0])
    with torch.device("cpu"):
        host = copy.deepcopy(net).cpu()
        expected = step(loss_of(torch.func, job, host), host, x.cpu())
    assert_close(step(loss_of(jetfold, job, net), net, x), expected, check_device=False)


@pytest.mark.parametrize("job", WIDTHS)
def test_a_step_launches_far_less_than_torch_func_and_never_waits(job, pretend):
    net, x = network(job), randn(32, WIDTHS[job][0])
    ours, theirs = (
        counted(pretend, step, loss_of(api, job, net), net, x) for api in (jetfold, torch.func)
    )
    assert ours.launches.total() <= 0.6 * theirs.launches.total()
    assert not ours.syncs


@needs_triton
@pytest.mark.parametrize(("job", "chunk_size"), [(hessians, None), (navier_stokes, 7)])
def test_compiled_steps_are_right(job, chunk_size, compilations):
    net, x = mlp([2, 8, 8, 3]), randn(21, 2)
    loss = jit(loss_of(jetfold, job, net, chunk_size=chunk_size))
    assert_close(step(loss, net, x), step(loss_of(torch.func, job, net), net, x))
    assert compilations()


def test_a_pass_reads_all_of_its_checks_at_once(pretend):
    net, x = normalised(), randn(8, 2)
    residual = weighted(jetfold, net, torch.eye(2, dtype=torch.float64))
    density = lambda t: Normal(t, t.exp()).log_prob(t * 2).sum()
    whole = lambda x: vmap(lambda xs: residual(xs) + density(xs))(x.view(2, 4, 2)).sum()
    for loss in (residual, whole):
        assert counted(pretend, step, loss, net, x).syncs.total() == 2


def test_a_failed_check_still_raises_its_own_error(unchecked):
    density = vmap(lambda t: Normal(t[0], t[1]).log_prob(t[0] * 2))
    density(torch.ones(3, 2))
    with pytest.raises(ValueError, match="constraint"):
        density(-torch.ones(3, 2))


def test_a_plan_that_is_not_finite_gives_way_to_the_nesting_as_written():
    f, x = lambda t: t.relu().sqrt().sum(), torch.tensor([[-1.0, 4.0]] * 3).double()
    assert_close(
        vmap(jetfold.jacrev(grad(f)))(x), torch.vmap(torch.func.jacrev(torch.func.grad(f)))(x)
    )


@pytest.mark.parametrize("check_finite", [True, False])
def test_changed_coefficients_are_followed(check_finite, monkeypatch):
    monkeypatch.setattr(jetfold.config, "check_finite", check_finite)
    net, x, weights = mlp([2, 9, 9, 1]), randn(8, 2), torch.zeros(2, 2, dtype=torch.float64)
    for entry in range(4):
        weights.view(-1)[entry] = 1
        assert_close(*(step(weighted(F, net, weights), net, x) for F in (jetfold, torch.func)))


def test_without_the_check_a_step_never_waits(pretend, monkeypatch):
    net, x = normalised(), randn(8, 2)
    loss = weighted(jetfold, net, torch.eye(2, dtype=torch.float64))
    assert counted(pretend, step, loss, net, x).syncs
    monkeypatch.setattr(jetfold.config, "check_finite", False)
    assert not counted(pretend, step, loss, net, x).syncs


def test_a_check_during_capture_names_its_remedy(pretend, monkeypatch):
    net = normalised()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(jetfold.UnsupportedError, match="check_finite"):
        loss_of(jetfold, laplacian, net)(randn(8, 2))


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jit, marks=needs_triton)])
@pytest.mark.parametrize("kind", [float, lambda k: torch.tensor(k, device="cpu")])
def test_a_changing_number_is_passed_without_a_wait(wrap, kind, pretend):
    x, numbers = randn(4), itertools.count(1.5)
    f = wrap(grad(lambda t, k: (t * (1 - k)).sin().sum()))
    assert not counted(pretend, lambda: f(x, kind(next(numbers)))).syncs
    assert_close(f(x, kind(0.25)), 0.75 * (0.75 * x).cos())


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_pattern_is_compared_once_for_each_pass(layout, pretend):
    mask, x = (torch.rand(9, 9) < 0.3).double(), randn(9, 4)
    graph = mask.cpu().to_sparse(layout=layout).to(x.device)
    energy = lambda t: sparse.spmm(graph, sparse.sddmm(graph, t, t.T).tanh(), t).square().sum()
    dense = lambda t: ((mask * (t @ t.T).tanh()) @ t).square().sum()
    assert_close(jvp(grad(energy), (x,), (x,)), torch.func.jvp(torch.func.grad(dense), (x,), (x,)))
    assert counted(pretend, jvp, grad(energy), (x,), (x,)).syncs.total() == 1


def test_a_compiled_step_can_be_captured_as_a_graph(real_gpu, unchecked):
    net, x = normalised(), randn(64, 2)
    plain = lambda x: vmap(lambda t: hessian(net)(t)[0].trace())(x).square().mean()
    loss, graph = jit(plain), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step(loss, net, x)
    with torch.cuda.graph(graph):
        found = step(loss, net, x)
    x.normal_()
    graph.replay()
    assert_close(found, step(plain, net, x))
