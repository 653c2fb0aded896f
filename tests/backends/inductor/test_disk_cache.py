"""Compiled programs that a later process runs without Inductor."""

import collections
import gc
import subprocess
import sys
import time

import pytest
import torch
from oracles import randn
from torch.testing import assert_close

from jetfold import grad, jit
from jetfold._backends.inductor import compile, disk_cache, private
from jetfold._backends.inductor.cpu import standalone
from jetfold._caches import programs
from jetfold._graph import Primitive

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="records are kept only on Linux"),
    pytest.mark.filterwarnings("error:jetfold.jit"),
]


@pytest.fixture
def compilations(monkeypatch):
    calls, compile = [], private.inductor_compile
    monkeypatch.setattr(private, "inductor_compile", lambda *xs: calls.append(xs) or compile(*xs))
    return calls


def afresh(f, *args):
    """As a new process would call it."""
    from torch._inductor.codecache import PyCodeCache

    programs._families.clear()
    PyCodeCache.cache_clear()
    return jit(f)(*args)


def waves(x):
    return (x @ x.mT).sin() * torch.tensor([float(i * i) for i in range(len(x))])


TRAINING = """
import pathlib, sys, torch, jetfold
from jetfold._backends.inductor import disk_cache

disk_cache._path = lambda key: pathlib.Path(sys.argv[1], key)
torch.manual_seed(int(sys.argv[2]))
w, x = (torch.randn(128, 128) / 11).requires_grad_(), torch.randn(128, 128)
found = jetfold.jit(lambda x: (x @ w).sin().mean())(x)
print(sorted({"torch._dynamo", "torch._inductor", "sympy"} & sys.modules.keys()))
torch.testing.assert_close(found, (x @ w).sin().mean())
torch.testing.assert_close(torch.autograd.grad(found, w)[0], x.T @ (x @ w).cos() / x.numel())
"""


def test_a_second_process_imports_no_compiler(own_shelf):
    imported = []
    for seed in "01":
        command = [sys.executable, "-W", "error:jetfold.jit", "-c", TRAINING, own_shelf, seed]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        imported.append(finished.stdout.strip())
    assert "torch._inductor" in imported[0] and imported[1] == "[]"


def test_a_kept_program_reads_new_values(compilations):
    for _ in range(2):
        x = randn(20, 3)
        assert_close(afresh(waves, x), waves(x))
    assert len(compilations) == 1


def test_a_damaged_record_or_a_lost_kernel_only_costs_a_compilation(compilations, own_shelf):
    x = randn(20, 3)
    afresh(waves, x)
    (file,) = own_shelf.iterdir()
    record, data = disk_cache.read(file.name), file.read_bytes()
    damages = [
        lambda: file.write_bytes(b""),
        lambda: file.write_bytes(data[: len(data) // 2]),
        lambda: disk_cache.write(file.name, ["something", "else"]),
        lambda: disk_cache.write(
            file.name, {**record, "kernels": dict.fromkeys(record["kernels"], "x")}
        ),
    ]
    for damage in damages:
        damage()
        assert_close(afresh(waves, x), waves(x))
    afresh(waves, x)
    assert len(compilations) == 1 + len(damages)


def test_a_folder_that_cannot_be_written_is_no_error(own_shelf):
    own_shelf.touch()
    assert_close(afresh(waves, x := randn(20, 3)), waves(x))


def test_a_record_that_gives_other_results_is_not_kept(monkeypatch, own_shelf):
    names = standalone._names
    monkeypatch.setattr(standalone, "_names", lambda x: names(x) | {"extern_kernels": Mistaken})

    class Mistaken:
        def mm(a, b, out):
            torch.mm(a, -b, out=out)

    assert_close(afresh(waves, x := randn(20, 3)), waves(x))
    assert not own_shelf.exists()


def test_whatever_changes_the_code_changes_the_key(monkeypatch, threads):
    from torch._inductor import config

    keys = []
    monkeypatch.setattr(compile, "_compile", lambda program, inputs, key, tile: keys.append(key))
    f, x, y = lambda x, y: (x - y).sin() * 2, randn(4, 4), randn(4, 4)
    for other in (
        f,
        lambda x, y: (y - x).sin() * 2 + x,
        lambda x, y: (x - y).sin() * 2 + x,
        lambda x, y: (x - y).cos() * 2,
        lambda x, y: (x - y).sin() * 2.0000000000000004,
        lambda x, y: (x - y).sum(0),
        lambda x, y: (x - y).sum(1),
        lambda x, y: (x.sin(), x.cos()),
        lambda x, y: (x.cos(), x.sin(), y),
    ):
        afresh(other, x, y)
    for args in ((x.t(), y), (x.float(), y.float()), (x[:3], y[:3])):
        afresh(f, *args)
    with config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        afresh(f, x, y)
    for name, value in (("TORCHINDUCTOR_CPP_MARCH", "x86-64"), ("CXX", "cat")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            afresh(f, x, y)
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "_installation", lambda: "another release")
        afresh(f, x, y)
    afresh(f, y, x)
    assert keys.pop() == keys[0]
    threads(torch.get_num_threads() + 1)
    afresh(f, x, y)
    assert None not in keys and len(set(keys)) == len(keys) == 17


def test_nothing_is_kept_with_caches_off_a_custom_pass_or_changed_source(monkeypatch):
    from torch._inductor import config

    assert disk_cache.key("a program") is not None
    with config.patch(post_grad_custom_post_pass=lambda graph: None):
        assert disk_cache.key("a program") is None
    with torch.compiler.config.patch(force_disable_caches=True):
        assert disk_cache.key("a program") is None
    monkeypatch.setattr(disk_cache, "_IMPORTED", time.time() - 1e9)
    assert disk_cache._installation.__wrapped__() is None


def test_no_two_primitives_share_a_name():
    grad(torch.sin)(randn())  # loads every rule
    names = collections.Counter(x.name for x in gc.get_objects() if type(x) is Primitive)
    assert len(names) > 300 and [name for name, count in names.items() if count > 1] == []
