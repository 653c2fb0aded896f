"""The block of memory that a thread's compiled tiles share."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import randn
from torch.testing import assert_close

from jetfold import jit, vmap
from jetfold._backends.inductor.cpu import arena, standalone
from jetfold._caches import programs

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="records are kept only on Linux"),
    pytest.mark.filterwarnings("error:jetfold.jit"),
]

CHAIN = """
def call(x):
    a = empty_strided_cpu((4, 6), (6, 1), torch.float64)
    torch.sin(x, out=a)
    b = empty_strided_cpu((4, 6), (6, 1), torch.float64)
    torch.cos(a, out=b)
    del a
    c = empty_strided_cpu((6, 4), (4, 1), torch.float64)
    torch.exp(reinterpret_tensor(b, (6, 4), (1, 6), 0), out=c)
    d = reinterpret_tensor(c, (24,), (1,), 0); del c
    return d
"""


def resident(source, **names):
    return arena.resident(source, standalone._names() | names)


def chain(x):
    return x.sin().cos().exp().T.flatten()


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_call_makes_no_buffer_and_no_view():
    views, view = [], standalone._names()["reinterpret_tensor"]
    call = resident(
        CHAIN, empty_strided_cpu=None, reinterpret_tensor=lambda *xs: views.append(xs) or view(*xs)
    )
    for _ in range(3):
        assert_close(call(x := randn(4, 6)), chain(x))
    assert len(views) == 2


def test_a_dead_buffer_gives_up_its_place(monkeypatch):
    monkeypatch.setattr(arena, "SIZE", 2 * 24 * 8)
    assert resident(CHAIN) is not None
    monkeypatch.setattr(arena, "SIZE", 2 * 24 * 8 - 1)
    assert resident(CHAIN) is None


def test_an_operation_that_returns_views_keeps_its_operand_alive():
    source = """
def call(x):
    a = empty_strided_cpu((4, 6), (6, 1), torch.float64)
    torch.sin(x, out=a)
    rows = aten.unbind(a)
    del a
    row = rows[0]
    del rows
    b = empty_strided_cpu((4, 6), (6, 1), torch.float64)
    torch.cos(x, out=b)
    return row, b
"""
    assert_close(resident(source)(x := randn(4, 6)), (x.sin()[0], x.cos()))


def test_buffers_of_any_type_and_size_lie_apart():
    source = """
def call():
    a = empty_strided_cpu((3,), (1,), torch.bool)
    b = empty_strided_cpu((), (), torch.float64)
    c = empty_strided_cpu((0, 5), (5, 1), torch.float32)
    d = empty_strided_cpu((3, 2), (1, 40), torch.int64)
    return a, b, c, d
"""
    buffers, values = resident(source)(), (True, -1.5, 2.0, 7)
    for buffer, value in zip(buffers, values, strict=True):
        buffer.fill_(value)
    assert all((x == value).all() for x, value in zip(buffers, values, strict=True))
    assert [x.stride() for x in buffers] == [(1,), (), (5, 1), (1, 40)]
    assert all(x.data_ptr() % 64 == 0 for x in buffers)


@pytest.mark.parametrize("line", ["for _ in range(2): x.neg_()", "if x.any(): x.neg_()", "b = x"])
def test_only_straight_code_that_names_each_value_once_is_placed(line):
    assert resident(CHAIN.replace("del a", line)) is None


def test_threads_do_not_share_a_block():
    call, x, both_ran = resident(CHAIN), randn(2, 4, 6), threading.Barrier(2)

    def run(x):
        result = call(x)
        both_ran.wait(60)
        return result.clone()

    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(run, x)), list(map(chain, x)))


def test_a_first_call_in_inference_mode_does_not_bind_later_ones():
    call, x = resident(CHAIN), randn(4, 6)
    with torch.inference_mode():
        call(x)
    assert_close(call(x + 1), chain(x + 1))


def test_the_block_is_shared_and_goes_with_the_last_program():
    def run():
        calls = [resident(CHAIN), resident(CHAIN)]
        assert len({call(randn(4, 6)).data_ptr() for call in calls}) == 1
        del calls[0]
        gc.collect()
        assert arena._threads.block() is not None
        del calls[0]
        gc.collect()
        assert arena._threads.block() is None

    in_a_new_thread(run)


@pytest.mark.parametrize("fits", [True, False])
def test_results_outlive_later_tiles_of_other_programs(monkeypatch, fits):
    programs._families.clear()
    placed, place = [], arena.resident
    monkeypatch.setattr(arena, "resident", lambda *xs: placed.append(place(*xs)) or placed[-1])
    monkeypatch.setattr(arena, "SIZE", arena.SIZE if fits else 64)
    w, x = randn(5, 5), randn(2, 32, 5)

    def joined(x):
        return vmap(lambda x: (x @ w).sin() @ w, chunk_size=8)(x)

    def summed(x):
        return vmap(lambda x: (x @ w).cos() @ w, chunk_size=8)(x).sum(0)

    functions = jit(joined), jit(summed)
    found = in_a_new_thread(lambda: [[program(x) for program in functions] for x in x])
    assert_close(found, [[(x @ w).sin() @ w, ((x @ w).cos() @ w).sum(0)] for x in x])
    assert [call is not None for call in placed] == [fits, fits]
