"""The C++ for tiny tensors, judged by PyTorch's kernels."""

import itertools
import math

import pytest
import torch
from oracles import randn
from torch.autograd import functional
from torch.testing import assert_close

import jetfold
from jetfold import grad, jit, vmap
from jetfold._backends.inductor import private
from jetfold._backends.scalars.expand import FORMULAS

pytestmark = pytest.mark.skipif(private.cpp_compiler() is None, reason="it needs a C++ compiler")


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch):
    asked = []
    monkeypatch.setattr(private, "inductor_compile", lambda module, *_: asked.append(1) or module)
    yield
    assert not asked


def close(found, expected):
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_formula_at_special_values(dtype):
    names = [name for name in FORMULAS if hasattr(torch, name) and name != "inverse"]
    binary = ("atan2", "hypot", "maximum", "minimum", "clamp_min", "clamp_max")

    def f(pair):
        a, b = pair
        values = [getattr(torch, name)(*(a, b)[: 1 + (name in binary)]) for name in names]
        values += [a**power for power in (b, 2, 3, -1, -2, 0.5, -0.5, 1.7)]
        values += [torch.nn.functional.silu(a), torch.where((a < b) | ~(a != 1), a / b, -b)]
        values += [pair.amax(), pair.amin(), (pair > 0).all().to(dtype), (a > 0).int().to(dtype)]
        return torch.stack(values[:25]), torch.stack(values[25:])

    special = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, math.inf, -math.inf, math.nan]
    pairs = torch.tensor(list(itertools.product(special, special))[:-1], dtype=dtype)
    close(jit(vmap(f))(pairs), tuple(map(torch.stack, zip(*map(f, pairs), strict=True))))


def energy(deformation, moduli):
    volume, stretch = torch.linalg.det(deformation), deformation.T @ deformation
    solved = torch.linalg.solve(deformation, stretch[0]) @ torch.linalg.inv(deformation)[1]
    logarithm = torch.linalg.slogdet(deformation)[1]
    return moduli @ torch.stack([stretch.trace(), volume.square(), logarithm, solved])


def test_tiny_matrices_with_a_gradient_of_what_the_points_share(threads):
    moduli = randn(4).requires_grad_()
    loss = jit(lambda xs: vmap(grad(energy), (0, None))(xs, moduli).square().sum())
    for count in (3, 300):
        threads(1 + (count > 3))
        xs = (randn(count, 3, 3) / 5 + torch.eye(3).roll(1, 0)).requires_grad_()
        total = sum(energy(x, moduli) for x in xs)
        expected = torch.autograd.grad(total, xs, create_graph=True)[0].square().sum()
        found = loss(xs)
        close(found, expected)
        close(*(torch.autograd.grad(y, (xs, moduli)) for y in (found, expected)))
    with pytest.raises(torch.linalg.LinAlgError):
        loss(torch.zeros(3, 3, 3, dtype=torch.float64).requires_grad_())


def cost(x, controls, mass):
    total = 0
    for u in controls:
        x = x + 0.05 * torch.stack([x[1], (u - x[0].sin()) / mass])
        total = total + x @ x
    return total


def test_a_loop_over_a_tiny_state():
    args = randn(2), randn(100), randn().abs() + 1
    close(jit(grad(cost, (0, 1, 2)))(*args), functional.jacobian(cost, args))


def test_a_batch_of_such_loops():
    def loss(xs, controls, mass, map=vmap):
        return map(lambda x: cost(x, controls, mass))(xs).sin().sum()

    args = randn(11, 2) / 9, randn(100) / 9, randn().abs() + 1
    expected = functional.jacobian(lambda *xs: loss(*xs, torch.vmap), args)
    close(jit(grad(loss, (0, 1, 2)))(*args), expected)


def test_explain_says_that_it_is_written_out(capsys):
    report = jetfold.explain(vmap(grad(energy), (0, None)), randn(9, 3, 3), randn(4))
    assert "scalar statements" in str(report)
