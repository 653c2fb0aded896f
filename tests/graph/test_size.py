"""Symbolic sizes: their arithmetic, their guards, and the programs that are built on them."""

import operator
import random

import pytest
import torch
from torch.testing import assert_close

from jetfold import _primitives as p
from jetfold import grad, vmap
from jetfold._backends.python import Code
from jetfold._graph import (
    Graph,
    GuardError,
    Size,
    SizePattern,
    Type,
    asymptotic,
    divides,
    is_guarded,
    leaf,
    require_guards,
    resize,
    run_time_length,
    typical,
)
from jetfold._graph.size import Symbol, at_length, broken_guard


@pytest.fixture(autouse=True)
def no_rule_leans_on_a_mapped_length():
    """These tests make guards on purpose."""


def symbols(*examples):
    return [Symbol(f"s{i}", n, n, index=i, strict=True) for i, n in enumerate(examples)]


def expression(rng, atoms, depth):
    """A function that builds one random polynomial, from sizes or from integers."""
    if not depth:
        index, constant = rng.randrange(atoms + 1), rng.randint(-4, 9)
        return lambda values: (*values, constant)[index]
    combine = rng.choice([operator.add, operator.sub, operator.mul, operator.mul])
    left, right = (expression(rng, atoms, rng.randrange(depth)) for _ in range(2))
    return lambda values: combine(left(values), right(values))


def test_polynomials_agree_with_integers_and_guard_nothing():
    rng, unknowns = random.Random(0), symbols(5, 7)
    for _ in range(300):
        build, values = expression(rng, 2, 4), [rng.randrange(50), rng.randrange(50)]
        size = build([symbol.size for symbol in unknowns])
        assert at_length(size, None, values) == build(values)
    assert not any(symbol.guards for symbol in unknowns)


OPERATIONS = ["lt", "le", "gt", "ge", "eq", "ne", "floordiv", "mod"]


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_answer_is_right_wherever_its_guards_hold(name):
    rng, operation, checked = random.Random(1), getattr(operator, name), 0
    for _ in range(300):
        examples = [rng.randint(2, 6), rng.randint(2, 6)]
        unknowns, sides = symbols(*examples), [expression(rng, 2, 2) for _ in range(2)]
        if sides[1](examples) == 0:
            continue
        answer = operation(*(side([symbol.size for symbol in unknowns]) for side in sides))
        for values in (examples, *([rng.randint(2, 9), rng.randint(2, 9)] for _ in range(5))):
            holds = broken_guard(unknowns, None, values) is None
            assert holds or values is not examples
            if holds and sides[1](values):
                expected = operation(*(side(values) for side in sides))
                assert at_length(answer, None, values) == expected
                checked += 1
    assert checked > 300


def test_what_holds_for_every_length_needs_no_guard():
    n = run_time_length(100)
    assert 192 * n // 64 == 3 * n and 192 * n % n == 0 and 192 * n // n == 192
    assert 3 * n > 4 and n > 1 and n != 100 and n - n == 0 and type(n - n) is int
    assert divides(n, 6 * n) and not divides(n, 600) and not divides(4, 6 * n)
    assert typical(3 * n) == 3 * 1024 and asymptotic(n) > 10**15
    assert len({2 * n, n + n, n * 2}) == 1
    assert not is_guarded(n)


def test_a_comparison_guards_its_side_and_an_int_its_value():
    n = run_time_length(100)
    assert n > 16
    require_guards(n, 17)
    with pytest.raises(GuardError, match="but n is 16"):
        require_guards(n, 16)
    for take in (int, float, range, lambda n: n / 4, lambda n: n * 0.5, lambda n: n // 3):
        n = run_time_length(100)
        assert take(n) == take(100)
        require_guards(n, 100)
        with pytest.raises(GuardError):
            require_guards(n, 101)


def test_a_size_is_a_value_of_generated_code():
    n = run_time_length(5)
    x = leaf(Type((n, 2), torch.float64, p.CPU))
    mean = p.sum_(x) / x.size
    program = Code(Graph([x], [mean]), [None], n).function
    for length in (3, 8):
        data = torch.randn(length, 2, dtype=torch.float64)
        assert_close(program(length, data)[0], data.mean())
    assert isinstance(x.size, Size) and not is_guarded(n)


@pytest.mark.parametrize("large", [2**40 + 15, 3 * (2**40 + 15), 2**50 + 15 * 1024])
def test_a_large_integer_is_only_an_integer(large):
    k = torch.arange(3)
    assert torch.equal(vmap(lambda k: k + large)(k), k + large)
    x = torch.ones((), dtype=torch.float64)
    assert grad(lambda x: x * (k + large).sum())(x) == 3 * large + 3


def test_a_product_summed_over_an_axis_that_neither_factor_has_counts_every_sample():
    n = run_time_length(5)
    a, x = leaf(Type((2,), torch.float64, p.CPU)), leaf(Type((n,), torch.float64, p.CPU))
    rows = p.broadcast(a, (n, 2))
    program = Code(Graph([a, x], [p.contract(rows, "ni", rows, "nj", "ij")]), [None] * 2, n)
    vector = torch.tensor([1.0, 2.0], dtype=torch.float64)
    for length in (3, 8):
        assert_close(program.function(length, vector, None)[0], length * vector.outer(vector))
    assert "expand" not in program.source and not is_guarded(n)


def test_a_pattern_takes_its_relations_from_guards_and_not_from_values():
    pattern = SizePattern.covering([(5, 3, 15, 5), (7, 3, 21, 7), (9, 3, 27, 9)])
    assert str(pattern.sizes) == "[s0, 3, s1, s0]" and pattern.solved() is None
    assert pattern.bind((4, 3, 50, 4)) == (4, 50)
    assert pattern.bind((4, 3, 50, 6)) is pattern.bind((4, 2, 50, 4)) is None
    n, _, m, _ = pattern.sizes
    assert n != 9 and not n.symbols[0].guards  # it has been 5, so this is a coincidence
    assert 6 * n * n == 2 * m * n
    solved = pattern.solved()
    assert str(solved.sizes) == "[s0, 3, 3 * s0, s0]"
    assert solved.bind((4, 3, 12, 4)) == (4,) and solved.bind((4, 3, 50, 4)) is None


def test_a_graph_takes_numbers_for_its_symbols():
    (n,) = SizePattern.covering([(5,), (7,)]).sizes
    x = leaf(Type((n, 2), torch.float64, p.CPU))
    graph = resize(Graph([x], [p.reshape(p.narrow(x, 0, 1, n - 1), (2, n - 1)) / n]), [4])
    data = torch.randn(4, 2, dtype=torch.float64)
    assert_close(Code(graph, [None]).function(None, data)[0], data[1:].reshape(2, 3) / 4)
