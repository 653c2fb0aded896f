"""Reading, writing and reducing at indices, embeddings, and shapes that depend on values."""

import random

import pytest
import torch
import torch.nn.functional as nnf
from oracles import central_hessian, central_jacobian, check_operation, randn
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning")

REPEATS = torch.tensor([2, 0, 2, 1])
GRID = torch.tensor([[0, 2, 0], [0, 1, 2], [2, 2, 0]])
MASK = torch.tensor([[True, False, True], [False, True, True]])
OFFSETS = torch.tensor([0, 3, 3])
REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


def assigned(x, subscript, value):
    x = x.clone()
    x[subscript] = value
    return x


def looped(f, *stacks):
    return torch.stack([f(*sample) for sample in zip(*stacks, strict=True)])


CASES = {
    "index": (lambda x: x[[0, -1, 0], :, GRID].sin(), (2, 2, 3)),
    "index_mask": (lambda x: x[:, MASK].sin(), (2, 2, 3)),
    "index_put": (lambda x, v: assigned(x, (..., REPEATS - 3), v).sin(), (2, 4), (4,)),
    "index_put_mask": (lambda x, v: assigned(x, MASK, v).sin(), (2, 3, 2), (4, 1)),
    "index_put_where": (lambda x, v: assigned(x, MASK, v).sin(), (2, 3, 2), (2,)),
    "accumulate": (lambda x, v: x.index_put((REPEATS,), v, True).sin(), (3, 2), (4, 1)),
    "index_add": (lambda x, v: x.index_add(1, REPEATS, v, alpha=3).sin(), (2, 3), (2, 4)),
    "index_copy": (lambda x, v: x.index_copy(0, REPEATS, v).sin(), (4, 2), (4, 2)),
    "index_fill": (lambda x, v: x.index_fill(1, -REPEATS, v).sin(), (2, 4), ()),
    "gather": (lambda x: x.gather(1, GRID[:2]).sin(), (3, 4)),
    "take_put": (lambda x, v: x.put(-GRID[1], v).take(GRID - 2).sin(), (2, 3), (3,)),
    "scatter": (lambda x, v: x.scatter(0, GRID, v).sin(), (4, 4), (4, 5)),
    "masked": (lambda x, v: x.masked_scatter(MASK, v).masked_select(MASK[0]).sin(), (2, 3), (5,)),
    "repeat_interleave": (lambda x: x.repeat_interleave(REPEATS, 1).sin(), (2, 4)),
    "embedding": (lambda w: nnf.embedding(GRID, w).sin(), (4, 2)),
    "bag_weights": (
        lambda w, s: nnf.embedding_bag(REPEATS, w, OFFSETS, mode="sum", per_sample_weights=s).sin(),
        (3, 2),
        (4,),
    ),
    "bag_mean": (lambda w: nnf.embedding_bag(GRID, w, padding_idx=0).sin(), (3, 2)),
    "bag_max": (lambda w: nnf.embedding_bag(REPEATS, w, OFFSETS, mode="max").sin(), (3, 2)),
    "bincount": (lambda w: torch.bincount(REPEATS, w, 4).sin(), (4,)),
}


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    f, *shapes = CASES[name]
    check_operation(f, *(randn(*shape) for shape in shapes), order=2)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_reduce(reduce, include_self):
    f = lambda x, v: x.scatter_reduce(0, GRID, v, reduce, include_self=include_self).sin()
    check_operation(f, randn(4, 4), randn(3, 3), order=2)


def test_scattered_products_are_right_at_zeros():
    index = torch.tensor([0, 1, 0, 1, 0, 2])
    f = lambda v: v.new_full((4,), 2).scatter_reduce(0, index, v, "prod")
    check_operation(f, torch.tensor([0, 0, 0, 3, 0, 0], dtype=torch.float64))


def test_ties_share_the_gradient_but_an_excluded_self_takes_none():
    index, zeros = torch.tensor([0, 0]), torch.zeros(2)
    for include_self, share in ((True, 1 / 3), (False, 1 / 2)):
        f = lambda v, i=include_self: zeros.scatter_reduce(0, index, v, "amax", include_self=i)[0]
        assert_close(jetfold.grad(f)(zeros), torch.full((2,), share))


def random_subscript(rng, shape):
    items, axis = [], 0
    while axis < len(shape) and (not items or rng.random() < 0.8):
        size, kind = shape[axis], rng.choice("issttlmn")
        if kind == "m":
            mask = torch.zeros(shape[axis : axis + rng.randint(1, 2)], dtype=torch.bool)
            mask.view(-1)[rng.sample(range(mask.numel()), 2)] = True
        items.append(
            {
                "i": rng.randrange(-size, size),
                "s": slice(rng.randrange(size), None, rng.randint(1, 2)),
                "t": torch.randint(-size, size, rng.choice([(2,), (3, 1), (1,)])),
                "l": [rng.randrange(-size, size) for _ in range(2)],
                "m": mask if kind == "m" else None,
                "n": None,
            }[kind]
        )
        axis += mask.ndim if kind == "m" else kind != "n"
    return tuple(items)


@pytest.mark.parametrize("seed", range(40))
def test_random_subscripts_read_and_write_as_in_pytorch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    xs = randn(2, 3, 2, 4, 2)
    subscript = random_subscript(rng, xs.shape[1:])
    shape = xs[0][subscript].shape
    values = randn(2, *shape[rng.randint(0, len(shape)) :])
    read, write = lambda x: x[subscript], lambda x, v: assigned(x, subscript, v)
    assert_close(jetfold.vmap(read)(xs), looped(read, xs))
    assert_close(jetfold.vmap(write)(xs, values), looped(write, xs, values))


MAPPED = {
    "index": lambda x, i: x[i, i.flip(0) - 3],
    "scalar": lambda x, i: x[i[0]] * x[..., i[1] - 3, None] + x[i[1], i[2]] + x[i, i[0]],
    "scalar_write": lambda x, i: assigned(x, (slice(1, None), i[0]), x[i[1], 1:] ** 2),
    "index_put": lambda x, i: assigned(x, i, x * 2),
    "mask_number": lambda x, i: assigned(x, x > i - 1, 5.0),
    "mask_row": lambda x, i: assigned(x, i > 0, x[0]),
    "mask_column": lambda x, i: assigned(x, (slice(None), i > 0), x[:, :1]),
    "mask_no_axes": lambda x, i: assigned(x, i[0] > 0, 3.0),
    "mask_values": lambda x, i: assigned(x, torch.arange(3) != i[0], x[:2] * 2),
    "masked_scatter": lambda x, i: x.masked_scatter(i > 0, x * 2),
    "scatter": lambda x, i: x.scatter(1, i[None], 2.0).scatter_add(0, i[None], x[:1]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x * 2, "prod", include_self=False),
    "embedding": lambda x, i: nnf.embedding(i, x, padding_idx=1, scale_grad_by_freq=True),
    "bag": lambda x, i: nnf.embedding_bag(REPEATS, x, i.sort()[0] - i.min(), mode="max"),
    "bag_end": lambda x, i: nnf.embedding_bag(i, x, OFFSETS, include_last_offset=True),
    "one_hot": lambda x, i: x * nnf.one_hot(i, 3),
    "repeat": lambda x, i: x.repeat_interleave(i.bincount(minlength=3), 0, output_size=3),
    "nonzero_static": lambda x, i: x[i.nonzero_static(size=4)[:, 0]],
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", MAPPED)
def test_indices_may_differ_between_samples(name):
    f, xs, indices = MAPPED[name], randn(3, 3, 3), GRID
    assert_close(jetfold.vmap(f)(xs, indices), looped(f, xs, indices))
    loss = lambda x, i: f(x, i).sin().sum()
    if name in ("index_put", "index_reduce"):  # PyTorch's gradient is wrong where indices repeat
        expected = [central_jacobian(lambda x, i=i: loss(x, i), xs[0]) for i in indices]
    else:
        x = xs[0].clone().requires_grad_()
        expected = [torch.autograd.grad(loss(x, i), x)[0] for i in indices]
    assert_close(jetfold.vmap(jetfold.grad(loss), (None, 0))(xs[0], indices), torch.stack(expected))


OUT_OF_RANGE = {
    "above": lambda x, i: x[i + 1],
    "below": lambda x, i: x[i - 4],
    "second_axis": lambda x, i: x[i * 0, i + 1],
    "write": lambda x, i: assigned(x, (i * 0, i + 1), 1.0),
    "index_select": lambda x, i: x.index_select(0, i - 1),
    "gather": lambda x, i: x.gather(0, i[None] - 1),
    "scatter": lambda x, i: x.scatter(0, i[None] + 1, 1.0),
    "embedding": lambda x, i: nnf.embedding(i - 1, x),
    "long_table": lambda x, i: x.repeat(10_000, 1)[i + 29_998],
    "one_hot": lambda x, i: x * nnf.one_hot(i + 1, 3),
    "bincount": lambda x, i: x * (i + 1).bincount(minlength=3),
    "offsets": lambda x, i: nnf.embedding_bag(i, x, i + 1),
    "mask_count": lambda x, i: assigned(x, i > 0, x),
    "mask_shape": lambda x, i: assigned(x, i[:1] > 0, 1.0),
    "masked_scatter": lambda x, i: x.masked_scatter(i > 0, x[0]),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_bad_indices_raise(name):
    loss = lambda x, i: OUT_OF_RANGE[name](x, i).sum()
    for f in (loss, jetfold.grad(loss)):
        with pytest.raises((IndexError, RuntimeError), match=r"bounds|range|must|mask"):
            jetfold.vmap(f, (None, 0))(randn(3, 3), GRID)


def test_a_mapped_mask_cannot_select():
    with pytest.raises(RuntimeError, match="vmap"):
        jetfold.vmap(lambda x: x[x > 0].sum())(randn(2, 3))


def test_a_long_table_counts_from_its_end():
    x = torch.arange(100_000.0)
    assert jetfold.vmap(lambda i: x[i])(torch.tensor([-1, 7])).tolist() == [99_999, 7]


def test_max_norm_rescales_the_rows_that_are_used():
    table, twin = (torch.nn.Embedding(4, 3, max_norm=0.5) for _ in range(2))
    twin.load_state_dict(table.state_dict())
    x = torch.randn(3)
    slope = jetfold.grad(lambda x: (table(REPEATS) * x).square().sum())(x)
    expected = 2 * x * twin(REPEATS).square().sum(0)
    assert_close((slope, table.weight), (expected, twin.weight))
    slope.sum().backward()
    expected.sum().backward()
    assert_close(table.weight.grad, twin.weight.grad)


def test_shapes_may_depend_on_what_is_differentiated():
    def f(x):
        values, counts = x.unique(return_counts=True)
        columns = x.unique(dim=1).square().sum() + x.unique_consecutive().sin().sum()
        classes = nnf.one_hot((x > 0).long()).sum() + len(x.nonzero()) + len(torch.where(x)[0])
        return (values**3 * counts * torch.arange(len(values))).sum() * classes + columns

    x = randn(2, 3)
    assert_close(jetfold.grad(f)(x), central_jacobian(f, x))
    assert_close(jetfold.hessian(f)(x), central_hessian(f, x), atol=1e-4, rtol=1e-4)


EDGES = {
    "no_indices": lambda x: x[REPEATS[:0]],
    "no_writes": lambda x: assigned(x, REPEATS[:0], x[:1]),
    "empty_operand": lambda x: x[:, :0][REPEATS].index_add(0, REPEATS, x[REPEATS, :0]),
    "no_axes": lambda x: x[0, 0].index_select(0, REPEATS[1]).gather(0, REPEATS[1]),
    "no_axes_write": lambda x: x[0, 0].scatter(0, REPEATS[1], x[1, 1]).index_fill(0, REPEATS[1], 1),
    "int32": lambda x: assigned(x, GRID[1].int(), x.flip(0))[REPEATS.int()],
    "scatter": lambda x: x.scatter(1, GRID, x.flip(0)).scatter_add(0, GRID, x),
    "product": lambda x: x.scatter_reduce(1, GRID, x, "prod"),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.int32, torch.bool])
@pytest.mark.parametrize("name", EDGES)
def test_other_dtypes_and_degenerate_shapes(name, dtype):
    xs = torch.randint(3, (2, 3, 3)).to(dtype)
    assert_close(jetfold.vmap(EDGES[name])(xs), looped(EDGES[name], xs))


def test_complex_derivatives():
    f = lambda x, v: assigned(x, REPEATS, v).scatter_reduce(0, REPEATS, v, "prod")[GRID] ** 2
    check_operation(f, *torch.randn(2, 4, dtype=torch.complex128), order=2)


@pytest.mark.parametrize("name", ["index", "index_put", "scatter", "embedding", "bag", "one_hot"])
def test_meta_device(name):
    f = MAPPED[name] if name != "bag" else lambda x, i: nnf.embedding_bag(i[None], x)
    loss = lambda x, i: f(x, i).sin().sum()
    slopes = jetfold.vmap(jetfold.grad(loss))(torch.empty(3, 3, 3, device="meta"), GRID.to("meta"))
    assert slopes.is_meta and slopes.shape == (3, 3, 3)
