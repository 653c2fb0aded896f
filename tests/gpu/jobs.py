"""The main jobs as training steps, for jetfold or for `torch.func`."""

import torch
from programs import mlp


def hessians(api, net, x):
    return api.hessian(net)(x).square().mean()


def laplacian(api, net, x):
    return api.hessian(net)(x)[0].trace() ** 2


def navier_stokes(api, net, x):
    y, j, h = net(x), api.jacrev(net)(x), api.hessian(net)(x)
    momentum = j[:2] @ y[:2] + j[2] - 0.01 * (h[:2, 0, 0] + h[:2, 1, 1])
    return momentum.square().sum() + (j[0, 0] + j[1, 1]) ** 2


def bilaplacian(api, net, x):
    once = lambda f: lambda t: api.hessian(f)(t).trace()
    return once(once(lambda t: net(t)[0]))(x) ** 2


WIDTHS = {
    hessians: [2, *[64] * 6, 3],
    laplacian: [3, *[64] * 4, 1],
    navier_stokes: [2, *[64] * 6, 3],
    bilaplacian: [2, 32, 32, 32, 1],
}


def network(job):
    return mlp(WIDTHS[job])


def loss_of(api, job, net, **options):
    return lambda x: api.vmap(lambda t: job(api, net, t), **options)(x).mean()


def step(loss, net, x):
    value = loss(x)
    return value, torch.autograd.grad(value, [*net.parameters()], materialize_grads=True)


def counted(pretend, function, *args):
    """The counts of a call, once its programs are built."""
    for _ in range(3):
        function(*args)
    with pretend.counting() as counts:
        function(*args)
    return counts
