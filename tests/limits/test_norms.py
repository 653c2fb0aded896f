"""Smooth functions of a norm at 0, judged by their series in the norm's square."""

import math

import pytest
import torch
from oracles import central_hessian, randn
from torch.autograd import functional
from torch.testing import assert_close

import jetfold
from jetfold import explain, grad, hessian, jacfwd, jacrev, vmap
from jetfold._runtime.program import Program

ZERO, EYE = torch.zeros(3, dtype=torch.float64), torch.eye(3, dtype=torch.float64)
SECOND = [
    hessian,
    lambda f: jacrev(jacrev(f)),
    lambda f: jacfwd(jacfwd(f)),
    lambda f: jacrev(jacfwd(f)),
    lambda f: lambda x: vmap(lambda v: jetfold.jvp(grad(f), (x,), (v,))[1])(EYE),
]


def matern(r, length=1.0):
    return (1 + 5**0.5 * r / length + 5 * r**2 / (3 * length**2)) * (-(5**0.5 / length) * r).exp()


CURVATURES = {
    "cosine": (lambda r: (r / 2).cos(), -1 / 4),
    "matern": (matern, -5 / 3),
    "sinc": (lambda r: (r / math.pi).sinc(), -1 / 3),
    "wendland": (lambda r: (1 - r).relu() ** 4 * (4 * r + 1), -20),
    "series": (lambda r: torch.where(r < 1e-3, 1 - r * (r + 0) / 6, (r + 1).log()), -1 / 3),
    "two slopes": (lambda r: r * r.tanh(), 2),
    "log cosh": (lambda r: 3 * r.cosh().log() + 2, 3),
    "rounded slope": (lambda r: (r + math.pi).cos(), 1),
    "moved": (lambda r: (r[None, None] * torch.arange(3)).T[1:].cos().sum(), -5),
}


@pytest.mark.parametrize("name", CURVATURES)
def test_the_curvature_is_the_limit_by_every_nesting(name):
    f, curvature = CURVATURES[name]
    for second in SECOND:
        assert_close(second(lambda x: f(x.norm()))(ZERO), curvature * EYE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_length_scale_has_its_limit(dtype):
    lengths = torch.linspace(0.05, 7, 200, dtype=dtype)
    laplacian = jetfold.laplacian(lambda x, length: matern(x.norm(), length))
    assert_close(vmap(laplacian, (None, 0))(ZERO.to(dtype), lengths), -5 / lengths**2)


NORMS = {
    "abs": (lambda x: x[0].abs(), lambda x: x[0] ** 2),
    "complex": (lambda x: torch.complex(x[0], x[1]).abs(), lambda x: x[:2].square().sum()),
    "std": (torch.std, torch.var),
    "dist": (lambda x: torch.dist(x * 2, ZERO), lambda x: 4 * x @ x),
    "cdist": (lambda x: torch.cdist(x[None], ZERO[None]), lambda x: x @ x),
    "wide": (lambda x: torch.cdist(x.repeat(1, 3), ZERO.repeat(1, 3)), lambda x: 3 * x @ x),
    "pdist": (lambda x: torch.pdist(torch.stack([x, -x])), lambda x: 4 * x @ x),
}


@pytest.mark.parametrize("name", NORMS)
def test_every_kind_of_norm(name):
    norm, square = NORMS[name]
    expected = functional.hessian(square, ZERO) * (-5 / 6)
    assert_close(hessian(lambda x: matern(norm(x)).sum())(ZERO), expected)


def guarded_root(s):
    return torch.where(s > 0, torch.where(s > 0, s, 1).sqrt(), 0)


ROOTS = {
    "sqrt": lambda x: (x * x).sum().sqrt(),
    "power": lambda x: (x[0] ** 2 + x[1].square() + x[2] ** 2) ** 0.5,
    "product": lambda x: torch.sqrt(x @ x),
    "scaled": lambda x: (3 * ((2 * x) ** 2 / torch.full_like(x, 4)).mean()).sqrt(),
    "hypot": lambda x: x[0].hypot(x[1]).hypot(x[2]),
    "summed": lambda x: sum(c * c for c in x).sqrt(),
    "weighted": lambda x: (EYE.diag() * x**2).sum().sqrt(),
    "weighted first": lambda x: (EYE.diag() * x * x).sum().sqrt(),
    "guarded": lambda x: guarded_root(x @ x),
    "filled": lambda x: (x @ x).masked_fill(x @ x == 0, 1).pow(0.5).masked_fill(~(x @ x > 0), 0),
    "guarded once": lambda x: torch.where(x @ x > 0, (x @ x).sqrt(), 0),
    "guarded norm": lambda x: torch.where(x.norm() <= 0, 0, x.norm()),
}


@pytest.mark.parametrize("name", ROOTS)
@pytest.mark.parametrize(
    ("f", "curvature"),
    [(matern, -5 / 3), (lambda r: r**3, 0), (lambda r: r * r * r, 0), (torch.square, 2)],
)
def test_a_norm_may_be_spelt_out(f, curvature, name):
    g, x = lambda x: f(ROOTS[name](x)), torch.stack([ZERO, randn(3)])
    for first in (jacfwd, jacrev):
        assert_close(vmap(first(g))(x), vmap(first(lambda x: f(x.norm())))(x))
    for second in SECOND:
        assert_close(second(g)(ZERO), curvature * EYE)


@pytest.mark.parametrize("mode", [jacfwd, jacrev])
def test_the_kink_of_a_root_has_no_slope(mode):
    f = lambda x, centre: (ROOTS["sqrt"](x) - centre).cos()
    smooth, kinked = vmap(mode(f), (None, 0))(ZERO, EYE[1, :2])
    assert not smooth.any() and kinked.isnan().all()
    assert mode(ROOTS["sqrt"])(ZERO).isnan().all()


@pytest.mark.parametrize("norm", [torch.norm, ROOTS["sqrt"], ROOTS["guarded"]])
def test_a_guarded_function_has_its_limit_unless_it_has_a_kink_or_a_step(norm):
    def curvature(f, at_zero):
        return hessian(lambda x: torch.where(norm(x) > 0, f(norm(x)), at_zero))(ZERO)

    assert_close(curvature(torch.cos, 1), -EYE)
    assert not curvature(torch.cos, 0).any()
    assert not curvature(torch.exp, 1).any()
    smooth, kinked = curvature(lambda r: r * (r + EYE[1, :2]), 0)
    assert_close(smooth, 2 * EYE)
    assert not kinked.any()


def test_a_guarded_root_keeps_its_kinks_and_still_hides_nan():
    root = ROOTS["guarded"]
    assert not hessian(lambda x: root(x) + root(x) ** 2)(ZERO).any()
    f = lambda x: (matern(root(x)),) * 2
    slopes = jacfwd(jacfwd(f, has_aux=True), has_aux=True)
    curvatures, values = vmap(slopes)(torch.stack([ZERO, ZERO * math.nan]))
    assert_close(curvatures[0], -5 / 3 * EYE)
    assert values.tolist() == [1, 1]


@pytest.mark.parametrize("weigh", [torch.mul, torch.div])
def test_a_light_cone_is_not_a_norm_of_zero(weigh):
    root = lambda x, metric: weigh(x**2, metric).sum().sqrt()
    curvature, metric = hessian(lambda *args: root(*args).cos()), EYE[0] - EYE[1] + EYE[2]
    assert curvature(EYE[0] + EYE[1], metric).isnan().any()
    assert_close(curvature(ZERO, metric.abs()), -EYE)
    assert vmap(lambda x: root(x, metric) ** 2)(EYE).isnan().tolist() == [False, True, False]


def test_a_weight_of_zero_spoils_no_guard():
    s = lambda x: (x**2 * EYE[0]).sum()
    f = lambda x: torch.where(s(x) > 1e-9, s(x).sqrt().cos(), 1 - s(x) / 2)
    assert_close(jacfwd(jacfwd(f))(EYE[1]), -EYE[0].diag())


def test_a_norm_may_go_on_through_a_root():
    for root in (lambda r: r.hypot(EYE[0, 0]), lambda r: (r.tanh() ** 2 + 1).sqrt()):
        assert_close(hessian(lambda x, root=root: root(x.norm()))(ZERO), EYE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("order", [2, 4])
def test_a_distance_that_is_zero_only_up_to_rounding(order, dtype):
    """The error is largest where the series hands over to the rules."""

    def series(x):
        s = 5 * x @ x
        return -s / 6 + s**2 / 24 - s**2.5 / 45 + s**3 / 144

    def operator(f):
        return vmap(jetfold.laplacian(f if order == 2 else jetfold.laplacian(f)))

    x = torch.logspace(-9, -2, 15, dtype=torch.float64)[:, None] * EYE[0]
    found, bound = operator(lambda x: matern(x.norm()))(x.to(dtype)), torch.finfo(dtype).eps
    assert_close(found.double(), operator(series)(x), rtol=4 * bound ** (1 / order), atol=0)


def test_a_step_at_zero_is_kept():
    f = lambda x: (x.norm().cos() + (x.norm() > 0),) * 2
    curvature, value = jacfwd(grad(f, has_aux=True), has_aux=True)(EYE[0] * 1e-9)
    assert value == 2
    assert_close(curvature, -EYE)


def test_a_small_distance_is_not_zero_for_a_short_length():
    x, length = EYE[0] + EYE[1], 1e-10
    expected = hessian(lambda x: matern(x.norm()))(x)
    assert_close(hessian(lambda x: matern(x.norm(), length))(x * length) * length**2, expected)


def test_a_square_may_cancel_the_curvature():
    assert not hessian(lambda x: (x.norm().cos() + x.norm() ** 2 / 2).exp())(ZERO).any()


def test_the_fourth_derivative():
    fourth = lambda f: hessian(hessian(f))(ZERO)
    series = lambda s: 1 - 5 / 6 * s + 25 / 24 * s * s
    assert_close(fourth(lambda x: matern(x.norm())), fourth(lambda x: series(x @ x)))
    product = lambda x: (x[0].abs() + 1) * (x[1].abs() + 1) * (-x[0].abs() - x[1].abs()).exp()
    assert_close(fourth(product)[0, 0, 1, 1], torch.tensor(1.0).double())


def test_a_rotation_about_the_identity_to_third_order():
    def quaternion(w):
        angle = w.norm(keepdim=True, dim=0)
        return torch.cat([(angle / 2).cos(), (angle / (2 * math.pi)).sinc() * w / 2])

    series = lambda w: torch.cat([(1 - w @ w / 8)[None], (1 - w @ w / 24) * w / 2])
    assert_close(jacfwd(hessian(quaternion))(ZERO), jacfwd(hessian(series))(ZERO))


def test_a_kernel_matrix_with_its_diagonal():
    x, weights = randn(3, 2), randn(3, 3)
    f = lambda y: (matern((y[:, None] - x).norm(dim=-1), 0.7) * weights).sum()
    assert_close(hessian(f)(x), central_hessian(f, x), rtol=1e-5, atol=1e-5)


def test_the_limit_backpropagates_to_parameters_and_points():
    length = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    jetfold.laplacian(lambda x: matern(x.norm(), length))(ZERO).backward()
    assert_close(length.grad, 10 / length.detach() ** 3)
    by_length = grad(lambda length: jetfold.laplacian(lambda x: matern(x.norm(), length))(ZERO))
    assert_close(by_length(length.detach()), length.grad)

    slope, x = grad(lambda x: x.norm().cos()), ZERO.clone()
    assert not slope(x).any()
    slope(x.requires_grad_())[1].backward()
    assert_close(x.grad, -EYE[1])


@pytest.mark.parametrize(
    "f",
    [lambda r: r, lambda r: (-r).exp(), lambda r: r.cos() + 1e-9 * r, lambda r: (r - 1).cos()],
)
def test_a_kink_has_zero_derivatives(f):
    assert not hessian(lambda x: f(x.norm()))(ZERO).any()


def test_kinks_and_smooth_entries_side_by_side():
    centres = torch.tensor([0.0, 0.5], dtype=torch.float64)
    found = hessian(lambda x: (-((x.norm() - centres) ** 2)).exp())(ZERO)
    assert_close(found, torch.stack([-2 * EYE, 0 * EYE]))


@pytest.mark.parametrize(
    "f",
    [
        lambda r, w: (r * w).sin() / r,
        lambda r, w: torch.where(r > w - 9, w / r, 0).cos(),
        lambda r, w: (r + w - 2) ** 2.5,
        lambda r, w: r**w * (r * w).log(),
    ],
)
def test_a_pole_at_zero_spoils_nothing_elsewhere(f):
    x, w = randn(3), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    g = lambda x: f(x.norm(), w)
    results = hessian(g)(x), functional.hessian(g, x, create_graph=True)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(h.sum(), w) for h in results))


def dragged(x, norm):
    for _ in range(6):
        x = x - 0.1 * x * norm(x)
    return x


DECAY = torch.rand(5)


@pytest.mark.parametrize(
    ("transform", "f"),
    [
        (grad, lambda x, norm: matern(norm(x))),
        (hessian, lambda x, norm: 1 / norm(x) ** 7 + (-norm(x) * DECAY).exp()),
        (hessian, lambda x, norm: (norm(x) * DECAY).sin() / norm(x)),
        (hessian, lambda x, norm: x / (1 + norm(x))),
        (hessian, dragged),
    ],
)
def test_what_needs_no_limit_pays_for_none(transform, f, monkeypatch):
    function = transform(lambda x: f(x, torch.norm).sum())
    flops = explain(function, torch.rand(3)).flops
    monkeypatch.setattr("jetfold._limits.rewrite.is_norm", lambda x: False)
    assert flops == explain(function, torch.rand(3)).flops


def test_a_call_that_meets_no_zero_only_looks_for_one():
    x, y = randn(50, 3), randn(40, 3)
    kernel = lambda norm: vmap(jetfold.laplacian(lambda x: norm(x - y).cos().sum()))
    watched = explain(kernel(lambda d: d.norm(dim=1)), x).flops
    assert watched < 1.1 * explain(kernel(lambda d: ((d * d).sum(1) + 1e-9).sqrt()), x).flops


@pytest.mark.parametrize("wrap", [lambda f: f, jetfold.jit])
def test_a_zero_may_come_in_any_call_and_any_tile(wrap):
    x, y = randn(30, 3), randn(4, 3)
    pair = jetfold.laplacian(lambda x, y: (x - y).norm().cos())
    f = wrap(vmap(vmap(pair, (None, 0)), (0, None), chunk_size=8))
    apart = f(x, y)
    met = f(torch.cat([x[:-1], y[2:3]]), y)
    assert met[-1, 2] == -3
    assert_close(met[:-1], apart[:-1])
    assert_close(f(x, y), apart)


def test_the_limit_through_a_closure_a_module_and_a_hook():
    f, calls = lambda x: x.norm().cos(), []
    assert_close(jetfold.vjp(grad(f), ZERO)[1](EYE[0])[0], -EYE[0])
    assert_close(jetfold.linearize(grad(f), ZERO)[1](EYE[0]), -EYE[0])
    assert_close(jetfold.make_fx(hessian(f))(ZERO)(ZERO), -EYE)

    def hooked(x, w):
        w = w * 1
        w.register_hook(calls.append)
        return (w * hessian(f)(x)).sum()

    assert_close(grad(hooked, 1)(ZERO, EYE), -EYE)
    assert len(calls) == 1


def mixture(x):
    r, total = x.norm(), 0
    for weight in torch.ones(80, dtype=torch.float64):
        total = total + (r * weight).cos() * weight.exp().log() / weight
    return total


@pytest.mark.parametrize(
    ("f", "curvature"),
    [
        (lambda x: torch.stack([x.norm(), 2 * (2 * x).norm()]).cos().sum(), -17),
        (lambda x: vmap(matern)(torch.stack([x, x]).norm(dim=1)).sum(), -10 / 3),
        (mixture, -80),
    ],
)
def test_the_function_may_go_on_past_a_join_or_inside_a_map_or_a_loop(f, curvature):
    assert_close(hessian(f)(ZERO), curvature * EYE)


def rolled(step, x):
    for _ in range(40):
        x = step(x)
    return x


def counted(step, x):
    body = lambda i, x: (i + 1, step(x))
    return torch.while_loop(lambda i, x: i < 40, body, (torch.tensor(0), x))[1]


def branched(step, x):
    return rolled(lambda x: torch.cond(x.sum() < 9, step, torch.neg, (x,)), x)


@pytest.mark.parametrize("loop", [rolled, counted, branched])
def test_a_loop_has_the_limits_of_every_order_around_it(loop):
    fifth = lambda step: jacfwd(hessian(hessian(lambda x: loop(step, x)[0])))(ZERO[:1])
    series = lambda s: 1 - s / 2 + s * s / 24
    assert_close(fifth(lambda x: x * x.norm().cos()), fifth(lambda x: x * series(x @ x)))


def test_a_loop_gives_the_limits_of_the_derivatives_inside_it():
    step = lambda x: x + jetfold.laplacian(lambda y: (y - 1).norm().cos())(x) / 3
    for start in (randn(3), ZERO + 1):
        expected = start
        for _ in range(40):
            expected = step(expected)
        assert_close(vmap(lambda x: rolled(step, x))(start[None])[0], expected)


def test_the_plain_program_comes_back_once_no_call_meets_a_zero(monkeypatch):
    f, programs, run = hessian(lambda x: x.norm().cos()), [], Program.forward
    monkeypatch.setattr(Program, "forward", property(lambda x: programs.append(x) or run.func(x)))
    for _ in range(30):
        f(ZERO)
    assert len(programs) == 33
    for _ in range(20):
        f(EYE[0])
    assert programs[-1] is programs[0] is not programs[1]


@pytest.mark.parametrize("norm", [torch.norm, ROOTS["sqrt"]])
def test_values_that_python_has_read_keep_their_limits(norm):
    def f(x):
        r = norm(x)
        assert r < 1
        return torch.linalg.cholesky(matern(r) * EYE).trace()

    assert_close(jacrev(grad(f))(ZERO), -2.5 * EYE)
    assert_close(jetfold.jvp(grad(f), (ZERO,), (EYE[0],))[1], -2.5 * EYE[0])
