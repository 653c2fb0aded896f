"""PyTorch's other machinery, inside a transform and around it."""

import pytest
import torch
from oracles import randn
from programs import script
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, functional, gradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from tracing.eager import check, names

import jetfold
from jetfold import _torch

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")


def energy(x):
    return x.sin().prod()


LIBRARY_CALLS = {
    "vmap": lambda x: torch.vmap(torch.dot)(x, x),
    "grad": lambda x: torch.func.grad(energy)(x),
    "jacrev": lambda x: torch.func.jacrev(lambda a, b: a * b.sin(), 1)(x[0], x[1]),
    "jacfwd": lambda x: torch.func.jacfwd(lambda a, b: a * b.sin(), (0, 1))(x[0], x[1])[1],
    "hessian": lambda x: torch.func.hessian(energy)(x[0]),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1],
    "vjp": lambda x: torch.func.vjp(torch.sin, x)[1](x)[0],
}


@pytest.mark.parametrize("f", **names(LIBRARY_CALLS))
def test_a_library_may_call_torch_func(f):
    check(f)


@pytest.mark.parametrize(
    "convert",
    [script, torch.fx.symbolic_trace, lambda m: torch.compile(m, backend="eager")],
)
def test_scripted_and_compiled_modules(convert):
    check(convert(nn.Sequential(nn.Linear(4, 4), nn.SiLU()).double()))


def test_a_scripted_function_that_pytorch_has_optimised_keeps_its_derivatives():
    @script
    def gated(x, weight, scale: float = 2.0):
        return (x * weight).sigmoid() * x * scale, x

    weight = randn(4).requires_grad_()
    for _ in range(4):
        gated(randn(3, 4), weight)
    check(lambda x: gated(x, weight)[0] + gated(x, weight=weight, scale=3.0)[0])


def test_cond():
    f, x = lambda t: torch.cond(t.sum() > 0, torch.sin, torch.cos, (t,)).sum(), randn(6, 3)
    expected = torch.where(x.sum(1, keepdim=True) > 0, x.cos(), -x.sin())
    assert_close(jetfold.vmap(jetfold.grad(f))(x), expected)
    assert_close(jetfold.grad(f)(x[0]), expected[0])


def test_fake_tensors_leave_no_fake_constants_in_the_cache():
    slope = jetfold.grad(lambda t: (t.tanh() * torch.arange(7)).sum())
    with FakeTensorMode():
        assert _torch.is_faking() and slope(torch.zeros(7)).shape == (7,)
    assert_close(slope(torch.zeros(7)), torch.arange(7.0))


def test_a_transform_inside_torch_compile():
    x = randn(3)
    compiled = torch.compile(lambda t: jetfold.grad(energy)(t * 2) + 1, backend="eager")
    assert_close(compiled(x), functional.jacobian(energy, x * 2) + 1)


class Counted(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Counted.calls += func in (torch.matmul, torch.mm, torch.Tensor.matmul)
        return super().__torch_function__(func, types, args, kwargs)


def test_a_subclass_sees_the_calls_of_the_function_and_no_others():
    leaf, x = randn(4, 4).requires_grad_(), randn(3, 4)
    weight, Counted.calls = leaf.as_subclass(Counted), 0
    result = jetfold.vmap(lambda t: torch.matmul(t, weight).sin())(x)
    assert Counted.calls == 1
    assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in (result, (x @ leaf).sin())))


@pytest.mark.parametrize("wrap", [nn.Parameter, lambda x: x.as_subclass(Counted)])
def test_results_are_plain_tensors_whatever_the_argument(wrap):
    x = randn(2, 3)
    result = jetfold.vmap(jetfold.grad(lambda t: t.sin().sum()))(wrap(x))
    assert type(result) is torch.Tensor
    assert_close(result, x.cos())


def test_autocast_casts_what_it_does_in_pytorch():
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    f = lambda t: (y := layer(t), torch.cat([y, t]), nn.functional.mse_loss(y, t))
    with torch.autocast("cpu"):
        result, expected = jetfold.vmap(f)(x), f(x[0])
    assert [y.dtype for y in result] == [torch.bfloat16, torch.float32, torch.float32]
    assert_close([y[0] for y in result], expected, rtol=0.02, atol=0.02)


def test_a_result_backpropagates_batches_of_gradients():
    slope, x = jetfold.grad(energy), randn(3).requires_grad_()
    expected = functional.hessian(energy, x)
    assert_close(functional.jacobian(slope, x, vectorize=True), expected)
    y = slope(x)
    row = lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0]
    assert_close(torch.func.vmap(row)(torch.eye(3, dtype=x.dtype)), expected)
    assert gradcheck(slope, x, check_batched_grad=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_transform_inside_a_checkpoint(reentrant):
    x = randn(4, 3).requires_grad_()
    slopes = jetfold.vmap(jetfold.grad(lambda t: t.sin().sum()))
    checkpoint(slopes, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, -x.sin())


def test_pytorchs_make_fx_sees_a_program_without_mutations_of_the_function():
    x = randn(3)
    module = make_fx(jetfold.functionalize(lambda t: t.clone().add_(1).sin_()))(randn(3))
    assert_close(module(x), (x + 1).sin())


def test_switching_forward_mode_off_stops_tangents_and_not_gradients():
    def f(x):
        with forward_ad._set_fwd_grad_enabled(False):
            scale, _ = x.max(0)
        return scale * x

    x, v = randn(2, 3)
    assert_close(jetfold.jvp(f, (x,), (v,))[1], x.max() * v)
    assert_close(jetfold.jacrev(f)(x), functional.jacobian(f, x))
    with forward_ad._set_fwd_grad_enabled(False):
        assert_close(jetfold.jvp(torch.sin, (x,), (v,))[1], x.cos() * v)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_refused(layout):
    rows = torch.nested.nested_tensor([randn(2), randn(3)], layout=layout)
    for transform in (jetfold.vmap, jetfold.grad, jetfold.functionalize):
        with pytest.raises(jetfold.UnsupportedError, match="nested tensor"):
            transform(torch.sum)(rows)


def test_what_would_lose_a_derivative_is_refused():
    x = randn(2, 3)
    with pytest.raises(jetfold.UnsupportedError, match="inside a transform of"):
        torch.func.vmap(jetfold.grad(energy))(x)
    with forward_ad.dual_level():
        with pytest.raises(jetfold.UnsupportedError, match="dual tensor"):
            jetfold.grad(energy)(forward_ad.make_dual(x, x))
        with pytest.raises(jetfold.UnsupportedError, match="forward_ad inside"):
            jetfold.grad(lambda t: forward_ad.make_dual(t, t).sum())(x)


@torch.library.custom_op("jetfold_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 3)


cube.register_autograd(
    lambda ctx, g: 3 * ctx.saved_tensors[0] ** 2 * g,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_operator_takes_the_fallback_which_names_it():
    with pytest.warns(
        jetfold.FallbackWarning, match=r"jetfold_tests.cube.* \(at .*test_interop.py"
    ):
        check(lambda x: cube(x))


@torch.library.custom_op("jetfold_tests::scramble", mutates_args=("x",))
def scramble(x: torch.Tensor) -> None:
    x.neg_()


def test_an_unsupported_operation_is_named_with_its_line_and_a_remedy():
    def f(x):
        scramble(x * 1)
        return x.sum()

    line = f.__code__.co_firstlineno + 1
    pattern = rf"jetfold_tests.scramble.* \(at .*test_interop.py:{line}\). Use "
    with pytest.raises(NotImplementedError, match=pattern):
        jetfold.grad(f)(randn(3))


def test_a_function_mode_inside_the_function_sees_its_operators():
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    def f(x):
        with Watcher():
            return (2 * x + x).sum()

    assert_close(jetfold.grad(f)(torch.zeros(2)), torch.full((2,), 3.0))
    assert seen == ["mul", "add", "sum"]


def test_torchscript_sees_requires_grad_and_takes_gradients():
    @script
    def gate(x):
        return torch.sigmoid(x) if x.requires_grad else (x > 0).to(x.dtype)

    @script
    def forces(positions):
        positions.requires_grad_(True)
        (slope,) = torch.autograd.grad([(positions**4).sum()], [positions], create_graph=True)
        assert slope is not None
        return -slope

    x = randn(3)
    assert_close(jetfold.grad(lambda p: gate(p).sum())(x), x.sigmoid() * (1 - x.sigmoid()))
    assert_close(jetfold.jacrev(forces)(x), torch.diag(-12 * x**2))
    assert_close(jetfold.vmap(forces)(x), -4 * x**3)


def test_torchscript_cannot_trace_a_transform():
    with pytest.raises(jetfold.UnsupportedError, match="make_fx"):
        torch.jit._trace.trace(lambda x: jetfold.vmap(torch.sin)(x), randn(3))


@pytest.mark.parametrize("out_dims", [0, 1])
def test_enable_grad_under_no_grad_keeps_only_its_own_terms(out_dims):
    weight, xs = randn(2).requires_grad_(), randn(3, 2)

    def f(x):
        constant = weight.sin()
        with torch.enable_grad():
            return constant * weight * x

    with torch.no_grad():
        terms = jetfold.vmap(f, out_dims=out_dims)(xs)
    assert_close(torch.autograd.grad(terms.sum(), weight)[0], weight.sin() * xs.sum(0))


def forces(weight, points):
    energy = lambda x: (weight @ x).tanh().sum() / x.norm() * torch.tensor(2.0)
    return jetfold.vmap(jetfold.hessian(energy))(points)


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_pytorchs_make_fx_takes_a_training_step(mode):
    def step(weight, points):
        return torch.autograd.grad(forces(weight, points).square().sum(), weight)[0]

    weight = randn(5, 3).requires_grad_()
    graph = make_fx(step, tracing_mode=mode)(weight, randn(4, 3))
    points = randn(4, 3)
    assert_close(graph(weight, points), step(weight, points))


def test_pytorchs_make_fx_freezes_no_draw_and_no_branch():
    noisy = jetfold.grad(lambda x: (x * torch.randn_like(x)).sum())
    graph, x = make_fx(lambda x: noisy(x))(randn(3)), randn(3)
    assert not torch.equal(graph(x), graph(x))
    branching = jetfold.grad(lambda x: x.sum() if x[0] > 0 else -x.sum())
    with pytest.raises(jetfold.UnsupportedError, match="make_fx"):
        make_fx(lambda x: branching(x))(x)


def test_derivatives_of_fake_tensors_in_one_mode_after_another():
    for _ in range(2):
        with FakeTensorMode():
            weight = torch.randn(5, 3, requires_grad=True)
            result = forces(weight, torch.randn(100_000, 3))
            assert torch.autograd.grad(result.sum(), weight)[0].shape == (5, 3)
            assert jetfold.vjp(torch.sin, weight)[1](weight)[0].shape == (5, 3)


@pytest.mark.parametrize("empty", [lambda x: x[3:].sin(), lambda x: x.split([0, 3])[0].sum()])
def test_an_empty_slice_keeps_its_graph(empty):
    xs = randn(4, 3).requires_grad_()
    assert_close(torch.autograd.grad(jetfold.vmap(empty)(xs).sum(), xs)[0], torch.zeros_like(xs))


def test_a_result_that_cannot_fit_is_refused_before_it_is_planned(monkeypatch):
    monkeypatch.setattr("jetfold._runtime.program.plan", lambda *_, **__: pytest.fail("planned"))
    f = lambda x: x.sin().sum().tanh()
    for _ in range(14):
        f = jetfold.hessian(f)
    with pytest.raises(torch.OutOfMemoryError):
        f(torch.ones(3))
