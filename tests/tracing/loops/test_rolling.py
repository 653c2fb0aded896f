"""Python loops that are rolled, judged by plain PyTorch on the same loops."""

import random
import re

import pytest
import torch
from oracles import randn
from programs import mlp
from torch.autograd import functional
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacfwd, jit, vmap
from jetfold._caches import programs
from jetfold._runtime.program import Program
from jetfold._tracing.loops import rolling
from jetfold._tracing.loops.steps import Loop


@pytest.fixture
def planned(monkeypatch):
    """The tape of each program that has been planned. Short loops are rolled too."""
    tapes, build = [], programs.build
    monkeypatch.setattr(programs, "_families", {})
    monkeypatch.setattr(rolling, "_rounds", {})
    monkeypatch.setattr(
        programs, "build", lambda tape, *x, **k: tapes.append(tape) or build(tape, *x, **k)
    )
    return tapes


@pytest.fixture
def eagerly(monkeypatch):
    """Short loops are rolled too, and the unrolled program never steps in."""
    monkeypatch.setattr(rolling, "LONG", 8)
    monkeypatch.setattr(Program, "literal", lambda _: pytest.fail("a result was not finite"))


def loops_of(tape):
    return [step for step, _ in tape.entries if isinstance(step, Loop)]


def random_loop(rng):
    """A function of a state, controls and a weight, which nearly repeats one random step."""
    steps, lag = rng.randint(6, 20), rng.choice([1, 1, 2, 3])
    odd = {
        kind: rng.choice([-1, -1, rng.randrange(steps)])
        for kind in ("number", "index", "back", "op")
    }
    reads = rng.choice(["index", "reversed", "unbind", "window", "transposed", "none"])
    keeps = rng.choice(["list", "buffer", "total", "some", "last", "columns"])
    timed, nested, inner = (rng.random() < 0.3 for _ in range(3))

    def f(x, controls, weight):
        history, rows, total = [x * (k + 1) for k in range(lag + 1)], [], 0
        buffer, each = x.new_zeros(steps, 3), controls.unbind()
        for i in range(steps):
            k = i + (0 <= odd["index"] <= i)
            u = {
                "index": lambda k=k: controls[k],
                "reversed": lambda k=k: controls[-1 - k],
                "unbind": lambda k=k: each[k],
                "window": lambda k=k: controls[k : k + 2].sum(0),
                "transposed": lambda k=k: controls.T[:, k],
                "none": lambda: controls[0],
            }[reads]()
            rate = 0.7 if i == odd["number"] else 0.1 + 0.01 * i * timed
            y = (
                history[-1] * 0.8
                + rate * (weight.sin() @ history[-lag - (i == odd["back"])] + u).tanh()
            )
            for _ in range(5 * nested):
                y = y.sin() * 0.9 + u * 0.1
            if inner:
                y = y - 0.1 * torch.func.grad(lambda t, u=u: (t * u).cos().sum())(y)
            history.append(y.cos() if i == odd["op"] else y)
            if keeps == "buffer":
                buffer[i] = y
            elif keeps == "total":
                total = total + y @ y
            elif keeps != "last" and (keeps != "some" or i % 3 == 0):
                rows.append(y)
        kept = torch.stack(rows, int(keeps == "columns")) if rows else buffer
        return (history[-1] * history[-2]).sum() + total + kept.cumsum(0).sin().sum()

    return f


@pytest.mark.parametrize("seed", range(40))
def test_a_rolled_loop_equals_the_unrolled_one(seed, planned, eagerly, budget):
    f, args = random_loop(random.Random(seed)), (randn(3), randn(23, 3), randn(3, 3))
    tangents, every = tuple(map(torch.randn_like, args)), (0, 1, 2)
    if seed % 5 == 0:
        assert_close(grad(f, every)(*args), functional.jacobian(f, args))
    elif seed % 5 == 1:
        assert_close(jetfold.jvp(f, args, tangents), functional.jvp(f, args, tangents))
    elif seed % 5 == 2:
        g = lambda x: f(x, *args[1:])
        assert_close(jetfold.jacrev(grad(g))(args[0]), functional.hessian(g, args[0]))
    elif seed % 5 == 3:
        assert_close(hessian(f, 2)(*args), functional.hessian(lambda w: f(*args[:2], w), args[2]))
    else:  # in tiles, with a backward pass to what all samples share
        xs, shared = randn(5, 3), [x.requires_grad_() for x in args[1:]]
        g = lambda x: f(x + 0 * x, *shared)
        found = vmap(g, chunk_size=2)(xs)
        expected = torch.stack([g(x) for x in xs])
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.square().sum(), shared) for y in (found, expected)))


def test_most_of_those_loops_are_rolled(planned, eagerly):
    for seed in range(20):
        jetfold.functionalize(random_loop(random.Random(seed)))(randn(3), randn(23, 3), randn(3, 3))
    assert sum(bool(loops_of(tape)) for tape in planned) >= 17


def cost(controls):
    x, rows = torch.ones(2, dtype=controls.dtype), []
    for i, u in enumerate(controls):
        x = x + 0.05 * torch.stack([x[1], u - x[0].sin() * (1 + 0.001 * i)])
        rows.append(x)
    return torch.stack(rows).square().sum()


def test_a_program_does_not_grow_with_its_loop(capsys):
    short, long = (str(jetfold.explain(grad(cost), randn(n))).count("\n") for n in (100, 400))
    assert long == short


def test_an_iteration_that_stops_on_a_value_is_planned_a_few_times(planned):
    def fixed_point(a):
        x = torch.zeros_like(a)
        while ((following := a * x.cos()) - x).abs() > 1e-9:
            x = following
        return x

    for a in torch.linspace(0.4, 1.1, 20, dtype=torch.float64):
        assert_close(grad(fixed_point)(a), functional.jacobian(fixed_point, a))
    assert len(planned) <= 4


def test_numbers_that_begin_to_differ_between_steps_are_followed(eagerly):
    def f(x, rates):
        for rate in rates:
            x = (x * rate).sin()
        return x

    x = randn(2)
    for rates in ([1.1] * 9, [1.2] * 9, [1.3] * 9, [1.1] * 8 + [2.0], [0.5 + i for i in range(9)]):
        assert_close(jacfwd(f)(x, rates), functional.jacobian(lambda t: f(t, rates), x))  # noqa: B023


def test_a_zero_that_only_the_rolled_loop_multiplies_gives_no_nan(planned):
    def f(a):
        x = torch.zeros_like(a)
        for _ in range(400):
            x = x.sqrt() + a
        return x

    a = torch.tensor(2.0, dtype=torch.float64)
    assert_close(jacfwd(f)(a), a * 2 / 3)
    assert loops_of(planned[0])


def test_the_layers_of_a_network_stay_unrolled(planned, eagerly):
    vmap(hessian(mlp([2, *[4] * 12, 1])))(randn(3, 2))
    assert not loops_of(planned[0])


def test_a_laplacian_in_the_body_keeps_its_plan(capsys):
    net = mlp([3, 32, 32, 1])

    def descent(x, steps):
        for _ in range(steps):
            x = x - 1e-3 * jetfold.laplacian(lambda t: net(t)[0])(x)
        return x

    one, many = (jetfold.explain(descent, randn(3), steps) for steps in (1, 100))
    assert re.search(r"Each of \d+ steps", str(many))
    assert many.flops == pytest.approx(100 * one.flops, rel=0.1)


@pytest.mark.parametrize("steps", [400, 407])
def test_a_long_backward_pass_keeps_to_the_budget(steps, budget, capsys):
    def f(x, forces):
        for force in forces:
            x = x + 0.01 * (x.roll(1) * force).sin()
        return x.square().sum()

    x, forces = randn(1000), randn(steps)
    budget(steps * x.nbytes // 4)
    assert jetfold.explain(grad(f), x, forces).peak_bytes < jetfold.config.memory_budget
    assert_close(grad(f, (0, 1))(x, forces), functional.jacobian(f, (x, forces)))


def test_jit_compiles_one_step(without_inductor, compilations):
    net = mlp([8, 16, 8])

    def loss(x):
        for _ in range(200):
            x = x + 0.01 * net(x)
        return x.square().sum()

    x = randn(5, 8)
    found, expected = (torch.autograd.grad(f(x), list(net.parameters())) for f in (jit(loss), loss))
    assert_close(found, expected)
    assert 1 <= len(compilations()) <= 3


def test_a_norm_in_the_body_has_its_curvature_at_zero(planned):
    def f(x):
        total = 0
        for i in range(100):
            total = total + (x * (i + 1)).norm().cos()
        return total

    expected = -sum(i * i for i in range(1, 101)) * torch.eye(2, dtype=torch.float64)
    assert_close(hessian(f)(torch.zeros(2, dtype=torch.float64)), expected)
    assert loops_of(planned[0])


def test_jit_draws_again_for_each_step(without_inductor):
    def walk(x):
        for i in range(100):
            x = x.sin() + torch.randn_like(x) * (i + 1) / 100
        return x + torch.bernoulli(x.sigmoid())

    def run(f):
        torch.manual_seed(0)
        return [f(torch.zeros(5, dtype=torch.float64)) for _ in range(4)]

    assert_close(run(jit(walk)), run(walk))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_many_tensors_of_different_shapes_are_no_loop(mode):
    xs = [randn(1 + i % 7, 1 + i % 3) for i in range(200)]

    def f(*xs):
        total = torch.cat([x.flatten() for x in xs]).sin().sum()
        return total * total.item()

    total = sum(x.sin().sum() for x in xs)
    with mode():
        for _ in range(3):
            found = jetfold.vjp(f, *xs)[1](torch.ones((), dtype=torch.float64))
            assert_close(found, tuple(total * x.cos() for x in xs))
        detached = jetfold.functionalize(lambda: [x.detach() for x in xs])()
    assert_close(detached, xs)


def test_a_loop_that_starts_from_a_real_tensor_keeps_its_first_step(planned):
    start = randn(2)

    def f(forces):
        x = start
        for force in forces:
            x = x - 0.1 * (x * (x + force).sin())
        return x.sum()

    forces = randn(100)
    assert_close(grad(f)(forces), functional.jacobian(f, forces))
    assert [loop.length for loop in loops_of(planned[0])] == [100]
