"""Users' subclasses of `Tensor` mean inside a transform what they mean outside."""

import pytest
import torch
from oracles import randn
from torch import Tensor, nn
from torch.autograd import functional
from torch.testing import assert_close
from tracing.eager import check, names

import jetfold


def turned(a, b):
    (c, s), (x, y) = a.as_subclass(Tensor).unbind(-1), b.as_subclass(Tensor).unbind(-1)
    return torch.stack([c * x - s * y, c * y + s * x], -1)


class Turn(Tensor):
    """Pairs of a cosine and a sine. PyTorch gives the results of its operations this class."""

    def __mul__(self, other):
        return turned(self, other).as_subclass(type(other))

    def __rmul__(self, other):
        return turned(self, other).flip(-1)


class QuietTurn(Turn):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Pose(nn.Parameter):
    def __mul__(self, other):
        return turned(self, other)


class Degrees(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.sin, Tensor.sin):
            return args[0].as_subclass(Tensor).deg2rad().sin()
        return super().__torch_function__(func, types, args, kwargs)


def reclassed(x):
    x = x * 1
    x.__class__ = Turn
    return x


MAKERS = {
    "as_subclass": lambda x: x.as_subclass(Turn),
    "unbound as_subclass": lambda x: Tensor.as_subclass(x, QuietTurn),
    "constructor": Turn,
    "__class__": reclassed,
    "type of another": lambda x: type(x.as_subclass(Turn))(x),
    "result of an operation": lambda x: Turn(x).sin()[:, [1, 0]].add(x),
    "_make_subclass": lambda x: Tensor._make_subclass(Turn, x),
    "parameter": Pose,
}


@pytest.mark.parametrize("make", **names(MAKERS))
def test_a_subclass_made_inside_keeps_its_product(make):
    f = lambda x: (make(x[:, :2]) * x[:, 2:]).as_subclass(Tensor)
    x = randn(2, 3, 4)
    assert_close(jetfold.vmap(f)(x), torch.stack([f(row) for row in x]))
    assert_close(jetfold.jacrev(f)(x[0]), functional.jacobian(f, x[0]))


def test_a_constructor_takes_numbers():
    assert_close(jetfold.grad(lambda x: (Turn([0, 1]) * x)[0])(torch.ones(2)), -torch.eye(2)[1])


@pytest.mark.parametrize("cls", [Turn, QuietTurn])
def test_a_closed_over_subclass_keeps_its_operators_on_either_side(cls):
    turn = randn(2).as_subclass(cls)
    check(lambda x: (turn * x[:, :2] + x[:, 2:] * turn).as_subclass(Tensor))


def test_torch_function_sees_the_results_of_earlier_calls():
    offset = randn(4).as_subclass(Degrees)
    check(lambda x: (x + offset)[1:].T.sin())


@pytest.mark.parametrize("convert", [lambda w: w.as_subclass(Tensor), Degrees])
def test_a_converted_weight_keeps_its_gradient(convert):
    weight, x = Pose(randn(2)), randn(3, 2)
    f = lambda t: (t + convert(weight)).sin().sum()
    assert_close(*(torch.autograd.grad(y, weight) for y in (jetfold.vmap(f)(x).sum(), f(x))))


@pytest.mark.parametrize("make", [Turn, QuietTurn, Pose])
def test_an_argument_keeps_its_product(make):
    turns, x, v = randn(3, 2), randn(2), randn(3, 2)
    f, plain = lambda turn: turn * x, lambda turn: turned(turn, x)
    assert_close(jetfold.vmap(f)(make(turns)), plain(turns))
    assert_close(jetfold.jacfwd(f)(make(turns)), functional.jacobian(plain, turns))
    assert_close(jetfold.vjp(f, make(turns))[1](v)[0], functional.vjp(plain, turns, v)[1])


def test_arguments_and_values_keep_their_class_and_attributes():
    def f(turn, other):
        product = turn * other
        product.frame = turn.frame
        return product

    for a, b in randn(2, 2, 2):
        turn = QuietTurn(a)
        turn.frame = "body"
        result, _ = jetfold.jvp(f, (turn, Turn(b)), (b, a))
        assert (type(result), result.frame) == (Turn, "body")
        assert_close(result.as_subclass(Tensor), turned(a, b))


def test_a_sample_lacks_the_tensors_that_describe_its_batch():
    batch = Turn(randn(3, 2))
    batch.mask = torch.ones(3)
    with pytest.raises(AttributeError, match="mask"):
        jetfold.vmap(lambda turn: turn.mask.sum() + turn)(batch)


def test_a_subclass_that_is_left_behind_becomes_a_real_one():
    kept, x = [], randn(2)
    jetfold.grad(lambda t: kept.append(Turn(t.sin())) or t.sum())(x)
    assert type(kept[0]) is Turn
    assert_close(kept[0] * x, turned(x.sin(), x))


def test_a_seed_of_autograd_grad_is_cast_without_its_classes_own_method():
    class Labelled(Tensor):
        def to(self, *args, **kwargs):
            return super().to(*args, **kwargs), self.labels

    def slope(x):
        seed = torch.ones_like(x).as_subclass(Labelled)
        return torch.autograd.grad(x.sin(), x, seed, create_graph=True)[0].as_subclass(Tensor).sum()

    x = randn(3)
    assert_close(jetfold.grad(slope)(x), -x.sin())
