"""The family `operators`: a differential operator of a network at many points.

The task `backward` adds a mean-square loss, and its gradients for the network's parameters.
"""

import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from jetfold._bench.workload import (
    AUTOGRAD,
    BACKWARD,
    FLOOR,
    FORWARD,
    FUNC,
    JETFOLD,
    JIT,
    Call,
    Settings,
    Workload,
    compiled_for,
    transforms_of,
)
from jetfold._bench.workloads import equations
from jetfold._bench.workloads.equations import Array, Library, Operator

JAX, JAX_FORWARD, FOLX = "jax", "jax-fwd", "folx"

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "silu": nn.SiLU}
_FLOOR_TILE_ROWS = 1536  # keeps a product's operands in cache, and the kernel at its peak rate


@dataclass(frozen=True)
class Problem:
    operator: Operator
    widths: tuple[int, ...]
    activation: str
    points: int


def _network(problem: Problem) -> nn.Sequential:
    """Weights of variance 1 / fan-in, so that derivatives keep their size through the layers."""
    network = nn.Sequential()
    for inputs, outputs in itertools.pairwise(problem.widths):
        layer = nn.Linear(inputs, outputs)
        nn.init.normal_(layer.weight, std=inputs**-0.5)
        nn.init.normal_(layer.bias, std=0.1)
        network.extend([layer, _ACTIVATIONS[problem.activation]()])
    del network[-1]
    return network


def _mean_squares(outputs: Sequence[Array]) -> Array:
    first, *rest = [(output**2).mean() for output in outputs]
    return sum(rest, first)


def _torch_call(
    operator: Operator, network: nn.Module, points: Tensor, backend: str, backward: bool
) -> Call:
    F = None if backend == AUTOGRAD else transforms_of(backend)

    def evaluate(x: Tensor) -> tuple[Tensor, ...]:
        if F is None:
            x = x.detach().requires_grad_()
            return operator.by_autograd(network(x), x)
        library = Library(F.jacfwd, F.jacrev, F.hessian)
        return tuple(F.vmap(lambda point: operator.at_point(library, network, point))(x))

    if not backward:
        outputs = compiled_for(backend, evaluate)
        return lambda: outputs(points)

    loss = compiled_for(backend, lambda x: _mean_squares(evaluate(x)))

    def step() -> tuple[Tensor, list[Tensor]]:
        network.zero_grad()
        value = loss(points)
        value.backward()
        # A parameter that the operator does not reach gets None from some back ends.
        gradients = [
            torch.zeros_like(p) if p.grad is None else p.grad for p in network.parameters()
        ]
        return value, gradients

    return step


def _jax_call(
    problem: Problem, network: nn.Module, points: Tensor, backend: str, backward: bool
) -> Call:
    if not points.is_cpu:
        raise NotImplementedError("the JAX back ends run on the CPU only")
    import jax

    jax.config.update("jax_platforms", "cpu")
    library = Library(jax.jacfwd, jax.jacrev, jax.hessian)
    if backend == JAX_FORWARD:
        library = Library(jax.jacfwd, jax.jacfwd, lambda f: jax.jacfwd(jax.jacfwd(f)))
    elif backend == FOLX:
        from folx import forward_laplacian

        library = library._replace(
            own_laplacian=lambda f: lambda x: forward_laplacian(f)(x).laplacian
        )
    activation = getattr(jax.nn, problem.activation)

    def evaluate(parameters: list[Array], x: Array) -> Array:
        def f(x: Array) -> Array:
            for index in range(0, len(parameters), 2):
                weight, bias = parameters[index : index + 2]
                x = (activation(x) if index else x) @ weight + bias
            return x

        return jax.vmap(lambda point: problem.operator.at_point(library, f, point))(x)

    def step(parameters: list[Array], x: Array) -> Array:
        value, gradients = jax.value_and_grad(lambda p: _mean_squares(evaluate(p, x)))(parameters)
        return value, [gradient.T for gradient in gradients]

    weights = [p.detach().numpy().T.copy() for p in network.parameters()]
    arguments = jax.block_until_ready(jax.device_put((weights, points.numpy())))
    compiled = jax.jit(step if backward else evaluate)
    return lambda: jax.block_until_ready(compiled(*arguments))


def _floor_call(problem: Problem, backward: bool, device: str) -> Call:
    """Only the products between hidden layers that the best known plan needs, into warm buffers."""
    vectors = problem.operator.vectors(problem.widths[0], problem.widths[-1])
    if problem.activation == "relu":  # second derivatives vanish, which leaves the value
        vectors = 1
    rows = vectors * problem.points
    tiles = math.ceil(rows / _FLOOR_TILE_ROWS) if device == "cpu" else 1
    rows = math.ceil(rows / tiles)

    products = []
    for inputs, outputs in itertools.pairwise(problem.widths[1:-1]):
        x, weight, y = (
            torch.randn(shape, device=device)
            for shape in [(rows, inputs), (outputs, inputs), (rows, outputs)]
        )
        products.append((x, weight.T, y))
        if backward:
            products += [(y, weight, torch.zeros_like(x)), (y.T, x, torch.zeros_like(weight))]

    def call() -> tuple[()]:
        for left, right, result in products * tiles:
            torch.mm(left, right, out=result)
        return ()

    return call


def _backends(operator: Operator) -> tuple[str, ...]:
    installed: Callable[[str], object] = importlib.util.find_spec
    optional = [JAX, JAX_FORWARD] if installed("jax") else []
    if optional and operator.is_laplacian and installed("folx"):
        optional.append(FOLX)
    return (AUTOGRAD, FUNC, *optional, JETFOLD, JIT, FLOOR)


def operator_workload(name: str, problem: Problem) -> Workload:
    def prepare(task: str, backend: str, settings: Settings) -> Call:
        backward = task == BACKWARD
        if backend == FLOOR:
            return _floor_call(problem, backward, settings.device)
        network = _network(problem).to(settings.device)
        points = torch.randn(problem.points, problem.widths[0]).to(settings.device)
        if backend in (JAX, JAX_FORWARD, FOLX):
            return _jax_call(problem, network, points, backend, backward)
        return _torch_call(problem.operator, network, points, backend, backward)

    def count_parameters() -> int:
        return sum((m + 1) * n for m, n in itertools.pairwise(problem.widths))

    tasks, backends = (FORWARD, BACKWARD), _backends(problem.operator)
    return Workload(name, "operators", tasks, (FORWARD,), backends, prepare, count_parameters)


_DEEP, _TAPERED = (512,) * 6, (768, 768, 512, 512)

PROBLEMS = {
    "pinn_hessian_tanh": Problem(equations.HESSIAN, (2, *_DEEP, 3), "tanh", 10_000),
    "pinn_hessian_relu": Problem(equations.HESSIAN, (2, *_DEEP, 3), "relu", 10_000),
    "pinn_hessian_silu": Problem(equations.HESSIAN, (2, *_DEEP, 3), "silu", 10_000),
    "pinn_hessian_wide": Problem(equations.HESSIAN, (10, *_DEEP, 10), "tanh", 1_000),
    "navier_stokes": Problem(equations.NAVIER_STOKES, (2, *_DEEP, 3), "silu", 4_000),
    "burgers": Problem(equations.BURGERS, (2, *(20,) * 8, 1), "tanh", 10_000),
    "laplacian": Problem(equations.LAPLACIAN, (50, *_TAPERED, 1), "tanh", 256),
    "bilaplacian": Problem(equations.BILAPLACIAN, (5, *_TAPERED, 1), "tanh", 128),
}

WORKLOADS = tuple(itertools.starmap(operator_workload, PROBLEMS.items()))
