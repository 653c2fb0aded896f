"""Tiled runs equal whole ones, and their memory does not grow with the batch."""

import random

import pytest
import torch
from oracles import randn
from programs import Kernels, gradients, mlp, navier_stokes, random_program
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacfwd, jacrev, vmap


@pytest.mark.parametrize("size", [0, 1, 53])
@pytest.mark.parametrize("seed", range(5))
def test_tiled_and_whole_runs_agree_with_their_gradients(size, seed, budget):
    f, weights = random_program(random.Random(seed), 2, 3)
    x = randn(size, 2).requires_grad_()

    def run():
        outputs = vmap(lambda x: (hessian(f)(x), f(x), weights[0].sum()))(x)
        first = gradients(outputs, [x, *weights], create_graph=True)
        return (
            outputs,
            gradients(outputs, [x, *weights], retain_graph=True),
            gradients(first, [x, *weights]),
        )

    whole = run()
    budget(6000)
    assert_close(run(), whole)
    assert whole[0][0].shape == (size, 3, 2, 2)


LOSSES = {
    "mean": lambda r, x: r.square().mean(),
    "weighted": lambda r, x: (
        ((r[:, 0] - x[:, 1]) ** 2 * x[:, 0].cos()).sum() + r.T[1:].abs().mean()
    ),
    "root": lambda r, x: r.square().sum().sqrt(),
    "variance": lambda r, x: (r - r.mean(0)).square().mean(),
    "coupled": lambda r, x: (r[1:] * r[:-1]).sum() + (r.T @ r).sin().sum(),
    "mapped again": lambda r, x: vmap(torch.outer)(r, x).reshape(len(x), -1).sin().mean(),
    "two batches": lambda r, x: r.sin().sum() * vmap(torch.dot)(x[:20], r[5:25, :2]).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_over_a_tiled_batch_has_the_whole_batchs_gradient(name, budget):
    net, x = mlp([2, 16, 16, 3]), randn(47, 2).requires_grad_()
    inputs = [x, *net.parameters()]
    loss = lambda x: LOSSES[name](vmap(navier_stokes(net))(x), x)
    expected = gradients([value := loss(x)], inputs)
    slope = torch.autograd.grad(loss(x), x)[0]
    budget(20_000)
    assert_close(together := jetfold.functionalize(loss)(x), value)
    assert_close(gradients([together], inputs), expected)
    assert_close(grad(loss)(x), slope)


def test_a_scalar_loss_gets_its_gradient_in_the_same_pass(budget):
    net, x = mlp([2, 96, 96, 3]), randn(50, 2)
    loss = jetfold.functionalize(lambda x: vmap(navier_stokes(net))(x).square().mean())
    budget(200_000)
    with Kernels(96) as kernels:
        loss(x).backward()
    assert kernels.rows == 2 * 4 * len(x)  # forward and transposed, and never again


def test_no_temporary_grows_with_the_batch(budget):
    net, largest = mlp([2, 96, 96, 1]), []
    budget(1 << 20)
    for size in (1000, 3000):
        with Kernels() as kernels:
            vmap(jetfold.laplacian(net))(randn(size, 2)).square().sum().backward()
        largest.append(kernels.largest)
    assert max(largest) * 8 < 1 << 20


def test_chunk_size_caps_the_tile():
    net, x = mlp([2, 30, 1]), randn(200, 2)
    with torch.no_grad(), Kernels() as kernels:
        result = vmap(net, chunk_size=16)(x)
    assert kernels.largest <= 16 * 30
    assert_close(result, net(x))


@pytest.mark.parametrize("transform", [jacfwd, jacrev, hessian])
def test_chunked_jacobians_equal_whole_ones(transform):
    net, x = mlp([7, 9, 8]), randn(7)
    chunked, whole = transform(net, chunk_size=3)(x), transform(net)(x)
    assert_close(chunked, whole)
    assert_close(gradients([chunked], net.parameters()), gradients([whole], net.parameters()))


@pytest.mark.parametrize("size", [5, 1024])
def test_a_pullback_through_a_vmap_can_be_mapped(size, budget):
    x, cotangents = randn(size, 3), randn(9, size, 3)
    budget(2000)
    mapped = lambda x: vmap(jetfold.vjp(vmap(torch.sin), x)[1])(cotangents)[0]
    assert_close(mapped(x), cotangents * x.cos())
    assert_close(jetfold.functionalize(mapped)(x), cotangents * x.cos())


def test_half_precision_gradients_are_added_in_float32(budget):
    w, x = torch.ones(8, dtype=torch.bfloat16, requires_grad=True), torch.ones(4096, 8).bfloat16()
    budget(256)
    vmap(lambda x: (w * x).sum())(x).sum().backward()
    assert_close(w.grad, torch.full_like(w, 4096), rtol=0.01, atol=0)


def test_one_node_may_read_a_mapped_input_twice():
    x = randn(5, 3)
    assert_close(vmap(lambda x: x * x, chunk_size=2)(x), x * x)
