"""The family `weights`: products and norms of a network's per-sample gradients.

`torch.func` and jetfold run the same plain code, which forms the Jacobian J by the weights. The
peer `by-hand` never forms a wide layer's block. It keeps each layer's inputs a and the cotangents g
of its outputs, since point n's gradient is the sum over its vectors s of g[s, n] ⊗ a[s, n].
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from jetfold._bench.workload import (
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

BY_HAND = "by-hand"
DAMPING = 1e-4  # of the Gram matrix's mean diagonal
_TILE_VECTORS = 256

Weights = Sequence[Tensor]
"""Each layer's matrix and bias in turn."""
Results = tuple[Tensor, ...]


def _network(weights: Weights, x: Tensor) -> Tensor:
    for i in range(0, len(weights), 2):
        x = (x.tanh() if i else x) @ weights[i].T + weights[i + 1]
    return x


def _squared_error(y: Tensor, x: Tensor) -> Tensor:
    return (y - (3 * x[..., : y.shape[-1]]).sin()).square().sum(-1)


def _poisson(laplacian: Tensor, x: Tensor) -> Tensor:
    return laplacian + (math.pi * x).sin().prod(-1)


def _damped_solve(gram: Tensor, residuals: Tensor) -> Tensor:
    damping = torch.diag(torch.ones_like(residuals) * DAMPING * gram.diagonal().mean())
    return torch.cholesky_solve(residuals[:, None], torch.linalg.cholesky(gram + damping))[:, 0]


def _joined(blocks: Sequence[Tensor]) -> Tensor:
    return torch.cat([block.flatten(1) for block in blocks], 1)


def _ntk(F: ModuleType, weights: Weights, points: Tensor) -> Results:
    gradient = F.grad(lambda weights, x: _network(weights, x)[0])
    jacobian = _joined(F.vmap(gradient, (None, 0))(weights, points))
    return (jacobian @ jacobian.T,)


def _clipping(F: ModuleType, weights: Weights, points: Tensor) -> Results:
    gradient = F.grad(lambda weights, x: _squared_error(_network(weights, x), x))
    blocks = [block.flatten(1) for block in F.vmap(gradient, (None, 0))(weights, points)]
    norms = torch.stack([block.square().sum(1) for block in blocks]).sum(0).sqrt()
    scales = norms.reciprocal().clamp(max=1)
    return norms, torch.cat([scales @ block for block in blocks])


def _gauss_newton(F: ModuleType, weights: Weights, points: Tensor) -> Results:
    def residual(weights: Weights, x: Tensor) -> Results:
        value = _poisson(F.hessian(partial(_network, weights))(x)[0].trace(), x)
        return value, value

    blocks, residuals = F.vmap(F.grad(residual, has_aux=True), (None, 0))(weights, points)
    jacobian = _joined(blocks)
    gram = jacobian @ jacobian.T
    return gram, jacobian.T @ _damped_solve(gram, residuals)


class _Layer(NamedTuple):
    """Both have the axes (vector, point, feature). The bias meets only the first vector."""

    g: Tensor
    a: Tensor

    def gains_by_factoring(self) -> bool:
        """By the multiplications for one entry of J Jᵀ, where an entrywise pass counts as 32."""
        (vectors, _, outputs), inputs = self.g.shape, self.a.shape[-1]
        return vectors**2 * (inputs + outputs + 32) < inputs * outputs


def _tanh_of_stack(z: Tensor) -> Tensor:
    """A stack holds a value, and perhaps its slopes and then the sum of its curvatures."""
    y = z[:1].tanh()
    if len(z) == 1:
        return y
    slope = 1 - y * y
    curvature = z[-1:] - 2 * y * z[1:-1].square().sum(0)
    return torch.cat([y, slope * z[1:-1], slope * curvature])


def _layers(
    weights: Weights, stack: Tensor, residual: Callable[[Tensor], Tensor]
) -> tuple[Tensor, list[_Layer]]:
    """Each point's residual, and the factors of its gradient."""
    inputs, outputs = [], []
    for i in range(0, len(weights), 2):
        inputs.append(_tanh_of_stack(stack) if i else stack.detach().requires_grad_())
        stack = inputs[-1] @ weights[i].T
        stack[0] += weights[i + 1]
        outputs.append(stack)
    residuals = residual(stack)
    pairs = zip(torch.autograd.grad(residuals.sum(), outputs), inputs, strict=True)
    return residuals.detach(), [_Layer(g, a.detach()) for g, a in pairs]


def _gram(layers: Sequence[_Layer]) -> Tensor:
    """J Jᵀ, by the tiles of one triangle."""
    wide = [layer for layer in layers if layer.gains_by_factoring()]
    narrow = [torch.einsum("sno,sni->noi", *x) for x in layers if not x.gains_by_factoring()]
    formed = _joined([*narrow, *(layer.g[0] for layer in layers)])
    vectors, count, _ = layers[0].g.shape
    step = _TILE_VECTORS // (vectors if wide else 1)
    cuts = [slice(start, start + step) for start in range(0, count, step)]
    tiles = [[[x[:, cut].flatten(0, 1) for x in layer] for layer in wide] for cut in cuts]
    gram = formed.new_empty(count, count)
    for i, j in itertools.combinations_with_replacement(range(len(cuts)), 2):
        tile, total = formed[cuts[i]] @ formed[cuts[j]].T, None
        for (g, a), (h, b) in zip(tiles[i], tiles[j], strict=True):
            total = (g @ h.T).mul_(a @ b.T) if total is None else total.addcmul_(g @ h.T, a @ b.T)
        if total is not None:
            tile += total.view(vectors, len(tile), vectors, -1).sum(0).sum(1)
        gram[cuts[i], cuts[j]], gram[cuts[j], cuts[i]] = tile, tile.T
    return gram


def _weighted_sum(layers: Sequence[_Layer], scales: Tensor) -> Tensor:
    """Jᵀ times a vector."""
    parts = []
    for g, a in layers:
        g = g * scales[:, None]
        parts += [(g.flatten(0, 1).T @ a.flatten(0, 1)).flatten(), g[0].sum(0)]
    return torch.cat(parts)


def _ntk_by_hand(weights: Weights, points: Tensor) -> Results:
    return (_gram(_layers(weights, points[None], lambda y: y[0, :, 0])[1]),)


def _clipping_by_hand(weights: Weights, points: Tensor) -> Results:
    _, layers = _layers(weights, points[None], lambda y: _squared_error(y[0], points))
    squares = [g[0].square().sum(1) * (a[0].square().sum(1) + 1) for g, a in layers]
    norms = torch.stack(squares).sum(0).sqrt()
    return norms, _weighted_sum(layers, norms.reciprocal().clamp(max=1))


def _gauss_newton_by_hand(weights: Weights, points: Tensor) -> Results:
    stack = points.new_zeros(4, *points.shape)
    stack[0], stack[1, :, 0], stack[2, :, 1] = points, 1, 1
    residuals, layers = _layers(weights, stack, lambda y: _poisson(y[-1, :, 0], points))
    gram = _gram(layers)
    return gram, _weighted_sum(layers, _damped_solve(gram, residuals))


@dataclass(frozen=True)
class Problem:
    plain: Callable[[ModuleType, Weights, Tensor], Results]
    by_hand: Callable[[Weights, Tensor], Results]
    widths: tuple[int, ...]
    points: int
    dtype: torch.dtype = torch.float32


def weights_workload(name: str, problem: Problem) -> Workload:
    def prepare(task: str, backend: str, settings: Settings) -> Call:
        drawn = [torch.rand(problem.points, problem.widths[0]) * 2 - 1]
        for inputs, outputs in itertools.pairwise(problem.widths):
            drawn += [torch.randn(outputs, inputs) / math.sqrt(inputs), torch.randn(outputs) / 10]
        points, *weights = (x.to(settings.device, problem.dtype) for x in drawn)
        if backend == BY_HAND:
            return lambda: problem.by_hand(weights, points)
        compute = compiled_for(backend, partial(problem.plain, transforms_of(backend)))
        return lambda: compute(weights, points)

    def count_parameters() -> int:
        return sum((m + 1) * n for m, n in itertools.pairwise(problem.widths))

    backends = (FUNC, BY_HAND, JETFOLD, JIT)
    return Workload(name, "weights", (FORWARD,), (FORWARD,), backends, prepare, count_parameters)


_STEP = _gauss_newton, _gauss_newton_by_hand

PROBLEMS = {
    "ntk": Problem(_ntk, _ntk_by_hand, (16, 128, 128, 128, 1), 1_000),
    "clipping": Problem(_clipping, _clipping_by_hand, (64, 256, 256, 256, 10), 500),
    "gauss_newton": Problem(*_STEP, (2, 128, 128, 128, 1), 1_000, torch.float64),
    "gauss_newton_narrow": Problem(*_STEP, (2, 32, 32, 32, 1), 2_000, torch.float64),
}

WORKLOADS = tuple(itertools.starmap(weights_workload, PROBLEMS.items()))
