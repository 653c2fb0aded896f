"""Elementwise functions, activations, rounding, logic and complex numbers."""

import math

import pytest
import torch
import torch.nn.functional as nnf
from oracles import check_operation, randn
from torch import special
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning")


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def derivatives(f, x, order):
    """The order-th derivative at each entry, by forward mode and by reverse mode."""
    forward = reverse = f
    for _ in range(order):
        forward = lambda x, g=forward: jetfold.jvp(g, (x,), (torch.ones_like(x),))[1]
        reverse = jetfold.grad(reverse)
    return forward(x), jetfold.vmap(reverse)(x)


LINE = [-9.0, -3.5, -1.3, -0.2, 0.4, 0.8, 2.6, 9.0]
POSITIVE, UNIT = [0.4, 0.9, 1.7, 9.0], [0.2, 0.45, 0.8]
SMOOTH = {
    "exponentials": ([torch.expm1, torch.exp2, torch.sinh, torch.cosh, torch.tan], LINE[1:-1]),
    "logarithms": ([torch.log1p, torch.log2, torch.log10, special.entr], POSITIVE),
    "inverses": ([torch.asin, torch.acos, torch.atanh, lambda x: (x + 1).acosh()], UNIT),
    "quantiles": ([torch.erfinv, special.ndtri, torch.logit, lambda x: x.logit(0.3)], UNIT),
    "bounded": ([torch.atan, torch.asinh, torch.erfc, nnf.logsigmoid, torch.deg2rad], LINE),
    "sinc": ([torch.sinc, special.spherical_bessel_j0], LINE),
    "tails": ([special.log_ndtr, lambda x: special.erfcx(x.abs())], LINE),
    "gamma": ([torch.lgamma, torch.digamma, lambda x: (x + 1).mvlgamma(3)], POSITIVE),
    "zeta": ([lambda x: special.zeta(3, x), lambda x: x.polygamma(2)], POSITIVE),
    "bessel_i": ([torch.i0, special.i1, special.i0e, special.i1e], LINE[1:-1]),
    "bessel_k": ([special.modified_bessel_k0, special.scaled_modified_bessel_k1], POSITIVE),
    "bessel_jy": ([special.bessel_j0, special.bessel_j1, special.bessel_y0], POSITIVE[:3]),
    "polynomials": (
        [
            lambda x: special.chebyshev_polynomial_t(x, 4) + special.hermite_polynomial_h(x, 3),
            lambda x: special.legendre_polynomial_p(x, 3) + special.laguerre_polynomial_l(x, 4),
            lambda x: special.shifted_chebyshev_polynomial_v(x, 3),
        ],
        UNIT,
    ),
    "units": ([nnf.elu, nnf.selu, nnf.mish, nnf.hardswish, lambda x: nnf.celu(x, 2)], LINE),
    "gates": ([nnf.leaky_relu, nnf.relu6, nnf.hardsigmoid, nnf.glu, nnf.rrelu], LINE),
    "shrinks": ([nnf.softshrink, nnf.hardshrink, lambda x: nnf.threshold(x, 0.5, 2)], LINE),
    "rounding": ([torch.frac, torch.frexp, torch.nan_to_num, lambda x: x * x.floor()], LINE[1:-1]),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_function_of_one_argument(name):
    functions, points = SMOOTH[name]
    # The doubling and the sine let each kernel write over its argument, and curve the linear ones.
    curved = lambda y: [v.sin() for v in y] if isinstance(y, tuple) else y + y.sin() / 100
    check_operation(lambda x: [curved(f(x * 2)) for f in functions], tensor(points) / 2)


PAIRS = {
    "log_sums": lambda a, b: (torch.logaddexp(a, b), torch.logaddexp2(a, b)),
    "xlogy": lambda a, b: (torch.xlogy(a, b.exp()), special.xlog1py(a, b.exp())),
    "angles": lambda a, b: (torch.atan2(a, b), torch.hypot(a, b)),
    "igamma": lambda a, b: (torch.igamma(a.exp(), b.exp()), torch.igammac(a.exp(), b.exp())),
    "extrema": lambda a, b: (a.maximum(b) * a.fmin(b), a.minimum(b).sin() * a.fmax(b)),
    "clamps": lambda a, b: a.clamp(b, b + 1) * a.clamp(min=b) * a.clamp(max=b) * a.clamp(b, -b),
    "remainders": lambda a, b: (a % b) * a.fmod(b) * a.copysign(b) + a * (a // b).detach(),
    "blends": lambda a, b: a.lerp(b, a).addcmul(a, b, value=2).addcdiv(a, b.exp()).ldexp(b),
    "prelu": lambda a, b: nnf.prelu(a, b).sin(),
    "linspace": lambda a, b: torch.linspace(a.sum(), b.sum(), 4, dtype=a.dtype).sin(),
    "polar": lambda a, b: torch.polar(a, b) * torch.complex(a, b).conj(),
}


@pytest.mark.parametrize("name", PAIRS)
def test_function_of_two_arguments(name):
    check_operation(PAIRS[name], randn(2, 3), randn(3))


def _write_parts(z):
    w = z * z
    w.real.mul_(2)
    torch.view_as_real(w)[0, 1] = z[1].imag
    return w * z


@pytest.mark.parametrize(
    "f",
    [
        lambda z: (z.abs(), z.angle(), z.sgn(), z.abs() ** 2, z.real * z.conj().imag),
        lambda z: torch.view_as_complex(torch.view_as_real(z).sin()),
        lambda z: z.asin() + z.acos() * z.asinh() + z.acosh() * z.atan() + z.sinc() + z.log1p(),
        lambda z: (z.cumprod(0), z.prod(), z.logcumsumexp(0), z.std(), z.norm(3), z.lerp(z[0], z)),
        _write_parts,
    ],
)
def test_complex(f):
    check_operation(f, torch.complex(randn(5), randn(5)), order=2)


@pytest.mark.parametrize(
    "f",
    [
        *(nnf.leaky_relu, nnf.hardtanh, nnf.relu6, nnf.hardsigmoid, nnf.hardswish, nnf.selu),
        *(nnf.softshrink, nnf.hardshrink, torch.frac, torch.round, torch.nan_to_num, special.i0e),
        lambda x: nnf.threshold(x, 1, 5),
        lambda x: nnf.celu(x, 2),
        lambda x: nnf.prelu(x, x[0] / 7),
        lambda x: x.clamp(0, 1),
        lambda x: x.clamp(1, 1),
        lambda x: x.clamp(x.flip(0), x.flip(0) * 2),
        lambda x: x.maximum(x.flip(0)) + 3 * x.minimum(x.abs()),
        lambda x: x.fmax(x.abs()) + 3 * x.fmin(x.relu()),
        lambda x: x.copysign(-x) + x.atan2(x.relu()),
        lambda x: x.remainder(x.abs() + 1) + x.fmod(3),
        lambda x: x.logit(0.25),
        lambda x: torch.complex(x, x).abs() + torch.complex(x, -x).angle(),
    ],
)
def test_slopes_at_kinks_are_autograds(f):
    x = tensor([-3, -1, -0.5, 0, 0, 0.25, 0.5, 1, 3, 6]).requires_grad_()
    weights = randn(10)
    (expected,) = torch.autograd.grad(f(x), x, weights)
    for jacobian in (jetfold.jacrev, jetfold.jacfwd):
        assert_close(weights @ jacobian(f)(x.detach()), expected)


ZERO = tensor(0.0)
LIMITS = {
    "sinc": (torch.sinc, [0, 1e-12], [0, -(math.pi**2) / 3, 0, math.pi**4 / 5]),
    "i1": (special.i1, [0, 1e-12], [1 / 2, 0, 3 / 8, 0]),
    "j1": (special.bessel_j1, [0], [1 / 2, 0, -3 / 8]),
    "logsigmoid at 0": (nnf.logsigmoid, [0], [1 / 2, -1 / 4, 0, 1 / 8]),
    "logaddexp at a tie": (lambda x: torch.logaddexp(x, ZERO), [0], [1 / 2, 1 / 4, 0]),
    "logaddexp far above": (lambda x: torch.logaddexp(x, ZERO), [1e3, 1e30], [1, 0, 0]),
    "logaddexp with -inf": (lambda x: torch.logaddexp(x, ZERO - math.inf), [2], [1, 0, 0]),
    "xlogy of 0": (lambda y: torch.xlogy(ZERO, y), [0, 2], [0, 0, 0]),
    "xlog1py of 0": (lambda y: special.xlog1py(ZERO, y), [-1], [0, 0]),
    "mish far right": (nnf.mish, [100, 1e4], [1, 0, 0]),
    "mish far left": (nnf.mish, [-100, -1e4], [0, 0, 0]),
    "celu far right": (nnf.celu, [100, 1e4], [1, 0, 0]),
    "elu at its kink": (nnf.elu, [0], [1, 0]),
    "logsigmoid far left": (nnf.logsigmoid, [-100, -1e4], [1, 0, 0]),
    "log_ndtr far right": (special.log_ndtr, [40, 1e4], [0, 0, 0]),
    "square of abs": (lambda x: x.abs() ** 2 + torch.complex(x, x).abs().square(), [0], [0, 6, 0]),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(name):
    f, points, expected = LIMITS[name]
    for order, value in enumerate(expected, 1):
        for actual in derivatives(f, tensor(points), order):
            assert_close(actual, tensor([value] * len(points)))


@pytest.mark.parametrize(
    ("f", "x", "order", "expected"),
    [
        (torch.expm1, -60, 1, math.exp(-60)),
        (nnf.elu, -60, 1, math.exp(-60)),
        (torch.asinh, 1e200, 1, 1e-200),
        (lambda x: torch.atan2(x, x.detach()), 1e-200, 1, 5e199),
        (special.erfcx, 1e7, 1, -1e-14 / math.sqrt(math.pi)),
        (special.log_ndtr, -1e7, 1, 1e7),
        (special.log_ndtr, -1e7, 2, -1),
        # ∂P/∂α tends to -E₁(x) as α tends to 0.
        (lambda a: torch.igamma(a, ZERO + 1), 1e-12, 1, -0.21938393439552),
    ],
)
def test_small_and_large_slopes_keep_their_digits(f, x, order, expected):
    for actual in derivatives(f, tensor([x]), order):
        assert_close(actual, tensor([expected]), rtol=1e-9, atol=0)


def test_a_missing_derivative_raises_only_when_it_is_needed():
    s, q = tensor([2.0, 3.0]).requires_grad_(), tensor([1.0, 2.0])
    assert_close(jetfold.vmap(special.zeta)(s, q), special.zeta(s, q))
    with pytest.raises(jetfold.UnsupportedError, match=r"zeta.*test_elementwise"):
        jetfold.grad(lambda s: special.zeta(s, q).sum())(s)
    with pytest.raises(jetfold.UnsupportedError, match="zeta"):
        jetfold.vmap(special.zeta)(s, q).sum().backward()


def test_rounding_backpropagates_zeros():
    x = randn(3).requires_grad_()
    jetfold.vmap(lambda x: x.floor())(x).sum().backward()
    assert_close(x.grad, torch.zeros_like(x))


def test_logic_and_integers_under_vmap():
    def f(x, n):
        return (
            *(x.isnan(), x.isinf(), x.isfinite(), x.signbit(), x.isposinf(), x.isclose(x.round())),
            *(x.logical_and(n), x.logical_xor(n), x.logical_not(), x.count_nonzero(), n.any()),
            *(n ^ 5, n << 2, n >> 1, n.gcd(n + 4), n // 3, n % -3, n.clamp(0.5), n.log1p()),
            *(torch.isin(n, n[:2] + 1), torch.isin(n, torch.arange(3)), (x > 0).all(0, True)),
        )

    x = tensor([[0, -0.0, math.nan, 1.5], [math.inf, -math.inf, 2, -1]])
    n = torch.tensor([[0, 1, 2, 7], [-4, -3, 0, 6]])
    expected = [torch.stack(column) for column in zip(*map(f, x, n), strict=True)]
    assert_close(jetfold.vmap(f)(x, n), expected, equal_nan=True)


def _mixture(x):
    y = nnf.mish(x) + nnf.leaky_relu(x).sinc() + x.clamp(-1, 1).logaddexp(x) + nnf.hardtanh(x)
    return y.cumprod(0).sort().values.norm() + y.std() + y.amax()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precision_and_the_meta_device(dtype):
    x = torch.tensor([[0.5, -0.25, 1.5], [2.0, 0.75, -1.5]], dtype=dtype)
    slope = jetfold.vmap(jetfold.grad(_mixture))
    tolerance = 8 * torch.finfo(dtype).eps
    assert_close(slope(x), slope(x.double()).to(dtype), rtol=tolerance, atol=4 * tolerance)
    curvature = jetfold.vmap(jetfold.hessian(_mixture))(x.to("meta"))
    assert (curvature.shape, curvature.dtype, curvature.is_meta) == ((2, 3, 3), dtype, True)


def test_foreach():
    def step(a, b):
        xs = torch._foreach_add([a, b], [b.sum(), a.sum()], alpha=0.5)
        torch._foreach_mul_(xs, [2.0, 3.0])
        torch._foreach_addcdiv_(xs, [a, b], torch._foreach_exp([a, b]), -0.1)
        torch._foreach_lerp_(xs, torch._foreach_pow(2.0, xs), 0.01)
        return torch._foreach_norm(xs), torch._foreach_mul(xs, a[0, 0])

    check_operation(step, randn(2, 2) / 4, randn(3) / 4, order=2)
    with pytest.raises(RuntimeError, match="one length"):
        jetfold.vmap(lambda x: torch._foreach_add([x, x], [x]))(randn(2))
