"""Per-sample gradients stay factored, and give what the formed Jacobian gives.

The literal form is the same code outside a trace, where `vmap` returns the whole Jacobian and
PyTorch's operations use it.
"""

import math
import random

import pytest
import torch
from oracles import randn
from torch.testing import assert_close

import jetfold
from jetfold import grad, hessian, jacrev, vmap
from jetfold._graph import ancestors
from jetfold._kernels import gram
from jetfold._planner.methods import forward
from jetfold._rewrites.reassociation import search
from jetfold._tracing.values import Values

INPUTS = 2


def weights_of(width, dtype=torch.float64):
    shapes = [
        (width, INPUTS),
        (width,),
        (width, width),
        (width,),
        (width + 3, width),
        (2, width + 3),
    ]
    return [(randn(*shape) / math.sqrt(shape[-1])).to(dtype) for shape in shapes]


def net(ws, x):
    hidden = ((x @ ws[0].T + ws[1]).tanh() @ ws[2].T + ws[3]).sin()
    return (hidden @ ws[4].T).tanh() @ ws[5].T


def laplacian(ws, x):
    return hessian(net, 1)(ws, x).diagonal(0, 1, 2).sum(-1)


def difference(step):
    return lambda ws, x: (net(ws, x + step) - net(ws, x))[0] / step


RESIDUALS = {
    "value": lambda ws, x: net(ws, x)[0],
    "values": net,
    "slope": lambda ws, x: jacrev(net, 1)(ws, x)[0, 1] * net(ws, x)[1],
    "poisson": lambda ws, x: laplacian(ws, x)[0],
    "flow": lambda ws, x: jacrev(net, 1)(ws, x) @ net(ws, x) - laplacian(ws, x) / 9,
    "difference": difference(0.3),
    "tokens": lambda ws, x: net(ws, torch.stack([x, x.flip(0), x.cos()])).square().mean(),
    "decay": lambda ws, x: net(ws, x)[0] + ws[2].square().sum() / 10,
}


def blocks_of(residual, ws, xs):
    """Each with the axes (point, component, ...)."""
    return vmap(jacrev(lambda ws, x: residual(ws, x).reshape(-1)), (None, 0))(ws, xs)


def side_by_side(residual, ws, xs):
    return torch.cat([block.flatten(0, 1).flatten(1) for block in blocks_of(residual, ws, xs)], 1)


def joined_first(residual, ws, xs):
    return torch.cat([block.flatten(2) for block in blocks_of(residual, ws, xs)], 2).flatten(0, 1)


def transposed(residual, ws, xs):
    blocks = [block.transpose(0, 1).flatten(0, 1) for block in blocks_of(residual, ws, xs)]
    return torch.cat([block.transpose(0, -1).flatten(0, -2) for block in blocks]).T


def of_one_vector(residual, ws, xs):
    def unflattened(theta, x):
        parts = theta.split([w.numel() for w in ws])
        return residual([part.view(w.shape) for part, w in zip(parts, ws, strict=True)], x)

    theta = torch.cat([w.flatten() for w in ws])
    return vmap(jacrev(unflattened), (None, 0))(theta, xs).reshape(-1, len(theta))


def with_boundary(residual, ws, xs):
    return torch.cat([side_by_side(residual, ws, xs), 3 * side_by_side(net, ws, xs[:3].sin())])


def interleaved(residual, ws, xs):
    both = [side_by_side(residual, ws, x) for x in (xs, xs.cos())]
    return torch.stack(both, 1).flatten(0, 1)


def added(residual, ws, xs):
    return side_by_side(residual, ws, xs) - joined_first(residual, ws, xs.cos()) / 2


LAYOUTS = [side_by_side, joined_first, transposed, of_one_vector, with_boundary, interleaved, added]


def ramp(j, *shape):
    return torch.linspace(1, 2, math.prod(shape), dtype=j.dtype).view(shape).cos()


def under_no_grad(j):
    with torch.no_grad():
        return j * 2


CHANGES = [
    *(lambda j: j, lambda j: -j / 3, under_no_grad, lambda j: j + 0.5 * j.detach()),
    *(lambda j: j * ramp(j, len(j), 1), lambda j: j / (2 + ramp(j, j.shape[1]))),
    *(lambda j: j[2:-1], lambda j: j[::2], lambda j: j[:, 5:-7], lambda j: j - j.mean(0)),
]


def clipped(j):
    return (j * (0.1 / j.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0)


def step(j):
    damped = j @ j.T + torch.eye(len(j), dtype=j.dtype)
    return j.T @ torch.linalg.solve(damped, ramp(j, len(j)))


USES = {
    "gram": lambda j: j @ j.T,
    "cross": lambda j: torch.einsum("np,mp->mn", j[:4], j[4:]),
    "norms": lambda j: j.square().sum(1),
    "trace": lambda j: (j * j).sum(),
    "dots": lambda j: (j[1:] * j[:-1]).sum(1),
    "fisher": lambda j: j.square().mean(0),
    "pullback": lambda j: j.T @ ramp(j, len(j)),
    "product": lambda j: j @ ramp(j, j.shape[1]),
    "products": lambda j: j @ ramp(j, j.shape[1], 3),
    "normal": lambda j: (j.T @ j)[::50],
    "clipped": clipped,
    "step": step,
}


@pytest.fixture
def any_form(monkeypatch):
    """Costs that favour regrouping but are otherwise random, and tiles of a few rows."""

    def choose(rng):
        monkeypatch.setattr(search, "_SMALLEST_OPERAND", 0)
        monkeypatch.setattr(search, "_cost", lambda nodes: -len(nodes) * rng.uniform(1, 1.3))
        tile, kernel = rng.choice([1, 200, 2000]), gram.gram
        monkeypatch.setattr(gram, "gram", lambda xs, symmetric, _: kernel(xs, symmetric, tile))

    return choose


@pytest.fixture
def regrouped(monkeypatch):
    """The primitives that the pass has added to graphs."""
    added, cheapest = set(), search._Search.cheapest

    def watched(self, node):
        new = cheapest(self, node)
        added.update(x.op.name for x in set(ancestors([new])) - set(ancestors([node])))
        return new

    monkeypatch.setattr(search._Search, "cheapest", watched)
    return added


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    "seed", [*range(36), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(36, 400))]
)
def test_every_form_equals_the_literal_one(seed, any_form, budget):
    rng = random.Random(seed)
    residual, layout = rng.choice(list(RESIDUALS.values())), rng.choice(LAYOUTS)
    changes, use = rng.sample(CHANGES, rng.randint(0, 2)), list(USES.values())[seed % len(USES)]
    ws, xs = [w.requires_grad_() for w in weights_of(rng.choice([9, 26]))], randn(17, INPUTS)

    def program(ws):
        jacobian = layout(residual, ws, xs)
        for change in changes:
            jacobian = change(jacobian)
        return use(jacobian)

    expected = program(ws)
    any_form(rng)
    budget(rng.choice([1 << 17, 1 << 30]))
    found = jetfold.functionalize(program)(ws)
    assert relative_error(found.detach(), expected.detach()) < 1e-11
    assert found.requires_grad == expected.requires_grad
    if found.requires_grad and seed % 5 < 2:
        seeds = torch.randn_like(found)
        gradients = [
            torch.autograd.grad(y, ws, seeds, materialize_grads=True) for y in (found, expected)
        ]
        assert_close(*gradients, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(
    "use", ["gram", "norms", "trace", "pullback", "product", "clipped", "step"]
)
@pytest.mark.parametrize("residual", ["value", "poisson"])
def test_no_block_is_formed(residual, use):
    ws, xs = weights_of(384), randn(50, INPUTS)
    report = jetfold.explain(lambda ws: USES[use](side_by_side(RESIDUALS[residual], ws, xs)), ws)
    assert report.peak_bytes < 50 * 384**2 * 8 / 4


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("residual", ["values", "slope"])
def test_no_block_is_formed_however_they_are_joined(residual, layout):
    ws, xs = weights_of(384), randn(50, INPUTS)

    @torch.no_grad()
    def program(ws):
        jacobian = layout(RESIDUALS[residual], ws, xs)
        return USES["gram"](jacobian), USES["pullback"](jacobian), USES["norms"](jacobian)

    assert jetfold.explain(program, ws).peak_bytes < 50 * 384**2 * 8 / 2


def test_gradients_that_are_clipped_inside_vmap_are_not_formed():
    ws, xs = weights_of(384), randn(200, INPUTS)

    def clip(x):
        blocks = grad(RESIDUALS["tokens"])(ws, x)
        norm = torch.stack([block.norm() for block in blocks]).norm()
        return [block / norm.clamp(min=1) for block in blocks]

    def program(xs):
        return [block.sum(0) for block in vmap(clip)(xs)]

    assert_close(jetfold.functionalize(program)(xs), program(xs))
    assert jetfold.explain(program, xs).peak_bytes < 20 * 384**2 * 8 * 2


@pytest.mark.parametrize(("width", "per_entry"), [(24, 2 * 24 * 26), (128, 2 * 16 * 2 * 130)])
def test_each_layer_takes_the_cheaper_form_and_one_triangle(width, per_entry):
    ws, xs = weights_of(width), randn(3000, INPUTS)
    report = jetfold.explain(
        lambda ws: USES["gram"](side_by_side(RESIDUALS["poisson"], ws, xs)), ws
    )
    assert 0.9 < report.flops / (3000**2 * per_entry) < 1.3


def test_interior_and_boundary_rows_take_one_triangle_between_them():
    ws, xs, boundary = weights_of(128), randn(2000, INPUTS), randn(2000, INPUTS)

    def program(ws):
        rows = [side_by_side(RESIDUALS["value"], ws, points) for points in (xs, boundary)]
        return USES["gram"](torch.cat(rows))

    whole = lambda ws: USES["gram"](side_by_side(RESIDUALS["value"], ws, torch.cat([xs, boundary])))
    assert jetfold.explain(program, ws).flops < 1.05 * jetfold.explain(whole, ws).flops


def test_one_plan_serves_any_number_of_points(regrouped):
    ws, program = weights_of(96), lambda xs: USES["gram"](side_by_side(RESIDUALS["slope"], ws, xs))
    for points in (70, 81, 90):
        jetfold.functionalize(program)(randn(points, INPUTS))
    assert "gram" in regrouped
    regrouped.clear()
    for xs in (randn(points, INPUTS) for points in (64, 96, 2, 130)):
        assert_close(jetfold.functionalize(program)(xs), program(xs))
    assert not regrouped


@pytest.fixture
def computed(monkeypatch):
    """For each program that has run to give Python a value, the entries of its largest result."""
    sizes, run = [], Values._run

    def watched(*args):
        results = run(*args)
        sizes.append(max(x.numel() for x in results))
        return results

    monkeypatch.setattr(Values, "_run", watched)
    return sizes


@pytest.mark.parametrize("transform", [jetfold.functionalize, jetfold.jit])
def test_a_factorisation_or_a_value_that_python_reads_forms_no_block(
    transform, computed, without_inductor
):
    ws, xs, read = weights_of(200), randn(60, INPUTS), []

    def program(ws):
        jacobian = with_boundary(RESIDUALS["slope"], ws, xs)
        read.append(jacobian.norm().item())
        return step(jacobian)

    expected = program(ws)
    assert_close(transform(program)(ws), expected)
    assert computed == [1, 66**2]
    assert read[1] == pytest.approx(read[0])
    assert jetfold.explain(program, ws).peak_bytes < 20 * 200**2 * 8


def test_gradients_that_python_reads_often_are_computed_a_few_times(computed):
    ws, xs = weights_of(9), randn(20, INPUTS)

    def program(ws):
        jacobian = side_by_side(RESIDUALS["value"], ws, xs)
        return torch.tensor([row.norm().item() for row in jacobian])

    assert_close(jetfold.functionalize(program)(ws), program(ws))
    assert len(computed) == 4


def test_the_planner_does_not_list_a_lane_for_each_weight(monkeypatch):
    monkeypatch.setattr(forward, "lanes_for", lambda *_: pytest.fail("the lanes were listed"))
    ws, xs = weights_of(60), randn(50, INPUTS)
    report = jetfold.explain(lambda ws: USES["gram"](side_by_side(RESIDUALS["value"], ws, xs)), ws)
    assert report.flops < 50**2 * 60**2


def test_a_jacobian_that_is_returned_is_read_where_that_is_cheaper():
    g, a, v = randn(100, 40, 256), randn(100, 40, 256), randn(100)

    def program(g, a):
        jacobian = vmap(lambda g, a: g.T @ a)(g, a).flatten(1)
        return jacobian, v @ jacobian

    assert jetfold.explain(program, g, a).flops < 1.1 * 100 * 2 * 40 * 256**2


@pytest.mark.parametrize("use", ["gram", "norms", "trace", "fisher", "pullback", "dots"])
@pytest.mark.parametrize(("dtype", "step"), [(torch.float32, 1e-3), (torch.float64, 1e-11)])
def test_lanes_that_cancel_lose_no_more_digits_than_the_literal_form(use, dtype, step, regrouped):
    """A sample's gradient is g ⊗ a - g ⊗ b, with b near a. The terms' squares would lose all."""
    g, a = randn(60, 200).to(dtype), randn(60, 200).to(dtype)
    b, weight = a + step * torch.randn_like(a), torch.zeros(200, 200, dtype=dtype)
    gradient = grad(lambda w, g, a, b: g @ (w @ a) - g @ (w @ b))

    def program(*samples):
        return USES[use](vmap(gradient, (None, 0, 0, 0))(weight, *samples).flatten(1))

    exact = USES[use]((g.double()[:, :, None] * (a.double() - b.double())[:, None]).flatten(1))
    assert relative_error(jetfold.functionalize(program)(g, a, b), exact) < 1e-3
    assert ("gram" in regrouped) == (use not in ("fisher", "pullback"))
    assert (jetfold.functionalize(program)(g, a, a.clone()).abs() < 1e-4).all()


@pytest.mark.parametrize("use", ["gram", "norms", "fisher"])
def test_factors_may_have_squares_that_float32_cannot_hold(use, regrouped):
    scales = torch.logspace(-25, 25, 60)[:, None]
    g, a = torch.randn(60, 200) * scales, torch.randn(60, 200) / scales
    program = lambda g, a: USES[use](vmap(torch.outer)(g, a).flatten(1))
    assert relative_error(jetfold.functionalize(program)(g, a), program(g, a)) < 1e-5
    assert regrouped


@pytest.mark.parametrize("use", ["gram", "norms"])
def test_a_nan_stays_with_its_sample(use, regrouped):
    g, a = randn(60, 3, 200), randn(60, 3, 200)
    a[5, 1, 7], g[9, 2, 0], a[11] = math.nan, math.nan, 0
    program = lambda g, a: USES[use](vmap(lambda g, a: g.T @ a)(g, a).flatten(1))
    assert_close(jetfold.functionalize(program)(g, a), program(g, a), equal_nan=True)
    assert "gram" in regrouped


def test_differences_of_near_points_are_not_multiplied_out():
    xs, weight = 1e4 + torch.randn(200, 64), torch.randn(64, 64)
    program = lambda xs: vmap(lambda x: (x - xs) @ weight)(xs)
    exact = (xs[:, None] - xs).double() @ weight.double()
    assert relative_error(jetfold.functionalize(program)(xs), exact) < 1e-6


def test_a_gram_matrix_is_differentiated_and_mapped(regrouped):
    g, a = randn(60, 2, 100), randn(60, 2, 100)
    program = lambda g: USES["gram"](vmap(lambda g, a: g.T @ a)(g, a).flatten(1))
    seeds = randn(3, 60, 60)
    found = vmap(jetfold.vjp(program, g)[1])(seeds)[0]
    assert "gram" in regrouped
    literal = program(g.requires_grad_())
    expected = [torch.autograd.grad(literal, g, seed, retain_graph=True)[0] for seed in seeds]
    assert_close(found, torch.stack(expected))


def test_a_gram_matrix_is_compiled(compilations, regrouped):
    g, a = randn(60, 2, 100), randn(60, 2, 100)
    program = lambda g: USES["gram"](vmap(lambda g, a: g.sin().T @ a)(g, a).flatten(1))
    assert_close(jetfold.jit(program)(g), program(g))
    assert "gram" in regrouped and len(compilations()) == 1
    assert_close(jetfold.make_fx(program)(g)(g), program(g))


def chain(x, *matrices):
    return torch.einsum("i,ij,jk,kl->l", x, *matrices)


@pytest.mark.parametrize("points", [1, 8, 5000])
def test_einsum_is_ordered_for_the_whole_batch(points):
    xs, matrices = randn(points, 64), [randn(64, 64) for _ in range(3)]
    mapped = vmap(chain, (0, None, None, None))
    assert_close(mapped(xs, *matrices), xs @ matrices[0] @ matrices[1] @ matrices[2])
    best = 2 * 64**2 * min(3 * points, 2 * 64 + points)
    assert jetfold.explain(mapped, xs, *matrices).flops == best


def test_a_short_batch_is_not_charged_for_multiplying_the_weights(regrouped):
    xs, matrices = randn(4, 128), [randn(128, 128) for _ in range(3)]
    assert_close(vmap(lambda x: chain(x, *matrices))(xs), torch.linalg.multi_dot([xs, *matrices]))
    assert not regrouped
    vmap(lambda x: -chain(x, *matrices))(xs.repeat(500, 1))
    assert regrouped


def test_einsum_looks_further_than_the_smallest_pair():
    """The two vectors have the smallest product, but no use for it."""
    operands = randn(8), randn(8), randn(8, 100), randn(8, 100, 100)
    program = lambda *xs: torch.einsum("a,b,ai,bij->j", *xs)
    assert_close(jetfold.functionalize(program)(*operands), program(*operands))
    assert jetfold.explain(program, *operands).flops < 1.2 * 2 * 8 * 100**2
