"""Programs that really go through Inductor. Each costs seconds, so there are few."""

import os
import random
import sys
import warnings

import pytest
import torch
from oracles import central_jacobian, randn
from programs import SMOOTH, Kernels, mlp, navier_stokes, random_program, seeds
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from jetfold import hessian, jacrev, jit, vmap
from jetfold._backends.inductor import compile, private


@pytest.fixture(autouse=True)
def nothing_runs_uncompiled(monkeypatch):
    monkeypatch.setattr(compile, "_warned", set())
    monkeypatch.setattr(compile, "_failures", {})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jetfold.jit")
        yield


@pytest.mark.parametrize("seed", seeds(3, quick=1))
def test_random_programs_agree_with_the_literal_transforms(seed, budget):
    f, weights = random_program(random.Random(seed), 3, 2, SMOOTH, length=5)
    loss = lambda F: (
        lambda x: (
            F.vmap(lambda y: F.hessian(f)(y)[0].trace() * F.jacrev(f)(y)[1, seed])(x)
            .square()
            .mean()
        )
    )
    budget(20_000)  # several tiles, and one that is shorter
    jitted = jit(loss(sys.modules["jetfold"]))
    for _ in range(2):
        x = randn(101, 3).requires_grad_()
        results = [function(x) for function in (jitted, loss(torch.func))]
        inputs = [x, *weights]
        assert_close(
            *((y, torch.autograd.grad(y, inputs, materialize_grads=True)) for y in results)
        )


def test_a_loss_gets_its_gradient_in_the_same_pass(budget):
    net, x = mlp([2, 16, 16, 3], nn.SiLU), randn(64, 2)
    loss = lambda x: vmap(navier_stokes(net))(x).square().mean()
    budget(50_000)
    result = jit(loss)(x)
    with Kernels() as kernels:
        found = torch.autograd.grad(3 * result, list(net.parameters()))
    assert not {"mm", "addmm", "bmm"} & set(kernels.calls)
    assert_close(found, torch.autograd.grad(3 * loss(x), list(net.parameters())))


@pytest.mark.parametrize(("rows", "inner", "calls"), [(3, 128, 0), (3, 5, 1), (30, 128, 1)])
def test_only_long_thin_products_are_left_to_the_fuser(rows, inner, calls, without_inductor):
    f, a, b = jit(lambda a, b: a @ b.mT), randn(40, rows, inner), randn(40, 2, inner)
    assert_close(f(a, b), a @ b.mT)
    with Kernels() as kernels:
        f(a, b)
    assert kernels.calls["bmm"] == calls


def test_tanh_is_right_to_rounding_at_every_scale():
    x = torch.cat([torch.logspace(-30, 2, 20_001), torch.linspace(0, 10, 200_001)])
    x = torch.cat([x, -x, torch.tensor([1e30, torch.inf, -torch.inf, torch.nan])])
    found = jit(torch.tanh)(x)
    assert_close(found.double(), x.double().tanh(), rtol=3 * 2.0**-23, atol=0, equal_nan=True)
    assert found[:-1].abs().max() == 1
    assert torch.equal(found.signbit()[:-1], x.signbit()[:-1])


def test_a_tensor_whose_memory_does_not_hold_its_values_is_read_rightly():
    f, x = lambda x: (x * x.sin() * 3 + 1).cos() + x, randn(6).requires_grad_()
    negated = torch.view_as_complex(randn(1, 2)).conj().imag
    (zero,) = torch.autograd.grad(x.sgn().sum(), x)
    assert negated.is_neg() and zero._is_zerotensor()
    for transformed in (jit(f), vmap(f)):
        assert_close(transformed(negated), f(negated))
        assert_close(transformed(zero), f(zero.clone()))
        assert not torch.autograd.grad(transformed(x).sgn().sum(), x)[0].any()


def test_every_tile_of_a_prime_batch_runs_compiled(budget, monkeypatch):
    lengths = []
    counting = lambda module, *_: lambda *xs: (lengths.append(max(map(len, xs))), module(*xs))[1]
    monkeypatch.setattr(private, "inductor_compile", counting)
    f, x = vmap(lambda x: (x.sin() * x.cos()).sum()), randn(101, 3)
    budget(1000)
    assert_close(jit(f)(x), (x.sin() * x.cos()).sum(1))
    assert len(set(lengths)) == 1 and len(lengths) > 2 and 101 < sum(lengths) < 101 + lengths[0]


@pytest.mark.parametrize(("features", "calls"), [(100, 0), (10, 1)])
def test_a_wide_readout_is_left_to_the_fuser(features, calls, without_inductor):
    weight, x = randn(features), randn(40, 3, features)
    f = jit(vmap(lambda x: x.sin() @ weight))
    assert_close(f(x), x.sin() @ weight)
    with Kernels() as kernels:
        f(x)
    assert kernels.calls["mm"] == calls


def test_a_fourth_derivative_is_not_written_out_again_in_every_loop(monkeypatch):
    from torch._inductor import scheduler

    class Lowered(BaseException):
        """Ends the compilation before its slow part."""

    def count(self, *_):
        loops = [x for node in self.nodes for x in node.get_nodes() if hasattr(x, "_body")]
        raise Lowered(sum(len(x._body.root_block.graph.nodes) for x in loops))

    monkeypatch.setattr(scheduler.Scheduler, "codegen", count)
    net, laplacian = mlp([5, 80, 80, 80, 1]).float(), lambda f: lambda x: hessian(f)(x).trace()
    with torch.no_grad(), pytest.raises(Lowered) as lowered:
        jit(vmap(laplacian(laplacian(lambda x: net(x)[0]))))(torch.randn(7, 5))
    assert 500 < lowered.value.args[0] < 5000  # Inductor's default gives 20,000


def test_inductors_table_of_dtypes_is_built_once_for_a_program(monkeypatch, tmp_path):
    x, built = randn(5), []
    module = private.to_fx(lambda t: ((t.sin() * t + 1).cos() / 3,), (x,))
    from torch._inductor.dtype_propagation import DtypePropagationOpsHandler as Rules

    build = Rules.__init__
    monkeypatch.setattr(Rules, "__init__", lambda rules: built.append(1) or build(rules))
    assert_close(private.inductor_compile(module, [x], tmp_path)(x)[0], module(x)[0])
    assert len(built) == 1


def test_the_number_of_threads_may_change(threads, compilations):
    f, x, cores = jit(lambda x: x.sin().sum()), randn(1_000_000), os.cpu_count()
    for count in (cores, cores + 6, cores):
        threads(count)
        assert_close(f(x), x.sin().sum())
    _, second = compilations()
    assert "another number of threads" in second


def test_it_says_on_a_terminal_that_it_is_compiling(monkeypatch, capsys, without_inductor):
    jit(lambda x: x.cos() * 7)(randn(2))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jit(lambda x: x.cos() * 7)(randn(3))
    assert "compiling" in capsys.readouterr().err


def test_without_a_compiler_it_warns_once_and_runs(monkeypatch):
    monkeypatch.setattr(private, "cpp_compiler", lambda: None)
    x = randn(3)
    with pytest.warns(UserWarning, match="C\\+\\+ compiler") as caught:
        assert_close(jit(jacrev(torch.sinh))(x), x.cosh().diag())
        assert_close(jit(hessian(lambda x: x.sinh().sum()))(x), x.sinh().diag())
    assert len(caught) == 1


def test_sums_and_products_of_booleans_compile(compilations):
    def f(a, b):
        return (a == b).sum(1, dtype=torch.bool), (a != b).prod(1, dtype=torch.bool)

    a, b = torch.randint(100, (2, 9, 118))
    assert_close(jit(f)(a, b), ((a == b).any(1), (a != b).all(1)))
    assert len(compilations()) == 1


def test_frexp_and_averages_over_overlapping_windows_compile(compilations):
    def total(x):
        averages = (
            nn.AvgPool1d(3, 1, 1)(x[0]),
            nn.AvgPool2d(3, 2, 1)(x),
            nn.AvgPool3d(2, 1)(x[None]),
        )
        return sum(y.sin().sum() for y in (*averages, x.frexp().mantissa))

    f, x = vmap(jacrev(total)), randn(19, 3, 5, 9)
    assert_close(jit(f)(x), f(x))
    assert len(compilations()) == 1


def test_image_layers_compile_to_the_right_gradients(compilations):
    image, line, volume = randn(2, 3, 4, 5), randn(1, 1, 1), randn(1, 1, 3, 3, 6)
    layers = (
        (nn.AvgPool1d(3, 3, ceil_mode=True), line),
        (nn.AvgPool3d((2, 1, 2), ceil_mode=True), volume),
        (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), image[..., :4]),
        (lambda x: F.grid_sample(image, x[..., :2].tanh(), align_corners=False), image),
        (nn.Sequential(nn.Upsample((5, 7), mode="bicubic"), nn.ReflectionPad2d(1)), image),
    )
    losses = [lambda x, layer=layer: layer(x).sin().sum() for layer, _ in layers]
    points = [x for _, x in layers]
    found = jit(lambda xs: [jacrev(f)(x) for f, x in zip(losses, xs, strict=True)])(points)
    assert_close(found, list(map(central_jacobian, losses, points)), rtol=1e-6, atol=1e-6)
    assert len(compilations()) == 1


def test_no_nan_is_folded_away_and_no_result_shares_memory():
    def f(x):
        y = x.sin()
        folded = [x * 0, x * torch.zeros(4), torch.zeros(4, 4) @ x, x - x, x / x, x.relu(), x.max()]
        return [*folded, x, x + 0, y, y, y.view(2, 2), torch.zeros(4), torch.zeros(4)]

    x = torch.tensor([torch.nan, -torch.inf, -0.0, 2.0])
    results = jit(f)(x)
    assert_close(results, f(x), equal_nan=True)
    assert len({y.untyped_storage().data_ptr() for y in (x, *results)}) == len(results) + 1
