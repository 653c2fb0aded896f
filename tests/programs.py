"""Seeded random programs, and ways to look at what the compiler makes of them."""

import collections
import itertools

import pytest
import torch
import torch.nn.functional as nnf
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import jetfold
from jetfold._api.inspection import trace_call
from jetfold._caches.programs import new_trace
from jetfold._planner.search import Plan, plan
from jetfold._runtime.executable import Call
from jetfold._runtime.program import assumable, planned
from jetfold._tracing.tape import build

script = torch.jit._script.script
"""From 2.16 on, PyTorch still uses this, but no longer exports it as `torch.jit.script`."""

SMOOTH = [
    torch.tanh,
    torch.sin,
    torch.sigmoid,
    nnf.silu,
    nnf.gelu,
    nnf.softplus,
    lambda x: x * torch.sigmoid(1.7 * x),
    lambda x: torch.exp(-(x**2)),
    lambda x: (1 + x * x).sqrt(),
    lambda x: (2 + x.cos()).log(),
    lambda x: x / (1 + x**2),
    lambda x: -x,
]
KINKED = [torch.relu, torch.abs, lambda x: torch.where(x > 0, x * x, 0.1 * x)]
SINGULAR = [lambda x: x.relu().sqrt(), lambda x: torch.where(x > 0, x.sqrt(), x)]


def seeds(count, quick):
    """All but the first `quick` are left to `make test-all`."""
    return [pytest.param(i, marks=[pytest.mark.slow] * (i >= quick)) for i in range(count)]


def random_program(rng, inputs, outputs, activations=SMOOTH, length=6):
    """A function from a vector to a vector, and its weights."""
    weights, steps, widths = [], [], [inputs]

    def weight(*shape):
        weights.append((torch.randn(shape, dtype=torch.float64) * 0.6).requires_grad_())
        return weights[-1]

    def step(kind, n, other, m):
        width = rng.randint(1, 5)
        if kind == "linear":
            w, b = weight(width, n), weight(width)
            return (lambda h, _: nnf.linear(h, w, b)), width
        if kind == "activation":
            f = rng.choice(activations)
            return (lambda h, _: f(h)), n
        if kind == "gate":
            w = weight(n, m)
            return (lambda h, past: h * torch.tanh(w @ past[other])), n
        if kind == "cat":
            return (lambda h, past: torch.cat([h, past[other]])), n + m
        if kind == "outer":
            w = weight(m)
            return (lambda h, past: torch.einsum("ij,j", (h[:, None] * past[other]).sin(), w)), n
        if kind == "normalise":
            return (lambda h, _: (h - h.mean()) / (h.square().sum() + 1).sqrt()), n
        if kind == "attend":
            return (lambda h, past: torch.outer(h, past[other]).softmax(1) @ past[other]), n
        index = rng.randrange(n)
        return (lambda h, _: torch.stack([h[index] * h.sum(), *h.flip(0)[::2]])), 1 + (n + 1) // 2

    kinds = ["linear", "activation"] * 3 + ["gate", "cat", "outer", "normalise", "attend", "index"]
    for position in range(length):
        other = rng.randrange(len(widths))
        kind = "activation" if position == 1 else rng.choice(kinds)
        function, width = step(kind, widths[-1], other, widths[other])
        steps.append(function)
        widths.append(width)
    last = weight(outputs, widths[-1])

    def f(x):
        past = [x]
        for function in steps:
            past.append(function(past[-1], past))
        return last @ past[-1]

    return f, weights


def mlp(widths, activation=nn.Tanh, dtype=torch.float64):
    layers = []
    for n, m in itertools.pairwise(widths):
        layers += [nn.Linear(n, m, dtype=dtype), activation()]
    return nn.Sequential(*layers[:-1])


def navier_stokes(f):
    def residual(x):
        y, j, h = f(x), jetfold.jacrev(f)(x), jetfold.hessian(f)(x)
        momentum = j[:2] @ y[:2] + j[2] - 0.01 * (h[:2, 0, 0] + h[:2, 1, 1])
        return torch.cat([momentum, (j[0, 0] + j[1, 1])[None]])

    return residual


def every_plan(f, *args, only=None):
    """The results of each candidate that the planner considers, by name, and the winner's name."""
    job = trace_call(f, args, new_trace())[0].job
    staged = build(job.tape, job.numbers)
    found = plan(staged, assumable(staged, job.tensors), exhaustive=True)
    results = {
        candidate.name: planned(staged, Plan([candidate], []), job.tensors)(job.tensors, Call())
        for candidate in found.candidates
        if only is None or candidate.name in only
    }
    return results, found.candidates[0].name


def gradients(outputs, inputs, **options):
    loss = sum((y.sin() * (i + 1)).sum() for i, y in enumerate(outputs))
    if not loss.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(loss, list(inputs), materialize_grads=True, **options)


def assert_every_plan_agrees(f, x, weights):
    """With the nesting as written, in its results and in their gradients."""
    results, _ = every_plan(f, x)
    wanted = [*[x] * x.requires_grad, *weights]
    with_gradients = lambda ys: (ys, gradients(ys, wanted, retain_graph=True) if wanted else ())
    expected = with_gradients(results.pop("as written"))
    assert results
    for name, actual in results.items():
        assert_close(with_gradients(actual), expected, msg=lambda s, name=name: f"{name}: {s}")


class Kernels(TorchDispatchMode):
    """Counts the kernels that run, and the rows sent through each square weight."""

    def __init__(self, width=None):
        super().__init__()
        self.calls, self.rows, self.width, self.largest = collections.Counter(), 0, width, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        self.calls[name] += 1
        result = op(*args, **(kwargs or {}))
        if name in ("mm", "addmm", "_linear_pointwise"):
            a, b = args[1:3] if name == "addmm" else args[:2]
            if b.shape == (self.width, self.width):
                self.rows += a.shape[0]
            elif a.shape == (self.width, self.width):
                self.rows += b.shape[1]
        if isinstance(result, torch.Tensor) and not op.is_view and name != "empty":
            self.largest = max(self.largest, result.numel())
        return result


def vectors_per_point(
    operator, inputs, outputs, activation=nn.Tanh, wrap=jetfold.vmap, points=7, width=96
):
    """How many vectors a pointwise operator sends through a network's one square layer."""
    net, x = mlp([inputs, width, width, outputs], activation), torch.randn(points, inputs).double()
    with torch.no_grad(), Kernels(width) as kernels:
        wrap(operator(net))(x)
    return kernels.rows / len(x)
