"""A derivative with very many directions runs them in tiles."""

import pytest
import torch
from oracles import randn
from programs import every_plan, gradients, mlp
from torch.testing import assert_close

import jetfold
from jetfold import divergence, explain, hessian, hessian_diagonal, jacfwd, jacrev, laplacian


def test_a_hessian_of_a_few_hundred_atoms_is_tiled():
    i, waves = torch.arange(200).repeat_interleave(6), torch.linspace(0.1, 2, 64)
    j = (i + torch.tensor([-3, -2, -1, 1, 2, 3]).repeat(200)) % 200

    def energy(x):
        messages = torch.sin((x[i] - x[j]).norm(dim=-1, keepdim=True) * waves)
        return torch.tanh(x.new_zeros(200, 64).index_add(0, i, messages)).sum()

    assert explain(hessian(energy), torch.randn(200, 3)).peak_bytes < 100e6


@pytest.mark.parametrize(
    "operator",
    [
        lambda: laplacian(lambda x: x.sin().sum() ** 2),
        lambda: hessian_diagonal(lambda x: x.sin().sum() ** 2),
        lambda: divergence(lambda x: x.sin() * x.sum()),
    ],
)
def test_a_diagonal_keeps_to_the_budget(operator, budget):
    budget(20 << 20)
    assert explain(operator(), torch.ones(5000)).peak_bytes <= 40 << 20


WEIGHTED = lambda f: lambda x: (hessian_diagonal(f)(x) * torch.arange(1.0, 71).view(x.shape)).sum()


@pytest.mark.parametrize("shape", [(70,), (35, 2)])
@pytest.mark.parametrize("operator", [laplacian, hessian_diagonal, WEIGHTED])
def test_tiles_of_directions_agree_with_the_whole(operator, shape, budget):
    net, x = mlp([70, 40, 8, 2]), randn(*shape).requires_grad_()
    f = operator(lambda x: (y := net(x.flatten())) * y.flip(0))
    expected = every_plan(f, x, only=["as written"])[0]["as written"]
    budget(40_000)
    found = every_plan(f, x, only=["Taylor, tiled"])[0]["Taylor, tiled"]
    assert_close(found, expected)
    assert_close(*(gradients(y, [x, *net.parameters()]) for y in (found, expected)))


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_the_diagonal_of_a_tiled_jacobian(transform):
    net, x = mlp([9, 5, 9]), randn(9).requires_grad_()
    found = jetfold.functionalize(lambda x: transform(net, chunk_size=4)(x).diagonal())(x)
    expected = transform(net)(x).diagonal()
    assert_close((found, gradients([found], [x])), (expected, gradients([expected], [x])))


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_tiles_add_no_product_with_the_identity(transform, budget):
    net, x = mlp([300, 400, 300]), randn(300)
    whole, expected = explain(transform(net), x), transform(net)(x)
    budget(400_000)
    tiled = explain(transform(net), x)
    assert "tiles" in str(tiled) and tiled.flops < 1.05 * whole.flops
    assert_close(jetfold.functionalize(transform(net))(x), expected)
