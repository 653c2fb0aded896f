"""Colourings of random patterns give every entry back, and known shapes take few colours."""

import numpy as np
import pytest

from jetfold._sparsity import colouring
from jetfold._sparsity.sets import Sets


def sets_of(mask):
    return Sets.of_pairs(*np.nonzero(mask), *mask.shape)


def recovered(chosen, dense):
    forward = [dense @ (chosen.columns == k) for k in range(chosen.forward)]
    reverse = [(chosen.rows == k) @ dense for k in range(chosen.reverse)]
    result = np.zeros_like(dense)
    passes = np.concatenate([np.zeros(0), *forward, *reverse])
    result[chosen.matrix.owners, chosen.matrix.members] = passes[chosen.sources]
    return result


@pytest.mark.parametrize("seed", range(40))
def test_every_entry_is_recovered(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 40, 2)
    mask = rng.random((height, width)) < rng.choice([0, 0.03, 0.1, 0.3, 0.9])
    mask[rng.random(height) < 0.05] = mask[:, rng.random(width) < 0.05] = True
    dense, matrix = mask * rng.integers(1, 1000, mask.shape), sets_of(mask)
    for chosen in (colouring.by_rows(matrix), colouring.fewest(matrix, True, 1)):
        assert np.array_equal(recovered(chosen, dense), dense)

    square = np.triu(dense[: min(height, width), : min(height, width)])
    square = square + square.T
    loose = (square != 0) | np.triu(rng.random(square.shape) < 0.1)
    assert np.array_equal(recovered(colouring.by_symmetry(sets_of(loose)), square), square)


def band(size, width):
    return abs(np.arange(size)[:, None] - np.arange(size)) <= width


def test_a_band_takes_its_width():
    matrix = sets_of(band(100, 3))
    assert {f(matrix).count for f in (colouring.by_columns, colouring.by_symmetry)} == {7}


def test_a_border_takes_one_more_pass_each_way():
    mask = band(100, 0)
    mask[-1] = mask[:, -1] = True
    assert colouring.by_columns(sets_of(mask)).count == 100
    assert colouring.fewest(sets_of(mask), True, 1).count == 3
    assert colouring.by_symmetry(sets_of(mask)).count == 2
