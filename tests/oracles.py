"""Independent judges: float64 finite differences, and a loop for `vmap`."""

import warnings

import torch
from torch.testing import assert_close

import jetfold


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def central_jacobian(f, x, step=1e-5):
    """Output axes first. Only ever evaluates `f`."""
    shifts = step * torch.eye(x.numel(), dtype=x.dtype).reshape(-1, *x.shape)
    with torch.no_grad():
        columns = [(f(x + shift) - f(x - shift)) / (2 * step) for shift in shifts]
    return torch.stack(columns, -1).reshape(columns[0].shape + x.shape)


def central_hessian(f, x):
    return central_jacobian(lambda y: central_jacobian(f, y, 1e-4), x, 1e-4)


def slope_along(f, point, direction, step=1e-4):
    """The derivative of f(point + t · direction) at t = 0, to fourth order in the step."""
    at = lambda t: f(*(x + t * v for x, v in zip(point, direction, strict=True)))
    return (at(-2 * step) - 8 * at(-step) + 8 * at(step) - at(2 * step)).detach() / (12 * step)


def _tensors(result):
    leaves = result if isinstance(result, tuple | list) else [result]
    return [
        x
        for leaf in leaves
        for x in (_tensors(leaf) if isinstance(leaf, tuple | list) else [leaf])
        if x is not None
    ]


def _scalarised(f, point):
    def reals(*xs):
        leaves = [
            torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in _tensors(f(*xs))
        ]
        return [y for y in leaves if y.is_floating_point()]

    weights = [torch.randn_like(y) for y in reals(*point)]
    return lambda *xs: sum((w * y).sum() for w, y in zip(weights, reals(*xs), strict=True))


def check_operation(f, *point, order=3, tolerance=1e-5, fallback=False):
    """Hold a smooth function of float64 tensors against PyTorch's value, differences and a loop.

    Each order is judged by differences of the order below, which has been judged already.
    """
    torch.manual_seed(0)
    direction = tuple(torch.randn_like(x) for x in point)
    every = tuple(range(len(point)))
    close = lambda a, b: assert_close(a, b, rtol=tolerance, atol=tolerance)

    def forward(g):
        return lambda *xs: jetfold.jvp(g, xs, direction)[1]

    def reverse(g):
        def along(*xs):
            pairs = zip(jetfold.grad(g, every)(*xs), direction, strict=True)
            return sum((d.conj() * v).real.sum() for d, v in pairs)

        return along

    with warnings.catch_warnings(
        action="ignore" if fallback else "error", category=jetfold.FallbackWarning
    ):
        close(_tensors(jetfold.functionalize(f)(*point)), _tensors(f(*point)))
        scalar = below = _scalarised(f, point)
        for level in range(order):
            expected = slope_along(below, point, direction)
            close(forward(below)(*point), expected)
            close(reverse(below)(*point), expected)
            if level == 1:
                close(forward(forward(scalar))(*point), expected)
                close(reverse(forward(scalar))(*point), expected)
            below = reverse(below)

        # Map each argument alone, and all together.
        slope = reverse(scalar)
        stacks = [
            torch.stack([x, x + 1e-3 * v, x - 1e-3 * v])
            for x, v in zip(point, direction, strict=True)
        ]
        for chosen in {every, *((i,) for i in every)}:
            args = [stacks[i] if i in chosen else point[i] for i in every]
            dims = tuple(0 if i in chosen else None for i in every)
            samples = [[stacks[i][k] if i in chosen else point[i] for i in every] for k in range(3)]
            both = lambda *xs: (scalar(*xs), slope(*xs))
            values, slopes = jetfold.vmap(both, dims)(*args)
            close(values, torch.stack([scalar(*sample) for sample in samples]))
            close(slopes, torch.stack([slope(*sample) for sample in samples]))
