"""Which plan is chosen, pinned by the vectors that it sends through a layer."""

import pytest
import torch
import torch.nn.functional as nnf
from oracles import central_hessian, randn
from programs import Kernels, every_plan, mlp, navier_stokes, vectors_per_point
from torch import nn
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacfwd, jacrev, vmap


def scalar(f):
    return lambda x: f(x)[0]


@pytest.mark.parametrize(
    ("n", "m", "vectors"), [(1, 4, 3), (2, 3, 6), (2, 9, 6), (3, 20, 10), (10, 10, 21), (30, 1, 32)]
)
def test_full_hessian_takes_the_cheaper_of_taylor_and_adjoint(n, m, vectors):
    assert vectors_per_point(hessian, n, m) == vectors


def test_relu_hessian_computes_no_tangent_and_gives_zero_gradients():
    with_value = lambda f: lambda x: (f(x), hessian(f)(x))
    assert vectors_per_point(with_value, 2, 3, nn.ReLU) == 1
    net = mlp([2, 5, 5, 3], nn.ReLU)
    result = vmap(hessian(net))(randn(4, 2))
    assert_close(result, torch.zeros(4, 3, 2, 2, dtype=torch.float64))
    (result - 1).square().sum().backward()
    assert all(not layer.weight.grad.any() for layer in net[::2])


EYE = torch.eye(6, dtype=torch.float64)
TRACES = [
    torch.trace,
    lambda h: h.diagonal().sum(),
    lambda h: sum(h[i, i] for i in range(6)),
    lambda h: torch.einsum("ii", h),
    lambda h: (h * torch.eye(6)).sum(),
    lambda h: (h * EYE).sum(),
    lambda h: torch.diag(h).mean(),
    lambda h: h[range(6), range(6)].sum(),
    lambda h: h.flatten()[::7].sum(),
]


@pytest.mark.parametrize("trace", TRACES)
@pytest.mark.parametrize("outer", [jacfwd, jacrev])
def test_a_trace_is_one_combination_however_it_is_spelt(trace, outer):
    each_output = lambda f: lambda x: torch.stack([trace(h) for h in outer(jacrev(f))(x)])
    assert vectors_per_point(each_output, 6, 4) == 1 + 6 + 1


def test_a_closed_over_constant_that_changes_is_read_again():
    f, x, weights = scalar(mlp([6, 96, 96, 1])), randn(6), EYE.clone()
    contracted = vmap(lambda x: (hessian(f)(x) * weights).sum())
    for _ in range(2):
        expected = (central_hessian(f, x) * weights).sum()
        assert_close(contracted(x[None])[0], expected, rtol=1e-5, atol=1e-7)
        weights.normal_()
    weights.copy_(EYE).requires_grad_()
    (gradient,) = torch.autograd.grad(contracted(x[None]), weights)
    assert_close(gradient, central_hessian(f, x), rtol=1e-5, atol=1e-7)


def test_uses_outside_the_vmap_count_when_they_are_traced_too():
    outside = lambda g: jetfold.functionalize(lambda x: vmap(g)(x).diagonal(0, -2, -1).sum(-1))
    assert vectors_per_point(hessian, 6, 4, wrap=outside) == 8


def test_value_jacobian_and_hessian_share_one_propagation():
    assert vectors_per_point(navier_stokes, 2, 3, nn.SiLU) == 4


def test_an_outer_grad_goes_back_through_the_shared_propagation_once():
    net, x = mlp([2, 96, 96, 3], nn.SiLU), randn(7, 2)

    def loss(weights):
        f = lambda x: jetfold.functional_call(net, weights, x)
        return vmap(navier_stokes(f))(x).square().mean()

    weights = dict(net.named_parameters())
    with torch.no_grad(), Kernels(96) as kernels:
        found = grad(loss)(weights)
    assert kernels.rows == (4 + 4) * len(x)
    assert_close(list(found.values()), torch.autograd.grad(loss(weights), list(weights.values())))


def test_hessians_of_separate_outputs_share_one_propagation():
    def residual(f):
        part = lambda i: lambda x: f(x)[i]
        return lambda x: sum(hessian(part(i))(x).trace() * grad(part(i))(x)[i] for i in range(3))

    assert vectors_per_point(residual, 3, 3) == 5


def test_unused_directions_are_not_propagated():
    assert vectors_per_point(lambda f: lambda x: hessian(f)(x)[:, 3, 3], 20, 5) == 3
    assert vectors_per_point(lambda f: lambda x: jacrev(f)(x)[:, 3], 20, 30) == 2
    assert vectors_per_point(lambda f: lambda x: jacfwd(f)(x)[7], 20, 30) == 2
    assert vectors_per_point(lambda f: lambda x: jacfwd(f)(x).sum(1), 20, 30) == 2


def test_third_order_needs_one_vector_for_each_derivative():
    def kdv(f):
        u = scalar(f)
        third = jacrev(jacrev(jacrev(u)))
        return lambda x: grad(u)(x)[1] + 6 * u(x) * grad(u)(x)[0] + third(x)[0, 0, 0]

    assert vectors_per_point(kdv, 2, 1) == 4  # u, u_x, u_xx, and u_t + u_xxx


def test_fourth_order_by_scalar_gradients_needs_five_vectors():
    def fourth(f):
        g = grad(grad(grad(grad(lambda t: f(t[None])[0]))))
        return lambda x: g(x[0])

    assert vectors_per_point(fourth, 1, 1) == 5


def test_an_inner_hessian_keeps_only_what_the_outer_one_is_asked_for():
    contracted = lambda f: lambda x: torch.einsum("iijj", hessian(hessian(scalar(f)))(x))
    assert vectors_per_point(contracted, 5, 1) == 27


USES_OF_HIGHER_ORDERS = [
    lambda t: t[0, 1, 2, 0],
    lambda t: torch.einsum("oiij->oj", t),
    lambda t: t[1, 0, 0] - 2 * t[0, 1, 2] + t[0].sum((0, 1)),
    lambda t: (t[:, 0] * t[:, :, 1]).sum(),
]


@pytest.mark.parametrize("use", USES_OF_HIGHER_ORDERS)
@pytest.mark.parametrize("levels", ["rrr", "ffr", "frf"])
def test_every_plan_keeps_the_used_entries_of_a_third_derivative(use, levels):
    third, x = mlp([3, 4, 4, 2]), randn(3)
    for level in levels:
        third = (jacfwd if level == "f" else jacrev)(third)
    results, _ = every_plan(lambda x: use(third(x)), x)
    assert len(results) > 2
    for (result,) in results.values():
        assert_close(result, use(third(x)))


@pytest.mark.parametrize("n", [2, 3, 5])
def test_biharmonic_operator_sends_each_mixed_derivative_once(n):
    biharmonic = lambda f: jetfold.laplacian(jetfold.laplacian(scalar(f)))
    assert vectors_per_point(biharmonic, n, 1, points=300) == 2 + 2 * n + n * (n + 1) // 2


class Skewed(torch.autograd.Function):
    """The identity, with a backward rule that makes a Hessian asymmetric."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * torch.tensor([1.0, 3.0])

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


def hooked(x):
    y = x * 1.0
    y.register_hook(lambda g: g * torch.tensor([1.0, 3.0]))
    return y


@pytest.mark.parametrize("skew", [Skewed.apply, hooked])
def test_symmetry_is_not_used_across_a_custom_rule(skew):
    second = hessian(lambda x: (lambda y: y[0] * y[1])(skew(x)))
    results, _ = every_plan(second, randn(2))
    assert list(results) == ["as written"]
    assert_close(second(randn(2)), torch.tensor([[0.0, 1.0], [3.0, 0.0]]).double())


@pytest.mark.parametrize("skew", [Skewed.apply, hooked])
def test_levels_do_not_commute_across_a_custom_rule(skew):
    f, x = lambda x: skew(x).sum() ** 3, randn(2)
    expected = 6 * torch.tensor([1.0, 3.0]).double()[:, None].expand(2, 2, 2)
    for (result,) in every_plan(jacfwd(jacrev(jacfwd(f))), x)[0].values():
        assert_close(result, expected)


def test_symmetry_is_not_used_when_the_function_closes_over_the_outer_variable():
    second = jacfwd(lambda x: grad(lambda y: y[0] * x[1] + y[0] * y[1])(x))
    assert_close(second(randn(2)), torch.tensor([[0.0, 2.0], [1.0, 0.0]]).double())


def test_a_detach_between_levels_stops_the_outer_one():
    second = jacfwd(lambda x: jacrev(lambda y: (y**3).sum())(x.detach()))
    assert not second(randn(2)).any()


def test_the_spelling_of_a_layer_does_not_matter():
    w1, w2, x = torch.randn(512, 2), torch.randn(3, 512), torch.randn(10_000, 2)
    spellings = [
        lambda w, x: nnf.linear(x, w),
        lambda w, x: w @ x,
        torch.mv,
        lambda w, x: x.unsqueeze(0).mm(w.t()).squeeze_(0),
    ]
    programs = set()
    for layer in spellings:
        jacobian = vmap(jacrev(lambda x, layer=layer: layer(w2, layer(w1, x).relu())))
        programs.add(code := jetfold.make_fx(jacobian)(x).code)
        assert not any(name in code for name in ("bmm", "clone", "copy"))
        assert jetfold.explain(jacobian, x).copies == 0
    assert len(programs) == 1


def test_a_tensor_returned_twice_is_differentiated_once():
    net, x = mlp([4, 8, 8, 3]), randn(5, 4)
    counts = []
    for f in (net, lambda x: (y := net(x), y)):
        with Kernels() as kernels:
            vmap(jacrev(f))(x)
        counts.append(kernels.calls["mm"] + kernels.calls["addmm"] + kernels.calls["bmm"])
    assert counts[0] == counts[1] > 0


def test_a_hessian_too_large_for_memory_is_refused_at_once():
    with pytest.raises(RuntimeError, match=r"4,000.0 GB.*hvp"):
        hessian(lambda x: x.sin().sum())(torch.randn(1_000_000))


def test_a_training_step_is_planned_with_its_backward_pass():
    net, x = mlp([3, 128, 128, 128, 4], dtype=torch.float32), torch.randn(2048, 3)
    report = str(jetfold.explain(vmap(hessian(net)), x))
    assert "plan: Taylor" in report and "with a backward pass" in report
    with torch.no_grad():
        assert "with a backward pass" not in str(jetfold.explain(vmap(hessian(net)), x))


def test_an_evaluation_does_not_decide_the_plan_of_a_later_training_step():
    net, x = mlp([3, 128, 128, 128, 4], dtype=torch.float32), torch.randn(2048, 3)
    with torch.no_grad(), Kernels() as evaluation:
        jetfold.functionalize(vmap(hessian(net)))(x)
    with Kernels() as step:
        jetfold.functionalize(vmap(hessian(net)))(x)
    assert evaluation.calls["bmm"] > step.calls["bmm"] == 0
