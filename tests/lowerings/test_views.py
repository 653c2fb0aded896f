"""Padding, rearrangements, and writes through views, held against eager PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as nnf
from oracles import check_operation, randn
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning")

WINDOW = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 0), "stride": (1, 2)}
CASES = {
    "constant": (lambda x: nnf.pad(x, (1, -1, 2, 0), value=2.0) + nnf.pad(x, (0, 0, 1, 1)), (2, 3)),
    "cropped_away": (lambda x: nnf.pad(x, (-3, 2), value=1.0) * x.sum(), (2, 3)),
    "reflect": (lambda x: nnf.pad(x, (2, -1, 1, 0), "reflect"), (2, 2, 4)),
    "replicate": (lambda x: nnf.pad(x, (3, 0, 0, 1, 1, 1), "replicate"), (1, 2, 2, 2)),
    "circular": (lambda x: nnf.pad(x, (2, -1, 1, 2), "circular"), (1, 2, 4)),
    "roll": (lambda x: x.roll((1, -4), (0, 1)) * x.roll(2) + x.rot90(2), (2, 3)),
    "triangles": (lambda x: x.tril(-1) + x.triu(1) ** 2, (2, 3, 4)),
    "blocks": (torch.block_diag, (2, 3), (2,), ()),
    "unfold": (lambda x: x.unfold(0, 3, 2), (6, 2)),
    "im2col": (lambda x: nnf.unfold(x, **WINDOW), (2, 3, 5)),
    "col2im": (lambda x: nnf.fold(x, (3, 5), **WINDOW), (1, 12, 6)),
    "pixels": (lambda x: nnf.pixel_unshuffle(nnf.pixel_shuffle(x, 2).flip(1), 2), (8, 1, 2)),
    "channels": (lambda x: nnf.channel_shuffle(x, 2), (1, 6, 2)),
    "slice_scatter": (lambda x, y: x.slice_scatter(y, 1, 1, None, 2), (2, 5), (2, 2)),
    "diagonal_scatter": (
        lambda x, y: x.diagonal_scatter(y, 1).select_scatter(y, 1, 0),
        (2, 3),
        (2,),
    ),
    "copies": (lambda x: torch.narrow_copy(torch.t_copy(x), 0, -2, 2), (2, 3)),
    "tensor_split": (lambda x: x.tensor_split(torch.tensor([1, 3]))[1], (5,)),
    "as_strided": (lambda x: (x * 2).T.as_strided((3, 2), (1, 2), 1), (2, 3)),
    "beyond_a_view": (lambda x: (x * 2)[1, 1:].as_strided((2, 2), (3, 1)), (3, 3)),
    "as_strided_scatter": (lambda x, y: (x * 2).as_strided_scatter(y, (2,), (3,), 1), (2, 3), (2,)),
}


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    f, *shapes = CASES[name]
    check_operation(lambda *xs: f(*xs).sin(), *(randn(*shape) for shape in shapes), order=2)


def agree(f, x):
    """Values and gradients, under `vmap` too. `f` may change its argument."""
    on_copy = lambda x: torch.cat([y.flatten().to(x.dtype) for y in f(x * 1)])
    expected, weights = on_copy(x), torch.randn_like(on_copy(x))
    assert_close(jetfold.vmap(on_copy)(x.expand(2, *x.shape))[1], expected)
    loss, leaf = lambda x: on_copy(x) @ weights, x.clone().requires_grad_()
    assert_close(jetfold.grad(loss)(x), torch.autograd.grad(loss(leaf), leaf)[0])


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[None].movedim(0, -1),
    lambda x: x.squeeze(),
    lambda x: x[..., -1],
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x.diagonal(1, -1, 0),
    lambda x: x.unbind(-1)[0],
    lambda x: x.chunk(2)[-1],
    lambda x: x.unfold(0, 2, 3),
    lambda x: x.expand(1, *x.shape),
    lambda x: x.reshape(-1),
    lambda x: x.contiguous(),
    lambda x: x.unflatten(0, (2, -1)),
    lambda x: torch.view_as_complex(x.unflatten(-1, (-1, 2))).imag,
    lambda x: x.as_strided(x.shape[:1], x.stride()[:1], x.storage_offset()),
]
WRITES = [
    lambda x, y: x.mul_(y),
    lambda x, y: x.zero_(),
    lambda x, y: x.fill_(y),
    lambda x, y: x.copy_(x.sin()),
    lambda x, y: x.masked_fill_(x > 0, 2),
    lambda x, y: x.unsqueeze(0).index_fill_(0, torch.tensor([0]), y),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_writes_through_views(seed):
    rng, x = random.Random(seed), randn(4, 3, 4)
    tensors, steps = [x.clone()], []
    while len(steps) < 7:
        k = rng.choice([-1, -1, rng.randrange(len(tensors))])
        if len(steps) in (3, 6):
            steps.append((rng.choice(WRITES), k))
            continue
        try:
            tensors.append((view := rng.choice(VIEWS))(tensors[k]))
        except (IndexError, RuntimeError):
            continue
        steps.append((view, k))

    def run(x):
        y, tensors = x.sum(), [x]
        for step, k in steps:
            if step in WRITES:
                step(tensors[k], y)
            else:
                tensors.append(step(tensors[k]))
        return torch.cat([tensor.flatten() for tensor in tensors])

    # Autograd refuses some of these writes, so differences judge the gradient.
    direction, weights = torch.randn_like(x), torch.randn_like(run(x.clone()))
    slope = (run(x + 1e-6 * direction) - run(x - 1e-6 * direction)) @ weights / 2e-6
    assert_close(jetfold.vmap(lambda x: run(x * 1))(x[None])[0], run(x.clone()))
    gradient = jetfold.grad(lambda x: run(x * 1) @ weights)(x)
    assert_close((gradient * direction).sum(), slope, atol=1e-5, rtol=1e-5)


def in_place_views(x):
    row, alias = x[0], x.view(2, 3)
    alias.t_().unsqueeze_(0).transpose_(1, 2).squeeze_()[1].mul_(3)
    row.as_strided_((2,), (4,), 1).add_(1)
    return x, row, alias


def diagonals(x):
    tall, cube = x.repeat(4, 1), x[:, :2].repeat(2, 1, 1)
    x[:, 1:].fill_diagonal_(5)
    return x, tall.fill_diagonal_(0, wrap=True), cube.fill_diagonal_(1)


def complex_parts(x):
    z = torch.complex(x, x * x)
    z.real[0] = x[1]
    z.conj()[1].mul_(2j)
    torch.view_as_real(z)[:, 0].neg_()
    return (torch.view_as_real(z),)


@pytest.mark.parametrize("f", [in_place_views, diagonals, complex_parts])
def test_mutation_and_its_gradient(f):
    agree(f, randn(2, 3))


def resizing(x):
    small = x.view(-1).resize_(2, 2)
    small[1] = 7
    large = (x * 2).resize_(2).resize_(3, 3)
    large[2] = 0
    return x, small, large, (x * 3).resize_as_(x.T)


def setting(x):
    other = x.new_empty(0).set_(x[1])
    other += 1
    return x, other


def bits(x):
    x.view(torch.int64)[0].bitwise_and_(2**63 - 1)
    return x, x.view(torch.int16)[:, 3]


def outputs(x):
    empty, total, single = x.new_empty(0), x.new_zeros(3), x.new_empty(2, 3, dtype=torch.float32)
    assert torch.mul(x, x, out=empty) is empty
    torch.sum(x, 0, out=total)
    torch.add(x, 1, out=single)
    torch.cat([total[:1], total[1:].flip(0)], out=x[0])
    torch.index_select(empty, 1, torch.tensor([2]), out=x[:, 1:2])
    values, places = torch.max(x, 1, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64)))
    return x, empty, total, single, values, places


@pytest.mark.parametrize("f", [resizing, setting, bits, outputs])
def test_mutation_that_autograd_refuses(f):
    x = randn(2, 3)
    assert_close(jetfold.functionalize(lambda x: f(x * 1))(x), f(x * 1))
    assert_close([y[0] for y in jetfold.vmap(lambda x: f(x * 1))(x[None])], list(f(x * 1)))


def test_a_storage_offset_counts_from_the_start_of_the_storage():
    x = torch.arange(9.0)[2:]
    f = lambda x: x.as_strided((2,), (2,), 3) + x[1:].as_strided((2,), (1,), x.storage_offset())
    assert_close(jetfold.vjp(f, x)[0], f(x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.as_strided((2,), (1,), 5),
        lambda x: (x * 1).unfold(1, 2, 1)[:, 0].zero_(),
        lambda x: (x * 1).expand(2, 2, 3)[0].zero_(),
    ],
)
def test_what_cannot_be_made_right_raises(f):
    with pytest.raises(jetfold.UnsupportedError, match=r"test_views\.py"):
        jetfold.grad(lambda x: f(y := x * 1).sum() + y.sum())(randn(2, 3))


def test_a_traced_index_gives_a_view():
    def f(x, i):
        y = x * 1
        row = y[i]
        row.mul_(x[0])
        y[i, i] += 1
        return (y * row).sum()

    x = randn(2, 3)
    slope = jetfold.make_fx(jetfold.grad(f))(x, torch.tensor(0))
    for i in torch.tensor([1, 0, -1]):
        assert_close(slope(x, i), jetfold.grad(f)(x, i))
