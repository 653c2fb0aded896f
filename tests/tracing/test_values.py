"""Python and NumPy reading values in mid-function."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from oracles import randn
from programs import Kernels
from torch.distributions import Normal
from torch.testing import assert_close
from tracing.eager import check, names

import jetfold

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


def halved_until_small(x):
    while x.norm() > 1:
        x = x / 2
    return x


def filled_by_numpy(x):
    result = torch.empty_like(x)
    np.sin(x.detach().numpy(), out=result.numpy())
    return result * x


def changed_behind_an_array(x):
    scale = torch.ones(4, dtype=x.dtype)
    array = scale.numpy()
    scale.mul_(3)
    return x * array[0]


def sharing_with_numpy(x):
    array = np.ones(4)
    shared = torch.from_numpy(array)
    y = x * shared.clone()
    array[0] = 5
    shared[1:].mul_(3)
    return y + shared.clone() * x * array[1]


READERS = {
    **{
        f.__name__: f
        for f in (halved_until_small, filled_by_numpy, changed_behind_an_array, sharing_with_numpy)
    },
    "item": lambda x: x * x[0, 0].item(),
    "math": lambda x: x * math.sin(x[0, 0]) + int(x.abs().sum()) * x,
    "tolist": lambda x: x * sum(x.tolist()[0]),
    "list of tensors": lambda x: x * torch.tensor([x[0, 0], x[0, 1], 2.0, x[1, 1]]),
    "as_tensor of a list": lambda x: x * torch.as_tensor([x[0, 0]]),
    "slice bound": lambda x: x[: (x > 0).sum() // 4 + 1],
    "list index": lambda x: x * [1, 2, 3, 4][x[0].argmax()],
    "builtins": lambda x: max(x[0]) * torch.stack(sorted(x[1])),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x * x.detach().round().unique().sum(),
    "repeats": lambda x: x.repeat_interleave((x[:, 0] > 0).long() + 1, 0),
    "allclose": lambda x: x if torch.allclose(x, x + 1) else -x,
    "ufunc": lambda x: x * torch.from_numpy(np.exp(x.detach().cpu().numpy())),
    "dlpack": lambda x: x * torch.from_dlpack(x.detach()),
    "apply_": lambda x: x * x.detach().clone().apply_(lambda v: v * 2),
    "deepcopy": lambda x: x * copy.deepcopy(x.detach()) * copy.deepcopy(SCALE),
}
SCALE = torch.tensor([1.0, 2.0, 3.0, 4.0])


@pytest.mark.parametrize("f", **names(READERS))
def test_a_function_that_reads_values(f):
    check(f, mapped=False)


def test_an_empty_tensor_that_python_reads_holds_what_the_program_will_find():
    def f(x):
        del [torch.Tensor.numpy(torch.full_like(x, 7.0).detach())][0]  # leaves memory to reuse
        return x.sum() * (1 + torch.empty_like(x).abs().sum().item())

    assert jetfold.grad(f)(torch.ones(64)).tolist() == [1] * 64


def test_a_branch_on_an_inner_derivative():
    def newton(a):
        x, residual = a, lambda t: t * t - a
        while residual(x).abs() > 1e-12:
            x = x - residual(x) / jetfold.grad(residual)(x)
        return x

    a = torch.tensor(2.0, dtype=torch.float64)
    assert_close(jetfold.grad_and_value(newton)(a), (0.5 / a.sqrt(), a.sqrt()))


def test_what_python_has_read_is_not_computed_again():
    weight, x = randn(96, 96), randn(5, 96)

    def f(x):
        y = (x @ weight).tanh().sum()
        return y if y < 1e9 else -y

    jetfold.grad_and_value(f)(x)
    with Kernels(96) as plain:
        jetfold.grad_and_value(lambda x: (x @ weight).tanh().sum())(x)
    with Kernels(96) as branching:
        jetfold.grad_and_value(f)(x)
    assert branching.rows <= plain.rows


def test_a_tensor_prints_its_values_or_under_vmap_its_shape():
    x, shown = torch.tensor([[1.5, 2.0]]), []

    def f(t):
        shown.append((str(t * 2), str(x)))
        return t.sum()

    jetfold.grad(f)(x)
    jetfold.vmap(f)(x)
    assert shown[0] == (str(x * 2), str(x))
    assert shown[1] == ("traced_tensor(shape=[2], dtype=torch.float32)", str(x))
    jetfold.grad(lambda t: (shown.append(f"{t.sum():.2f}"), t.sum())[1])(x)
    assert shown[2] == "3.50"


def test_a_tensor_can_be_saved_in_mid_function():
    file, x = io.BytesIO(), randn(3)
    jetfold.grad(lambda t: (torch.save(t.sin(), file), t.sum())[1])(x)
    assert_close(torch.load(io.BytesIO(file.getvalue())), x.sin())


def test_a_failed_factorisation_can_be_caught_on_the_spot():
    def f(a):
        try:
            return torch.linalg.cholesky(a).sum()
        except torch.linalg.LinAlgError:
            return a.trace()

    eye = torch.eye(2)
    assert_close(jetfold.grad(f)(-eye), eye)
    assert_close(jetfold.grad(f)(eye), torch.full((2, 2), 0.5))


@pytest.mark.parametrize("transform", [jetfold.grad, jetfold.vmap])
def test_a_distribution_checks_its_arguments_on_every_call(transform):
    f = transform(
        lambda scale: Normal(0.0, scale, validate_args=True).log_prob(torch.tensor(0.0)).sum()
    )
    assert f(torch.ones(3)).isfinite().all()
    with pytest.raises(ValueError, match="constraint"):
        f(torch.tensor([1.0, -1.0, 1.0]))


@pytest.mark.parametrize(
    "f", [lambda x: x.item(), lambda x: x if x > 0 else -x, lambda x: torch.tensor([x, x])]
)
def test_reading_a_mapped_value_names_the_line_and_a_remedy(f):
    with pytest.raises(RuntimeError, match=r"vmap .* \(at .*test_values.py:\d+\).* torch.where"):
        jetfold.vmap(f)(randn(3))


def test_numpy_refuses_a_tensor_that_is_being_differentiated():
    with pytest.raises(RuntimeError, match="detach"):
        jetfold.grad(lambda x: x.sum() * x.numpy()[0])(randn(3))
