"""Every argument means what it does in `torch.func`, and bad ones raise what it raises."""

import collections

import pytest
import torch
from oracles import central_hessian, randn
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten
from tracing.eager import names

import jetfold

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
Pair = collections.namedtuple("Pair", "a b")


def cubes(x):
    return (x**3).sum()


def product(tree, scale=1.0):
    return {"y": tree["a"] * tree["b"].sin() * scale}


def tree():
    return {"a": randn(2), "b": randn()}


def reused(linearise, f, *primals):
    """A linear map, called twice, mapped and differentiated."""
    value, linear = linearise(f, *primals)
    return value, linear(value), linear(2 * value)


def inference(F):
    """The Hessian of torch.func 2.11 raises in inference mode, so it is judged under `no_grad`."""
    return torch.no_grad if F is torch.func and torch.__version__ < "2.13" else torch.inference_mode


def under(mode, f, *args):
    with mode():
        return f(*args)


def functionalized(api, remove):
    x = randn(2, 3)
    return api.functionalize(lambda t, k: (t.add_(1)[0].mul_(k), k), remove=remove)(x, k=2), x


CALLS = {
    "containers": lambda F: F.grad(lambda t: t["a"].a.sum() * t["b"][0])(
        collections.OrderedDict(a=Pair(randn(2), [randn(1)]), b=collections.deque([randn()]), c={})
    ),
    "negative argnums": lambda F: F.grad(lambda a, k, b: cubes(a * b) * k, (-1, 0))(
        randn(2), 3, randn(2)
    ),
    "aux": lambda F: F.grad_and_value(lambda x: (cubes(x), {"a": x}), has_aux=True)(randn(2)),
    "constant": lambda F: F.grad(lambda x: (x > 0).sum())(randn(2)),
    "empty": lambda F: (F.grad(cubes)(randn(0, 3)), F.jacrev(torch.sin)(randn(0))),
    "requires_grad": lambda F: F.grad_and_value(cubes)(randn(2).requires_grad_()),
    "no_grad": lambda F: under(torch.no_grad, F.grad(cubes), randn(2).requires_grad_()),
    "inference": lambda F: under(inference(F), F.vmap(F.hessian(cubes)), randn(2, 2)),
    "named results": lambda F: F.vmap(lambda x: x.max(0))(randn(2, 3)),
    "trees of dims": lambda F: F.vmap(
        lambda t: Pair(product(t), [t["a"], None]), ({"a": 1, "b": None},), Pair(1, [-1, None])
    )({"a": randn(2, 3), "b": randn()}),
    "same axis in and out": lambda F: F.vmap(torch.sin, 1, 1)(randn(2, 3, 4)),
    "one-tuple out_dims": lambda F: F.vmap(torch.sin, out_dims=(1,))(randn(2, 3)),
    "unmapped keyword": lambda F: F.vmap(lambda x, y: x * y)(randn(2), y=randn(3)),
    "unmapped result": lambda F: F.vmap(lambda x: torch.ones(2))(randn(3)),
    "batch of 0": lambda F: (F.vmap(F.hessian(cubes))(randn(0, 3)), F.vmap(cubes)(randn(2, 0))),
    "batch of 1": lambda F: F.vmap(F.vmap(F.grad(cubes)))(randn(1, 1, 3)),
    "chunks": lambda F: F.vmap(F.vmap(cubes, chunk_size=2), 1, chunk_size=3)(randn(5, 7, 2)),
    "jacrev blocks": lambda F: F.jacrev(lambda k, t: product(t, k), (1, 0))(randn(), tree()),
    "jacfwd blocks": lambda F: F.jacfwd(lambda k, t: product(t, k), (1, 0))(randn(), tree()),
    "jacobian dtypes": lambda F: [j(torch.Tensor.float)(randn(2)) for j in (F.jacrev, F.jacfwd)],
    "jacrev chunks": lambda F: F.jacrev(torch.sin, chunk_size=2)(randn(5)),
    "jacfwd aux": lambda F: F.jacfwd(lambda x: ((x, x.argmax()), 2 * x), has_aux=True)(randn(2)),
    "hessian of a tree": lambda F: F.hessian(product)(tree()),
    "jvp": lambda F: F.jvp(lambda t: (product(t), t), (tree(),), (tree(),), has_aux=True),
    "complex jvp": lambda F: F.jvp(
        lambda z: z.conj() * z.exp(), (randn(2) + 1j,), (randn(2) * 1j,)
    ),
    "complex vjp": lambda F: reused(F.vjp, lambda z: z.conj() * z.exp(), randn(2) + 1j),
    "vjp": lambda F: reused(F.vjp, lambda t, k: product(t, k)["y"], tree(), randn()),
    "vjp with a graph": lambda F: reused(F.vjp, torch.sin, randn(2).requires_grad_()),
    "mapped pullback": lambda F: F.vmap(F.vjp(torch.sin, randn(2))[1])(randn(3, 2)),
    "differentiated pullback": lambda F: F.jacfwd(F.vjp(torch.sin, randn(2))[1])(randn(2)),
    "linearize": lambda F: reused(F.linearize, torch.sin, randn(2)),
    "linearize a tree": lambda F: F.linearize(product, tree())[1](tree()),
    "functionalize": lambda F: functionalized(F, "mutations"),
    "functionalize views": lambda F: functionalized(F, "mutations_and_views"),
}


@pytest.mark.parametrize("call", **names(CALLS))
def test_results_are_those_of_torch_func(call):
    outcomes = []
    for api in (jetfold, torch.func):
        torch.manual_seed(0)
        outcomes.append(tree_flatten(call(api)))
    (leaves, structure), (expected, expected_structure) = outcomes
    assert structure == expected_structure
    assert_close(leaves, expected)
    for x, y in zip(leaves, expected, strict=True):
        if isinstance(y, torch.Tensor):
            assert x.requires_grad == y.requires_grad
            assert x.is_contiguous() or not y.is_contiguous()


X, INTEGERS = torch.ones(2), torch.arange(2)
MISTAKES = {
    "vector under grad": lambda F: F.grad(torch.sin)(X),
    "number under grad": lambda F: F.grad(lambda x: 1.0)(X),
    "complex under grad": lambda F: F.grad(lambda x: x.sum() * 1j)(X),
    "grad by a number": lambda F: F.grad(cubes)(2.0),
    "grad by None": lambda F: F.grad(cubes)({"a": X, "b": None}),
    "grad by integers": lambda F: F.grad(cubes)(INTEGERS),
    "argnums out of range": lambda F: F.grad(cubes, 1)(X),
    "argnums in a list": lambda F: F.grad(cubes, [0])(X),
    "argnums repeated": lambda F: F.grad(cubes, (0, -1))(X),
    "argnums empty": lambda F: F.jacrev(cubes, ())(X),
    "no aux": lambda F: F.jacfwd(cubes, has_aux=True)(X),
    "sizes differ": lambda F: F.vmap(torch.add)(X, torch.ones(3)),
    "nothing mapped": lambda F: F.vmap(torch.sin, (None,))(X),
    "in_dims in a list": lambda F: F.vmap(torch.sin, [0])(X),
    "in_dims too long": lambda F: F.vmap(torch.sin, (0, 0))(X),
    "in_dims out of range": lambda F: F.vmap(torch.sin, 1)(X),
    "mapped None": lambda F: F.vmap(torch.add)(X, None),
    "out_dims out of range": lambda F: F.vmap(torch.sin, 0, 5)(X),
    "out_dims None": lambda F: F.vmap(torch.sin, 0, None)(X),
    "out_dims too long": lambda F: F.vmap(torch.sin, 0, (0, 0))(X),
    "result no tensor": lambda F: F.vmap(lambda x: (x, None))(X),
    "randomness": lambda F: F.vmap(torch.sin, randomness="often")(X),
    "chunk_size 0": lambda F: F.vmap(torch.sin, chunk_size=0)(X),
    "chunk_size 1.0": lambda F: F.vmap(torch.sin, chunk_size=1.0)(X),
    "jacrev of booleans": lambda F: F.jacrev(lambda x: x > 0)(X),
    "jacrev of complex": lambda F: F.jacrev(lambda x: x * 1j)(X),
    "jacfwd by integers": lambda F: F.jacfwd(torch.sin)(INTEGERS),
    "jvp of lists": lambda F: F.jvp(torch.sin, [X], [X]),
    "jvp structure": lambda F: F.jvp(torch.sin, (X,), [X]),
    "jvp shape": lambda F: F.jvp(torch.sin, (X,), (X[:1],)),
    "jvp by integers": lambda F: F.jvp(torch.sin, (INTEGERS,), (X,)),
    "jvp along integers": lambda F: F.jvp(torch.sin, (X,), (INTEGERS,)),
    "jvp strict": lambda F: F.jvp(torch.detach, (X,), (X,), strict=True),
    "cotangent structure": lambda F: F.vjp(torch.sin, X)[1]((X,)),
    "cotangent shape": lambda F: F.vjp(torch.sin, X)[1](X[:1]),
    "cotangent a number": lambda F: F.vjp(cubes, X)[1](1.0),
    "cotangent complex": lambda F: F.vjp(torch.sin, X)[1](X * 1j),
    "tangent dtype": lambda F: F.linearize(torch.sin, X)[1](X.double()),
    "remove": lambda F: F.functionalize(torch.sin, remove="all")(X),
    "shapes in the function": lambda F: F.grad(lambda x: x @ torch.ones(3))(X),
    "index in the function": lambda F: F.vmap(lambda x: x[5])(X[None]),
}


@pytest.mark.parametrize("call", **names(MISTAKES))
def test_errors_have_the_type_that_torch_func_raises(call):
    with pytest.raises((RuntimeError, ValueError, TypeError, IndexError)) as expected:
        call(torch.func)
    with pytest.raises(expected.type):
        call(jetfold)


def test_a_transformed_function_keeps_its_name_and_attributes():
    def f(x):
        """Text."""

    f.tag = 1
    for transform in (jetfold.vmap, jetfold.grad, jetfold.hessian):
        assert (transform(f).__name__, transform(f).__doc__, transform(f).tag) == ("f", "Text.", 1)


def coupled(a, b):
    return (a.sin() * b[0]).sum() * b.exp().prod()


@pytest.mark.parametrize("operator", [jetfold.hvp, jetfold.vhp])
def test_hessian_products(operator):
    point, direction = randn(5), randn(5)
    value, product = operator(coupled, point.split([3, 2]), direction.split([3, 2]))
    expected = central_hessian(lambda x: coupled(x[:3], x[3:]), point) @ direction
    assert_close(value, coupled(*point.split([3, 2])))
    assert_close(product, expected.split([3, 2]), rtol=1e-5, atol=1e-5)


def test_diagonal_operators_over_several_arguments():
    a, b = randn(3), randn(2)
    diagonal = central_hessian(lambda x: coupled(x[:3], x[3:]), torch.cat([a, b])).diagonal()
    near = {"rtol": 1e-5, "atol": 1e-5}
    assert_close(jetfold.hessian_diagonal(coupled, (0, 1))(a, b), diagonal.split([3, 2]), **near)
    assert_close(jetfold.laplacian(coupled, 1)(a, b), diagonal[3:].sum(), **near)
    field = jetfold.grad_and_value(coupled, (0, 1))
    result = jetfold.divergence(field, (0, 1), has_aux=True)(a, b)
    assert_close(result, (diagonal.sum(), coupled(a, b)), **near)


def test_the_arguments_that_torch_func_lacks():
    x = randn(5)
    hessian = jetfold.hessian(lambda t: (cubes(t), t), has_aux=True, chunk_size=2)
    assert_close(hessian(x), (torch.diag(6 * x), x))
    assert_close(jetfold.jacfwd(torch.sin, chunk_size=2)(x), torch.diag(x.cos()))


@pytest.mark.parametrize("linearise", [jetfold.vjp, jetfold.linearize])
def test_a_linear_map_refuses_a_point_that_has_changed(linearise):
    x = randn(3)
    _, linear = linearise(torch.sin, x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        linear(x)


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), ("1", TypeError), (True, TypeError)]
)
def test_a_setting_must_be_a_number_that_is_not_negative(value, error):
    with pytest.raises(error, match="cache_size"):
        jetfold.config.cache_size = value
