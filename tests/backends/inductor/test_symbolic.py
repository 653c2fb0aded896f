"""Compiled code for sizes that change, and for the gathers and scatters of message passing."""

import pytest
import torch
from torch.testing import assert_close

import jetfold
from jetfold import _primitives as p
from jetfold._backends.inductor import private
from jetfold._caches import programs
from jetfold._graph import Type, ancestors, leaf
from jetfold._rewrites.joins import delay_joins

WIDTH = 16
WEIGHT = torch.linspace(-1, 1, 6 * WIDTH).view(3, 2 * WIDTH)


@pytest.fixture(autouse=True)
def own_programs(monkeypatch):
    monkeypatch.setattr(programs, "_families", {})


@pytest.fixture
def only_symbolic(monkeypatch):
    """Inductor gets only the programs with symbolic sizes. This lists their generated modules."""
    original, modules = private.inductor_compile, []

    def compile_if_symbolic(module, inputs, folder):
        if all(isinstance(x, torch.Tensor) for x in inputs):
            return module
        compiled = original(module, inputs, folder)
        modules.extend(path.read_text() for path in folder.rglob("*.cpp"))
        return compiled

    monkeypatch.setattr(private, "inductor_compile", compile_if_symbolic)
    return modules


def energy(x, senders, receivers):
    fade = (x[senders] - x[receivers]).square().sum(1, keepdim=True).cos()
    a, b = ((x @ WEIGHT)[senders] * fade).chunk(2, 1)
    return x.new_zeros(len(x), WIDTH).index_add(0, receivers, a * b).mean()


def graph(atoms, edges):
    return torch.randn(atoms, 3), *torch.randint(atoms, (2, edges))


def test_message_passing_is_compiled_once_and_adds_in_order(only_symbolic, compilations, threads):
    threads(2)
    forces = jetfold.jit(jetfold.grad_and_value(energy))
    for sizes in ((50, 700), (60, 900), (70, 800), (16, 16), (3, 32), (300, 4000), (900, 9000)):
        data = graph(*sizes)
        found = forces(*data)
        assert_close(found, torch.func.grad_and_value(energy)(*data), rtol=1e-4, atol=1e-5)
        assert torch.equal(forces(*data)[0], found[0])
    assert len(compilations()) == 3
    assert only_symbolic and not any("atomic_add" in source for source in only_symbolic)

    x, senders, receivers = graph(900, 9000)
    senders[5000] = 900
    with pytest.raises(IndexError, match="900"):
        forces(x, senders, receivers)


def test_tiles_of_any_length_share_one_compilation(only_symbolic, compilations, budget):
    budget(60_000)
    loss = lambda F, w, x: F.vmap(F.grad(lambda t: (t @ w).sin().sum()))(x).square().mean()
    compiled, w = jetfold.jit(lambda w, x: loss(jetfold, w, x)), WEIGHT.clone().requires_grad_()
    for sizes in ((700, 810, 925), (1001, 640, 3333, 577)):
        before = len(compilations())
        for x in (torch.randn(n, 3) for n in sizes):
            found, expected = (
                torch.autograd.grad(y, w) for y in (compiled(w, x), loss(torch.func, w, x))
            )
            assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert len(compilations()) == before and only_symbolic


def test_a_factory_of_changing_size_stays_out_of_the_compiled_code(without_inductor, compilations):
    def f(x):
        i, j = torch.triu_indices(len(x), len(x), 1)
        return (x[i] * x[j] * torch.linspace(0, 1, len(i))).sum()

    compiled = jetfold.jit(jetfold.grad(f))
    for x in map(torch.randn, (4, 5, 6, 9, 3, 20)):
        assert_close(compiled(x), torch.func.grad(f)(x))
    assert len(compilations()) == 3


def test_a_join_of_gathered_values_is_written_only_for_the_atoms():
    atoms, edges = (leaf(Type((rows, 8), torch.float32, p.CPU)) for rows in (5, 40))
    index = leaf(Type((40,), torch.int64, p.CPU))
    messages = p.concat([p.take(atoms, index), edges], 1) * p.concat([edges, edges * 2], 1)
    results = delay_joins([p.take_add(messages, index, 0, 5), p.sum_(messages, 1)])
    assert [x.shape for x in ancestors(results) if x.op is p.CONCAT] == [(5, 16)]

    plain = [p.concat([edges, edges * 2], 1) * 3]
    assert delay_joins(plain) == plain


def test_images_of_any_number_are_resampled_by_one_program(only_symbolic, compilations):
    def loss(x):
        larger = torch.nn.functional.interpolate(x.tanh(), scale_factor=2, mode="bilinear")
        smaller = torch.nn.functional.interpolate(larger, 3, mode="bicubic", antialias=True)
        return smaller.sin().sum()

    gradient = jetfold.jit(jetfold.grad(loss))
    for count in (20, 23, 29, 31, 40):
        x = torch.randn(count, 3, 5, 5, dtype=torch.float64)
        assert_close(gradient(x), torch.func.grad(loss)(x))
    assert only_symbolic and len(compilations()) == 3
