"""Linear algebra against finite differences and closed forms."""

import itertools

import pytest
import torch
from oracles import central_hessian, check_operation, randn
from torch import linalg
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning", "ignore:.*deprecated")
PIVOTS = torch.tensor([3, 2, 3], dtype=torch.int32)


def eye(*shape):
    return torch.eye(*shape, dtype=torch.float64)


def graded(*shape, dtype=torch.float64):
    """Well-conditioned, with distinct singular values, eigenvalues and pivots."""
    diagonal = torch.eye(*shape[-2:]) * torch.arange(2, 2 + 1.5 * shape[-1], 1.5)
    return 0.4 * torch.randn(shape, dtype=dtype) + diagonal


def projectors(vectors):
    """What columns determine, whatever their signs or phases."""
    return vectors.unsqueeze(-2) * vectors.conj().unsqueeze(-3)


def eigh(a):
    values, vectors = linalg.eigh(a + a.mH, UPLO="U")
    return values, projectors(vectors)


def eig(a):
    values, vectors = linalg.eig(a)
    return values, projectors(vectors)


def svd(a, full=False):
    u, values, vh = linalg.svd(a, full_matrices=full)
    size = values.shape[-1]
    extra = u[:, size:] @ u[:, size:].mH, vh[size:].mH @ vh[size:]
    return values, u[:, None, :size] * vh[:size].mT, extra


SQUARE, TALL, WIDE = (3, 3), (4, 2), (2, 4)
CASES = {
    "solve": (linalg.solve, (2, 1, 3, 3), (2, 3, 2)),
    "solve_vector": (linalg.solve, (2, 3, 3), (3,)),
    "solve_right": (lambda a, b: linalg.solve(a, b, left=False), SQUARE, (2, 2, 3)),
    "triangular": (lambda a, b: linalg.solve_triangular(a, b, upper=True), SQUARE, (2, 3, 2)),
    "triangular_unit_right": (
        lambda a, b: linalg.solve_triangular(a, b, upper=False, left=False, unitriangular=True),
        (2, 3, 3),
        (2, 3),
    ),
    "triangular_old": (lambda a, b: torch.triangular_solve(b, a, transpose=True), SQUARE, (3, 2)),
    "inv": (linalg.inv, (2, 3, 3)),
    "det_2": (linalg.det, (2, 2)),
    "det_3": (linalg.det, (2, 3, 3)),
    "det_4": (linalg.det, (2, 4, 4)),
    "slogdet": (lambda a: linalg.slogdet(a.flip(-1)), (2, 3, 3)),
    "cholesky": (lambda a: linalg.cholesky(a @ a.mH, upper=True), SQUARE),
    "cholesky_solve": (torch.cholesky_solve, (3, 2), SQUARE),
    "cholesky_inverse": (lambda a: torch.cholesky_inverse(a + a.conj(), upper=True), SQUARE),
    "lu_tall": (lambda a: linalg.lu(a.flip(0)), TALL),
    "lu_wide": (lambda a: linalg.lu_factor(a.flip(0)), WIDE),
    "lu_solve": (lambda a, b: linalg.lu_solve(a, PIVOTS, b), SQUARE, (3, 2)),
    "lu_solve_right": (lambda a, b: linalg.lu_solve(a, PIVOTS, b, left=False), SQUARE, (2, 3)),
    "qr_wide": (linalg.qr, WIDE),
    "qr_complete": (lambda a: linalg.qr(a, "complete"), TALL),
    "householder": (lambda a, tau: linalg.householder_product(a, tau), (4, 3), (2,)),
    "ormqr": (lambda a, tau, x: torch.ormqr(a, tau, x, left=False), TALL, (2,), WIDE),
    "eigh": (eigh, SQUARE),
    "eigvalsh": (lambda a: linalg.eigvalsh(a + a.mH), SQUARE),
    "eig": (eig, SQUARE),
    "svd_tall": (svd, TALL),
    "svd_full": (lambda a: svd(a, full=True), WIDE),
    "svdvals": (linalg.svdvals, (2, 3, 3)),
    "pinv": (linalg.pinv, WIDE),
    "pinv_low_rank": (lambda a: linalg.pinv(a @ a.mT, rtol=1e-8), TALL),
    "lstsq": (lambda a, b: linalg.lstsq(a, b, driver="gelsd"), TALL, (4,)),
    "matrix_exp": (lambda a: linalg.matrix_exp(a / 3), SQUARE),
    "matrix_power": (lambda a: linalg.matrix_power(a, -3), SQUARE),
    "cross": (lambda a, b: linalg.cross(a, b, dim=0), (3, 2), (3, 1)),
}


def point_of(shapes, dtype):
    return [graded(*s, dtype=dtype) if len(s) > 1 else torch.randn(s, dtype=dtype) for s in shapes]


@pytest.mark.parametrize("name", CASES)
def test_real(name):
    f, *shapes = CASES[name]
    check_operation(f, *point_of(shapes, torch.float64))


@pytest.mark.parametrize("name", CASES)
def test_complex(name):
    f, *shapes = CASES[name]
    check_operation(f, *point_of(shapes, torch.complex128), order=2)


def leibniz(a):
    total = 0
    for images in itertools.permutations(range(len(a))):
        sign = (-1) ** sum(i > j for i, j in itertools.combinations(images, 2))
        total = total + sign * a[range(len(a)), images].prod()
    return total


def mixed_derivative(f, a, directions, step=0.5):
    """Exact for a determinant along single entries, in each of which it is linear."""
    if not directions:
        return f(a)
    at = lambda a: mixed_derivative(f, a, directions[1:])
    return (at(a + step * directions[0]) - at(a)) / step


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["identity", "zero", "shift", "rank_one", "repeated_row"])
def test_det_at_special_matrices(kind, size):
    a = {
        "identity": eye(size),
        "zero": 0 * eye(size),
        "shift": eye(size + 1)[1:, :-1],
        "rank_one": randn(size, 1) * randn(size),
        "repeated_row": randn(size, size)[[0, *range(size - 1)]],
    }[kind]
    entries = eye(size * size).view(-1, size, size)
    derivative, chosen = linalg.det, []
    for row, column in zip(range(size), torch.randperm(size), strict=True):
        derivative = (jetfold.jacfwd if row % 2 else jetfold.jacrev)(derivative)
        actual = derivative(a).reshape(*[size * size] * (row + 1))[tuple(chosen)]
        expected = [mixed_derivative(leibniz, a, [*entries[chosen], e]) for e in entries]
        assert_close(actual, torch.stack(expected))
        chosen.append(row * size + int(column))


def test_det_gradient_of_a_badly_scaled_matrix():
    scales = 10.0 ** torch.tensor([6, 3, 0, -3, -6])
    a = (graded(5, 5) * scales[:, None] * scales.flip(0)).float()
    expected = linalg.det(a.double()) * linalg.inv(a.double()).T
    assert_close(jetfold.grad(linalg.det)(a), expected.float(), rtol=1e-3, atol=0)


def test_det_passes_nan_on():
    a = torch.stack([graded(4, 4), torch.nan * eye(4)])
    slopes = jetfold.vmap(jetfold.grad(linalg.det))(a)
    assert slopes[0].isfinite().all() and slopes[1].isnan().all()


def test_values_have_gradients_where_they_tie():
    a = eye(3) * 2
    for values in (linalg.eigvalsh, lambda a: linalg.eigh(a)[0], lambda a: linalg.svd(a)[1]):
        for mode in (jetfold.jacrev, jetfold.jacfwd):
            assert_close(mode(lambda a, values=values: values(a).log().sum())(a), eye(3) / 2)
    assert jetfold.grad(lambda a: linalg.svdvals(a)[0])(torch.ones(4, 2)).isfinite().all()


def test_a_hessian_at_tied_eigenvalues_is_never_a_wrong_number():
    actual = jetfold.hessian(lambda a: (linalg.eigvalsh(a + a.T) - 2).square().sum())(eye(2))
    expected = central_hessian(lambda a: (a + a.T - 2 * eye(2)).square().sum(), eye(2))
    assert_close(torch.where(actual.isfinite(), actual, expected), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("f", [linalg.cholesky, linalg.eigvalsh])
def test_gradients_at_symmetric_arguments_are_pytorchs(f):
    a = graded(3, 3)
    loss, a = lambda a: f(a).sin().sum(), a @ a.T
    assert_close(jetfold.grad(loss)(a), torch.autograd.functional.vjp(loss, a)[1])


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_matrix_exp_is_linear_in_its_tangent(scale):
    a, direction = torch.randn(3, 3), torch.randn(3, 3)
    along = lambda v: jetfold.jvp(torch.matrix_exp, (a,), (v,))[1]
    assert_close(along(direction * scale) / scale, along(direction), rtol=1e-4, atol=1e-4)


FAILING = [
    linalg.cholesky,
    linalg.inv,
    *([torch.cholesky] if hasattr(torch.ops.aten, "cholesky") else []),  # gone from 2.14
    torch.cholesky_inverse,
    lambda a: linalg.solve(a, a[0]),
    lambda a: linalg.inv_ex(a, check_errors=True),
]


@pytest.mark.parametrize("operation", FAILING)
def test_failure_is_raised_inside_the_users_try(operation):
    def f(a):
        try:
            operation(a)
        except linalg.LinAlgError:
            return a.sum() * 2
        return a.sum()

    assert_close(jetfold.grad(f)(eye(2)), torch.ones_like(eye(2)))
    assert_close(jetfold.grad(f)(0 * eye(2)), 2 * torch.ones_like(eye(2)))


@pytest.mark.parametrize("operation", FAILING)
def test_failure_under_vmap_is_raised_after_the_run(operation):
    jetfold.vmap(operation)(torch.stack([eye(2), eye(2)]))
    with pytest.raises(linalg.LinAlgError):
        jetfold.vmap(operation)(torch.stack([eye(2), 0 * eye(2)]))


def test_ex_forms_report_and_do_not_raise():
    a = torch.stack([eye(2), 0 * eye(2)])
    for f in (linalg.cholesky_ex, linalg.inv_ex, lambda a: linalg.solve_ex(a, eye(2))):
        assert jetfold.vmap(f)(a).info.tolist() == [0, 1]


def kernel_calls(f, *args):
    """The shapes of the first arguments of each linear algebra kernel, on a repeated call."""
    f(*args)
    with torch.profiler.profile(record_shapes=True) as profile:
        f(*args)
    calls = {}
    for event in profile.events():
        traced = any("Python" in child.name for child in event.cpu_children)
        if event.name.startswith("aten::linalg") and event.cpu_children and not traced:
            name = event.name.removeprefix("aten::linalg_")
            calls.setdefault(name, []).append(event.input_shapes[0])
    return calls


def test_mapped_right_hand_sides_become_columns():
    a, b = graded(5, 5), randn(7, 5)
    calls = kernel_calls(jetfold.vmap(jetfold.jacfwd(lambda b: linalg.solve(a, b) ** 2)), b)
    assert calls["lu_factor_ex"] == [[5, 5]]
    assert calls["lu_solve"] == [[5, 5]] * 2


def test_a_checked_factorisation_is_not_repeated():
    f = jetfold.grad(lambda a: linalg.cholesky(a).sin().sum())
    assert kernel_calls(f, eye(3))["cholesky_ex"] == [[3, 3]]


def test_the_laplacian_of_slogdet_takes_one_inverse():
    weights = randn(6, 4, 4)
    f = lambda x: linalg.slogdet((x @ weights.flatten(1)).view(4, 4).sin() + 3 * eye(4))[1]
    laplacian, x = jetfold.vmap(jetfold.laplacian(f)), randn(5, 6)
    expected = torch.stack([central_hessian(f, point).trace() for point in x])
    assert_close(laplacian(x), expected, rtol=1e-4, atol=1e-4)
    assert kernel_calls(laplacian, x) == {"lu_factor_ex": [[5, 4, 4]], "lu_solve": [[5, 4, 4]]}


@pytest.mark.parametrize("name", CASES)
def test_float32_on_the_meta_device(name):
    f, *shapes = CASES[name]
    point = [torch.empty(2, *shape, device="meta") for shape in shapes]
    if name.startswith("lu_solve"):
        f = lambda a, b: linalg.lu_solve(a, PIVOTS.to("meta"), b, left=name == "lu_solve")

    def loss(*xs):
        result = f(*xs)
        return (result[0] if isinstance(result, tuple) else result).abs().sum()

    slope = jetfold.vmap(jetfold.grad(loss))(*point)
    assert (slope.shape, slope.dtype, slope.is_meta) == (point[0].shape, torch.float32, True)


@pytest.mark.parametrize("shape", [(0, 0), (0, 4, 4), (2, 1, 1)])
def test_empty_and_single_entries(shape):
    a = torch.rand(shape, dtype=torch.float64) + 1
    for f in (
        linalg.det,
        linalg.inv,
        linalg.cholesky,
        linalg.svdvals,
        torch.matrix_exp,
        linalg.pinv,
    ):
        loss = lambda a, f=f: f(a).sum()
        assert_close(jetfold.grad(loss)(a), torch.autograd.functional.vjp(loss, a)[1])


@pytest.mark.parametrize("f", [linalg.det, linalg.pinv, lambda a: linalg.lstsq(a, a.T)[0]])
def test_autocast_does_not_reach_inside(f):
    slope, a = jetfold.grad(lambda a: f(a).sum()), graded(4, 4).float()
    with torch.autocast("cpu"):
        actual = slope(a)
    assert_close(actual, slope(a))
