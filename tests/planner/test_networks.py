"""Real architectures get the same plans as a plain network, and the right numbers."""

import pytest
import torch
from oracles import central_hessian, randn, slope_along
from programs import Kernels
from torch import nn
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning")

WIDTH = 48
"""Each network sends `rows` vectors through square layers of this size."""


class Gated(nn.Module):
    rows = 1

    def __init__(self):
        super().__init__()
        self.inputs, self.gate = nn.Linear(6, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        u, v, h = self.inputs(x).tanh().chunk(3)
        return torch.lerp(u, v, self.gate(h).sigmoid()).square().mean()


class Fourier(nn.Module):
    rows = 1

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(6, WIDTH // 2))
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())

    def forward(self, x):
        features = torch.cat([f(x @ self.frequencies) for f in (torch.sin, torch.cos)])
        return (features + self.block(features)).tanh().mean()


class Attention(nn.Module):
    rows = 4 * 3  # queries, keys, values and results

    def __init__(self):
        super().__init__()
        self.embed, self.attend = nn.Linear(2, WIDTH), nn.MultiheadAttention(WIDTH, 4)

    def forward(self, x):
        h = self.embed(x.view(3, 2)).tanh()
        return self.attend(h, h, h, need_weights=False)[0].sin().sum()


class Wavefunction(nn.Module):
    rows = 3

    def __init__(self):
        super().__init__()
        self.orbitals = nn.Sequential(
            nn.Linear(3, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3)
        )

    def forward(self, x):
        positions = x.view(3, 2)
        radii = positions.norm(dim=-1, keepdim=True)
        matrix = self.orbitals(torch.cat([positions, radii], -1)) * torch.exp(-radii)
        return torch.linalg.slogdet(matrix + torch.eye(3))[1] + torch.pdist(positions).sum()


@pytest.mark.parametrize("kind", [Gated, Fourier, Attention, Wavefunction])
def test_a_laplacian_and_its_weight_gradients(kind):
    net, x = kind().double(), randn(400, 6)
    laplacian = jetfold.vmap(lambda x: jetfold.hessian(net)(x).trace())
    with torch.no_grad(), Kernels(WIDTH) as kernels:
        values = laplacian(x)
    assert kernels.rows == (1 + 6 + 1) * net.rows * len(x)
    assert_close(values[0], central_hessian(net, x[0]).trace(), rtol=1e-5, atol=1e-6)

    weights = dict(net.named_parameters())
    direction = [torch.randn_like(w) for w in weights.values()]

    def loss(*values):
        f = lambda x: jetfold.functional_call(net, dict(zip(weights, values, strict=True)), x)
        return jetfold.vmap(jetfold.laplacian(f))(x[:5]).sum()

    found = torch.autograd.grad(laplacian(x[:5]).sum(), [*weights.values()], materialize_grads=True)
    slope = sum((g * v).sum() for g, v in zip(found, direction, strict=True))
    assert_close(slope, slope_along(loss, weights.values(), direction), rtol=1e-6, atol=1e-6)
