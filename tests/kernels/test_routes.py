"""Routes compute the contraction, and say "folds" exactly when views suffice."""

import random
from itertools import permutations, product
from math import prod

import pytest
import torch
from products.layouts import scrambled

from jetfold._graph import run_time_length
from jetfold._kernels.routes import Operand, plan

BATCH = run_time_length(8)


def describe(tensor, labels):
    return Operand(tuple(labels), tuple(tensor.shape), tensor.stride())


def random_contraction(rng):
    batch, rows, inner, columns = (
        [3 * kind + i for i in range(rng.choice(counts))]
        for kind, counts in enumerate([(0, 0, 0, 1, 2), (0, 1, 2, 3), (0, 1, 1, 2), (0, 1, 2)])
    )
    sizes = [rng.choice([1, 2, 3, 4] * 8 + [0]) for _ in range(12)]
    groups = batch + rows + inner, batch + inner + columns, batch + rows + columns
    left, right, result = (rng.sample(labels, len(labels)) for labels in groups)
    a, b = (scrambled(rng, [sizes[label] for label in labels]) for labels in (left, right))
    return a, left, b, right, result


def fold(tensor, how):
    tensor = tensor.permute(how.permutation).reshape(how.shape)
    return tensor if how.expand is None else tensor.expand(how.expand)


def blas_reads(matrix):
    """Whether some leading dimension addresses the matrix by rows or by columns."""
    return any(
        (m.shape[1] == 1 or m.stride(1) == 1) and (m.shape[0] == 1 or m.stride(0) >= m.shape[1])
        for m in (matrix, matrix.t())
    )


def views_as_matrix(tensor, labels, rows, columns):
    axes = [labels.index(label) for label in (*rows, *columns)]
    axes += [axis for axis in range(tensor.ndim) if axis not in axes]
    shape = [prod(tensor.shape[labels.index(label)] for label in part) for part in (rows, columns)]
    try:
        return blas_reads(tensor.permute(axes).view(shape))
    except RuntimeError:
        return False


@pytest.mark.parametrize("seed", range(10))
def test_a_route_computes_the_contraction(seed):
    rng = random.Random(seed)
    for _ in range(150):
        a, left, b, right, result = random_contraction(rng)
        route = plan(describe(a, left), describe(b, right), tuple(result))
        operands = (b, a) if route.swap else (a, b)
        folded = [
            fold(t, how) for t, how in zip(operands, (route.first, route.second), strict=True)
        ]
        output = getattr(torch, route.kernel)(*folded)
        assert output.shape == route.product
        expected = torch.einsum(a, left, b, right, result)
        torch.testing.assert_close(output.view(route.unfolded).permute(route.permutation), expected)
        for tensor, matrix, how in zip(operands, folded, (route.first, route.second), strict=True):
            assert prod(how.shape) == tensor.numel()
            if tensor.numel() and matrix.numel():
                is_view = matrix.data_ptr() == tensor.data_ptr()
                item = matrix[0] if matrix.ndim == 3 else matrix
                assert how.copies == (not (is_view and blas_reads(item)))


@pytest.mark.parametrize("seed", range(10))
def test_it_folds_exactly_when_some_order_of_axes_needs_no_copy(seed):
    rng = random.Random(seed)
    seen = set()
    for _ in range(150):
        a, left, b, right, result = random_contraction(rng)
        if not a.numel() or not b.numel():
            continue
        rows = [label for label in left if label not in right]
        columns = [label for label in right if label not in left]
        inner = [label for label in left if label not in result]
        shared = [label for label in result if label in left and label in right]
        possible = all(a.shape[left.index(label)] == 1 for label in shared) and any(
            views_as_matrix(a, left, m, k) and views_as_matrix(b, right, k, n)
            for m, k, n in product(permutations(rows), permutations(inner), permutations(columns))
        )
        assert plan(describe(a, left), describe(b, right), tuple(result)).folds == possible
        seen.add(possible)
    assert seen == {False, True}


def test_a_small_matrix_is_broadcast_over_a_batch_that_does_not_fold():
    matrix = Operand((1, 2), (64, 64), (64, 1))
    batch = Operand((0, 2, 3), (100, 64, 500), (32000, 500, 1))
    route = plan(matrix, batch, (0, 1, 3))
    assert (route.kernel, route.swap, route.first.expand) == ("bmm", False, (100, 64, 64))
    assert not route.first.copies and not route.second.copies


def test_a_thin_batch_is_copied_rather_than_rereading_a_large_matrix():
    matrix = Operand((1, 2), (1024, 1024), (1024, 1))
    batch = Operand((0, 2, 3), (100, 1024, 2), (2048, 2, 1))
    route = plan(matrix, batch, (0, 1, 3))
    assert route.kernel == "mm"
    assert not (route.second if route.swap else route.first).copies


def test_of_two_operands_that_disagree_the_smaller_is_copied():
    large = Operand((0, 1, 2), (1000, 8, 8), (64, 8, 1))
    small = Operand((2, 1, 3), (8, 8, 5), (40, 5, 1))
    route = plan(large, small, (0, 3))
    assert (route.swap, route.first.copies, route.second.copies) == (False, False, True)


def test_rows_of_a_run_time_batch_stay_rows():
    weight = Operand((3, 2), (4096, 16), (16, 1))
    tangents = Operand((0, 1, 2), (BATCH, 3, 16), (16, 16 * BATCH, 1))
    route = plan(weight, tangents, (3, 0, 1))
    assert route.folds and route.swap
    assert route.unfolded == (3, BATCH, 4096)
