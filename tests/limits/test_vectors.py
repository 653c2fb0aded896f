"""Functions of eigenvectors and singular vectors at ties, judged by differences of their values."""

import pytest
import torch
from oracles import central_hessian, central_jacobian, randn
from torch import linalg
from torch.testing import assert_close

import jetfold
from jetfold import explain, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap


def rotation(size=3):
    return linalg.qr(randn(size, size)).Q


def diagonal(*values):
    return torch.tensor(values, dtype=torch.float64).diag()


def turned(*values):
    turn = rotation(len(values))
    return turn @ diagonal(*values) @ turn.T


def eigh(a):
    return linalg.eigh((a + a.mH) / 2)


def of_matrix(f):
    def function(a):
        values, vectors = eigh(a)
        return (vectors * f(values)[..., None, :]) @ vectors.mH

    return function


def close(actual, expected, tolerance=1e-6):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def stacked(oracle, f, points):
    return torch.stack([oracle(f, x) for x in points])


def by_modes(a):
    values, vectors = eigh(a)
    return sum(x.log() * torch.outer(v, v) for x, v in zip(values, vectors.T, strict=True))


def descending(a):
    values, vectors = eigh(a)
    order = values.argsort(descending=True)
    return torch.einsum("ik,k,jk->ij", vectors[:, order], values[order].rsqrt(), vectors[:, order])


def solved(a):
    values, vectors = eigh(a)
    return vectors @ (vectors.T @ torch.arange(3.0).double() / values)


def by_a_system(a):
    values, vectors = eigh(a)
    return linalg.solve(vectors.T, (vectors * values.exp()).T)


def polar(a):
    u, _, vh = linalg.svd(a, full_matrices=False)
    return u @ vh


def kabsch(a):
    u, _, vh = linalg.svd(a)
    signs = torch.cat([a.new_ones(2), linalg.det(u @ vh)[None]])
    return u @ signs.sign().diag() @ vh


def thresholded(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return u * (s - 1.1).relu() @ vh


def exponential(a):
    values, vectors = linalg.eig(a)
    return (vectors * values.exp() @ vectors.inverse()).real


SMOOTH = {
    "logarithm": of_matrix(torch.log),
    "projection": of_matrix(lambda x: (x - 1.1).relu()),
    "normalised": of_matrix(lambda x: x.softmax(-1) / x.sum()),
    "diagonal": lambda a: eigh(a)[1] @ eigh(a)[0].sqrt().diag() @ eigh(a)[1].T,
    "energy": lambda a: of_matrix(torch.log)(a).square().sum() + eigh(a)[0].pow(3).sum(),
    "twice": lambda a: of_matrix(torch.exp)(of_matrix(torch.log)(a) / 2 + torch.eye(3)),
    "by modes": by_modes,
    "descending": descending,
    "solved": solved,
    "by a system": by_a_system,
    "polar": polar,
    "kabsch": kabsch,
    "thresholded": thresholded,
}


def points():
    """Ties that are exact, that hold up to rounding, and none."""
    exact = [diagonal(1, 1, 1), diagonal(0.5, 2, 0.5)]
    rounded = [turned(1, 1, 1), turned(0.5, 0.5, 2), turned(0.7, 3, 3)]
    return torch.stack([*exact, *rounded, turned(0.5, 1, 2)])


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_has_its_slopes_in_both_modes(name):
    f, x = SMOOTH[name], points()
    expected = stacked(central_jacobian, f, x)
    for mode in (jacfwd, jacrev):
        close(vmap(mode(f))(x), expected)


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_has_its_curvature(name):
    x = points()
    weights = torch.randn_like(SMOOTH[name](x[0]))
    f = lambda a: (SMOOTH[name](a) * weights).sum()
    close(vmap(hessian(f))(x), stacked(central_hessian, f, x), 1e-5)


def test_by_every_nesting_and_for_a_batch_that_is_summed():
    x, weights = points()[2:], randn(4, 3, 3)
    f = lambda a: (of_matrix(torch.rsqrt)(a) * weights).sum().sin()
    expected = central_jacobian(grad(f), x, 1e-4)
    for second in (hessian(f), jacrev(jacrev(f)), jacfwd(jacfwd(f))):
        close(second(x), expected, 1e-4)


@pytest.mark.parametrize("name", ["logarithm", "polar", "by modes"])
def test_in_single_precision(name):
    f, x = SMOOTH[name], points()
    close(vmap(jacfwd(f))(x.float()), stacked(central_jacobian, f, x).float(), 1e-4)


def test_whitening_fewer_samples_than_features():
    """The shrinkage is then a long chain of eigenvalues, each of which ties with the next."""
    x, weights = randn(8, 64), randn(64, 64)
    whiten = lambda x: of_matrix(torch.rsqrt)(x.T @ x / 8 + 0.01 * torch.eye(64))
    f = lambda x: (whiten(x) * weights.to(x)).sum()
    expected = central_jacobian(f, x, 1e-6)
    close(grad(f)(x), expected, 1e-4)
    assert (grad(f)(x.float()) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("mode", [jacfwd, jacrev])
def test_values_that_are_only_rounding_tie_if_the_function_treats_them_alike(mode):
    low_rank = torch.stack([turned(0, 0, 0, 2), turned(0, 0, 1, 1)])
    for f in (of_matrix(torch.exp), of_matrix(lambda x: x.clamp(min=1e-3).rsqrt())):
        close(vmap(mode(f))(low_rank), stacked(central_jacobian, f, low_rank))

    graded = diagonal(1e-20, 2e-20, 1)
    quotient = mode(of_matrix(torch.log))(graded)[0, 1, 0, 1]
    close(quotient * 1e-20, torch.tensor(2.0).double().log() / 2)

    x = randn(4, 2)
    positive_part = lambda x: of_matrix(torch.relu)(x @ x.T)
    close(mode(positive_part)(x), mode(lambda x: x @ x.T)(x))


@pytest.mark.parametrize("shape", [(4, 3), (2, 4)])
def test_oblong_matrices_and_singular_values_of_zero(shape):
    eye = torch.eye(*shape).double()
    x = torch.stack([rotation(shape[0]) @ eye @ rotation(shape[1]), eye])
    close(vmap(jacrev(polar))(x), stacked(central_jacobian, polar, x))

    def cube(a):
        u, s, vh = linalg.svd(a)
        return u[:, : len(s)] * (s + s**3) @ vh[: len(s)]

    x = torch.stack([eye, eye * 0, randn(shape[0], 1) * randn(shape[1])])
    close(vmap(jacfwd(jacrev(cube)))(x), vmap(jacfwd(jacrev(lambda a: a + a @ a.T @ a)))(x))


@pytest.mark.parametrize("name", ["logarithm", "polar"])
def test_complex_matrices(name):
    f = lambda x: torch.view_as_real(SMOOTH[name](torch.view_as_complex(x.contiguous())))
    unitary = linalg.qr(torch.view_as_complex(randn(3, 3, 2))).Q
    x = torch.view_as_real(unitary * torch.tensor([1, 1, 2]) @ unitary.mH)
    for mode in (jacfwd, jacrev):
        close(mode(f)(x), central_jacobian(f, x))


@pytest.mark.parametrize(
    "f",
    [
        lambda values, vectors: torch.outer(vectors[:, 2], vectors[:, 2]),
        lambda values, vectors: vectors[:, :2] @ vectors[:, :2].T,
        lambda values, vectors: (vectors * torch.tensor([0, 0, 1])).square(),
        lambda values, vectors: (vectors * values.relu()).square(),
    ],
)
def test_the_tied_vectors_may_be_left_out_or_taken_together(f):
    x, g = torch.stack([turned(-1, -1, 2), diagonal(-1, -1, 2)]), lambda a: f(*eigh(a))
    close(vmap(jacfwd(g))(x), stacked(central_jacobian, g, x))
    close(vmap(jacfwd(jacrev(g)))(x), stacked(central_hessian, g, x), 1e-5)


@pytest.mark.parametrize("mode", [jacfwd, jacrev])
@pytest.mark.parametrize(
    "f",
    [
        lambda values, vectors: vectors[:, 1:] @ vectors[:, 1:].T,
        lambda values, vectors: vectors * torch.tensor([1, 1 + 1e-6, 1]) @ vectors.T,
        lambda values, vectors: vectors.pow(4).sum(1) + 1e6,
        lambda values, vectors: vectors[:, 0].square() * (values[0] - values[1]),
    ],
)
def test_a_function_that_tells_the_tied_vectors_apart_has_no_slope(f, mode):
    x, g = torch.stack([turned(1, 1 + 1e-15, 2), turned(1, 2, 3)]), lambda a: f(*eigh(a))
    tied, apart = vmap(mode(g))(x)
    assert tied.isnan().any()
    close(apart, central_jacobian(lambda a: g(a) - g(x[1]), x[1]), 1e-4)


@pytest.mark.parametrize("mode", [jacfwd, jacrev])
def test_a_function_that_is_only_stationary_has_no_slope(mode):
    assert mode(lambda a: eigh(a)[1][0, 0] ** 4)(diagonal(1, 1, 2)).isnan().any()


def test_a_kink_on_the_tie_is_not_taken_for_smooth():
    assert jacfwd(of_matrix(torch.relu))(diagonal(0, 0, 1)).isnan().any()

    def rebuilt(a):
        u, s, vh = linalg.svd(a)
        return u * s.relu() @ vh

    close(jacfwd(rebuilt)(turned(0, 0, 2)).view(9, 9), torch.eye(9).double())


def test_a_matrix_that_is_not_symmetric_has_a_limit_unless_it_is_defective():
    skewed = rotation() + 2 * torch.eye(3)
    x = torch.cat([points(), (skewed @ diagonal(1, 1, 2) @ skewed.inverse())[None]])
    for derivative in (jacfwd, jacrev, hessian):
        close(vmap(derivative(exponential))(x), vmap(derivative(torch.matrix_exp))(x))
    assert not jacfwd(exponential)(torch.tensor([[1.0, 1], [0, 1]]).double()).isfinite().all()


def test_a_smooth_result_is_not_spoilt_by_another():
    x, f = turned(1, 1, 2), SMOOTH["logarithm"]
    smooth, rough = jacfwd(lambda a: (f(a), eigh(a)[1].pow(3)))(x)
    close(smooth, central_jacobian(f, x))
    assert rough.isnan().any()


@pytest.mark.parametrize("mode", [jacfwd, jacrev])
def test_only_a_matrix_that_ties_loses_its_third_derivative(mode):
    x, f = points()[[0, 5]], lambda a: of_matrix(torch.log)(a)[0, 1]
    tied, apart = vmap(mode(hessian(f)))(x)
    assert tied.isnan().any()
    close(apart, central_jacobian(hessian(f), x[1]), 1e-5)


def test_the_limit_backpropagates_to_parameters_and_to_the_matrix():
    x, power = turned(1, 1, 2), torch.tensor(0.3, dtype=torch.float64)
    f = lambda a, power: jacfwd(of_matrix(lambda v: v**power))(a).square().sum()
    expected = [central_jacobian(lambda a: f(a, power), x, 1e-3)]
    expected += [central_jacobian(lambda power: f(x, power), power)]
    given = x.requires_grad_(), power.requires_grad_()
    close(list(torch.autograd.grad(f(*given), given)), expected, 1e-4)


def test_through_closures_loops_and_jit():
    x, v, f = turned(1, 1, 2), randn(3, 3), SMOOTH["logarithm"]
    expected = central_jacobian(f, x)
    close(vjp(f, x)[1](v)[0], torch.tensordot(v, expected))
    close(jetfold.linearize(f, x)[1](v), torch.tensordot(expected, v))
    close(jetfold.jit(lambda a: jvp(f, (a,), (v,))[1])(x), torch.tensordot(expected, v))

    def relaxed(a):
        for _ in range(40):
            a = a + 0.01 * (polar(a) - a) @ (a + 1).cos().diagonal().diag()
        return (a * v).sum()

    close(grad(relaxed)(rest := diagonal(1, 1, 1)), central_jacobian(relaxed, rest))


@pytest.mark.parametrize("name", ["logarithm", "polar"])
def test_a_call_that_meets_no_tie_only_looks_for_one(name, monkeypatch):
    function, x = grad(lambda a: SMOOTH[name](a).sum()), randn(200, 200)
    watched = explain(function, x).flops
    monkeypatch.setattr("jetfold._limits.rewrite.functions_of_vectors", lambda *_: [])
    assert watched < 1.01 * explain(function, x).flops


def test_a_few_vectors_of_a_low_rank_matrix_need_no_limit(monkeypatch):
    monkeypatch.setattr("jetfold._limits.rewrite.smooth_vectors", None)
    x, f = randn(6, 3), lambda x: eigh(x @ x.T)[1][:, -2:].pow(4).sum()
    close(grad(f)(x), central_jacobian(f, x))
