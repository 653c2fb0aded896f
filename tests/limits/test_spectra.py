"""Functions of eigenvalues and singular values at ties, judged by the same in invariants."""

import pytest
import torch
from oracles import central_jacobian, check_operation, randn
from torch import linalg
from torch.autograd import functional
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacfwd, jacrev, vmap

SECOND = [hessian, lambda f: jacrev(jacrev(f)), lambda f: jacfwd(jacfwd(f))]


def rotation(size=3):
    return linalg.qr(randn(size, size)).Q


def diagonal(*values):
    return torch.tensor(values, dtype=torch.float64).diag()


def deformations():
    """With ties that are exact, that hold up to rounding, that nearly hold, and with none."""
    stretches = [diagonal(1, 1, 1), diagonal(1.3, 0.9, 0.9), diagonal(1.2, 1.2, 0.7)]
    stretches += [diagonal(1, 1 + gap, 1.5) for gap in (1e-14, 1e-11, 1e-8, 1e-5, 0.1)]
    return torch.stack([*stretches[:3], *(rotation() @ s @ rotation() for s in stretches)])


def trace_of(c, power):
    return linalg.matrix_power(c, power).trace()


def indexed(s):
    a, b, c = s.unbind(-1)
    return a * b + b * c + c * a + (a * b * c).log() ** 2


FUNCTIONS = {
    "sum": (lambda s: (s**3).sum() - s.log().sum(), lambda c: trace_of(c, 3) - c.logdet()),
    "indexed": (indexed, lambda c: (c.trace() ** 2 - trace_of(c, 2)) / 2 + c.logdet() ** 2),
    "isochoric": (
        lambda s: (s / s.prod() ** (1 / 3)).sum(),
        lambda c: c.trace() / c.det() ** (1 / 3),
    ),
    "log-sum-exp": (lambda s: s.logsumexp(0), lambda c: c.matrix_exp().trace().log()),
    "terms": (
        lambda s: (s[:, None] ** torch.tensor([2, -1])).sum(0) @ torch.tensor([0.5, 2.0]).double(),
        lambda c: trace_of(c, 2) / 2 + 2 * c.inverse().trace(),
    ),
    "flat": (lambda s: (s - 1).pow(4).sum(), lambda c: trace_of(c - torch.eye(3), 4)),
    "variance": (lambda s: s.var(), lambda c: (trace_of(c, 2) - c.trace() ** 2 / 3) / 2),
    "sorted": (lambda s: s.flip(0).sort().values.norm(), lambda c: c.norm()),
}
SPECTRA = {
    "eigvalsh": lambda f: linalg.eigvalsh(f.mH @ f),
    "svdvals": lambda f: linalg.svdvals(f) ** 2,
}


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_symmetric_function_has_its_limit(name, spectrum):
    (by_values, by_invariants), points = FUNCTIONS[name], deformations()
    expected = [functional.hessian(lambda f: by_invariants(f.T @ f), f) for f in points]
    found = vmap(hessian(lambda f: by_values(SPECTRA[spectrum](f))))(points)
    close(found, torch.stack(expected))


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("tracked", [False, True])
def test_by_every_nesting_and_for_a_batch_that_is_summed(spectrum, tracked):
    points = deformations()[2:5].requires_grad_(tracked)
    expected = functional.hessian(lambda f: (f.mT @ f).square().sum(), points)
    for second in SECOND:
        close(second(lambda f: SPECTRA[spectrum](f).square().sum())(points), expected)


def test_in_single_precision():
    points, (by_values, by_invariants) = deformations(), FUNCTIONS["sum"]
    expected = vmap(hessian(lambda f: by_invariants(f.T @ f)))(points).float()
    found = vmap(hessian(lambda f: by_values(SPECTRA["eigvalsh"](f))))(points.float())
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (2, 4)])
def test_singular_values_at_low_rank(shape, tracked):
    for a in (torch.zeros(shape).double(), randn(shape[0], 1) * randn(shape[1]), randn(*shape)):
        expected = functional.hessian(lambda a: (torch.eye(shape[0]) + a @ a.T).logdet(), a)
        f = lambda a: linalg.svd(a).S.square().log1p().sum()
        close(hessian(f)(a.requires_grad_(tracked)), expected)


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_complex_matrices(spectrum):
    matrix = lambda x: torch.complex(x[0], x[1])
    unitary = linalg.qr(matrix(randn(2, 3, 3))).Q
    x = torch.stack([unitary.real, unitary.imag])
    expected = functional.hessian(lambda x: trace_of(matrix(x).mH @ matrix(x), 2).real, x)
    close(hessian(lambda x: SPECTRA[spectrum](matrix(x)).square().sum())(x), expected)


def test_the_limit_backpropagates():
    power = torch.tensor(2.5, dtype=torch.float64, requires_grad=True)
    f = deformations()[4]
    stiffness = lambda a: hessian(lambda f: (linalg.svdvals(f) ** a).sum())(f).square().sum()
    stiffness(power).backward()
    close(power.grad, central_jacobian(stiffness, power.detach()))

    grad(lambda f: linalg.svdvals(f).pow(4).sum())(f.requires_grad_())[0, 1].backward()
    close(f.grad, functional.hessian(lambda f: (f.T @ f).square().sum(), f)[0, 1])


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_away_from_ties_every_order_is_the_difference_quotient(spectrum):
    check_operation(lambda f: indexed(SPECTRA[spectrum](f)), diagonal(1, 2, 3) @ rotation())


UNDEFINED = {
    "largest": lambda s: s[-1] + s[0],
    "maximum": lambda s: s.amax() - s.amin(),
    "difference": lambda s: (s[0] - s[1]).abs() + (s[1] - s[2]).abs(),
    "uneven": lambda s: (s - 1).square() @ torch.arange(3.0).double(),
}


@pytest.mark.parametrize("name", UNDEFINED)
def test_any_other_function_has_slopes_but_no_curvature(name):
    points, f = deformations()[[0, 3]], lambda f: UNDEFINED[name](SPECTRA["eigvalsh"](f))
    curvature, slope = vmap(jacfwd(lambda x: (grad(f)(x),) * 2, has_aux=True))(points)
    assert curvature.isnan().flatten(1).any(1).all() and slope.isfinite().all()
    assert vmap(jacrev(jacrev(f)))(points.requires_grad_()).isnan().flatten(1).any(1).all()


def test_a_third_derivative_at_a_tie_is_not_a_number():
    third = vmap(jacfwd(hessian(lambda f: linalg.svdvals(f).pow(4).sum())))(deformations()[3:])
    assert third[:3].isnan().flatten(1).any(1).all() and third[-2:].isfinite().all()


@pytest.mark.parametrize("mode", [jacfwd, jacrev])
def test_only_the_vectors_that_tie_lose_their_derivatives(mode):
    turn = rotation()
    a = turn @ diagonal(0.5, 0.5 + 1e-15, 2) @ turn.T
    projector = lambda a, i: (v := linalg.eigh(a + a.T)[1][:, i])[:, None] * v
    close(mode(projector)(a, 2), central_jacobian(lambda a: projector(a, 2), a))
    assert mode(projector)(a, 0).isnan().any()
    assert mode(lambda a: linalg.svd(a).U[:, 1])(a).isnan().any()


def test_a_value_that_ties_with_none_keeps_its_curvature():
    points = deformations()[[1, 4]]
    values = lambda f: linalg.svdvals(f)
    expected = [central_jacobian(grad(lambda f: values(f)[0]), f) for f in points]
    close(vmap(hessian(lambda f: values(f)[0]))(points), torch.stack(expected))
    together = vmap(hessian(values))(points)
    close(together[:, 0], torch.stack(expected))
    assert together[:, 1:].isnan().flatten(2).any(2).all()


def test_a_matrix_of_low_rank_is_rebuilt_with_its_gradient():
    def rebuilt(x):
        values, vectors = linalg.eigh(x @ x.T)
        return (vectors * values**2 @ vectors.T).sin().sum()

    x = randn(4, 1)
    close(grad(rebuilt)(x), grad(lambda x: (x @ x.T @ x @ x.T).sin().sum())(x))


def test_under_jit():
    points, (by_values, by_invariants) = deformations(), FUNCTIONS["sum"]
    found = jetfold.jit(vmap(hessian(lambda f: by_values(SPECTRA["eigvalsh"](f)))))(points)
    close(found, vmap(hessian(lambda f: by_invariants(f.T @ f)))(points))


def test_a_stiffness_at_rest_may_be_decomposed_in_turn():
    stiffness = hessian(lambda f: linalg.svdvals(f).square().sum())
    values = vmap(lambda f: linalg.eigvalsh(stiffness(f).view(9, 9)))(deformations())
    close(values, torch.full_like(values, 2))


def test_the_function_may_be_mapped_over_the_values():
    points = deformations()[2:5]
    by_values = lambda f: vmap(indexed)(linalg.eigvalsh(f.mT @ f)).sum()
    by_invariants = lambda f: sum(FUNCTIONS["indexed"][1](c) for c in f.mT @ f)
    close(hessian(by_values)(points), functional.hessian(by_invariants, points))


def test_values_that_python_has_read_keep_their_limits():
    def curvature(of_values):
        def f(x):
            result = of_values(values := SPECTRA["eigvalsh"](x))
            assert values.min() > 0 and result.isfinite()
            return result

        return hessian(f)(x)

    x, (by_values, by_invariants) = deformations()[3], FUNCTIONS["sum"]
    close(curvature(by_values), functional.hessian(lambda x: by_invariants(x.T @ x), x))
    assert curvature(UNDEFINED["maximum"]).isnan().any()
