"""Compiled programs that a later process takes from the disk cache."""

import collections
import gc
import logging
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from oracles import randn
from torch.testing import assert_close

from jetfold import grad, jit
from jetfold._backends.inductor import fingerprint, private, records
from jetfold._backends.inductor.cpu import standalone
from jetfold._caches import programs
from jetfold._graph import Primitive

pytestmark = pytest.mark.filterwarnings("error:jetfold.jit")
OF_SOURCE = fingerprint.of_source


def afresh(f, *args):
    """As a new process would call it."""
    programs._families.clear()
    return jit(f)(*args)


def waves(x):
    return (x @ x.mT).sin() * torch.tensor([float(i * i) for i in range(len(x))])


def python(code, folder, *args):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder)}
    command = [sys.executable, "-W", "error:jetfold.jit", "-c", code, *args]
    finished = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


TRAINING = """
import sys, torch, jetfold

torch.manual_seed(int(sys.argv[1]))
w, x = (torch.randn(128, 128) / 11).requires_grad_(), torch.randn(128, 128)
found = jetfold.jit(lambda x: (x @ w).sin().mean())(x)
print(sorted({"torch._dynamo", "torch._inductor", "sympy"} & sys.modules.keys()))
torch.testing.assert_close(found, (x @ w).sin().mean())
torch.testing.assert_close(torch.autograd.grad(found, w)[0], x.T @ (x @ w).cos() / x.numel())
"""


def test_a_later_process_imports_no_compiler_unless_its_kernels_are_damaged(tmp_path):
    assert "torch._inductor" in python(TRAINING, tmp_path, "0")
    assert python(TRAINING, tmp_path, "1") == "[]"
    for library in tmp_path.rglob("*.so"):  # loading half a library would end the process
        library.write_bytes(library.read_bytes()[: library.stat().st_size // 2])
    assert "torch._inductor" in python(TRAINING, tmp_path, "2")


POOLING = """
import sys, torch, jetfold

x = torch.randn(2, 3, 9, 9)
f = lambda x: torch.nn.functional.avg_pool2d(x.sin(), 3, 2).cos()
torch.testing.assert_close(jetfold.jit(f)(x), f(x))
print("torch._inductor" in sys.modules)
"""


def test_a_later_process_finds_the_kernels_that_inductor_only_calls(tmp_path):
    assert [python(POOLING, tmp_path) for _ in range(2)] == ["True", "False"]


def test_a_program_with_another_librarys_operator_has_no_standalone_form():
    def overload(x):
        return torch.ops.mkldnn._linear_pointwise.default(x)

    def packet(x):
        return torch.ops.higher_order.cond(x)

    for call in (overload, packet):
        with pytest.raises(ValueError, match="exists only once something imports it"):
            standalone.extract(SimpleNamespace(call=call))


FORKING = """
import torch, jetfold
from torch.utils.data import DataLoader

torch.set_num_threads(2)
f = jetfold.jit(lambda x: (x * x).sum())
f(torch.ones(100_000))

def in_parallel(x):
    torch.set_num_threads(2)
    return f(x).item()

print(*DataLoader([torch.ones(90_000)], None, collate_fn=in_parallel, num_workers=1, timeout=300))
"""


def test_a_forked_worker_compiles_after_its_parent(tmp_path):
    assert python(FORKING, tmp_path) == "90000.0"


def test_a_kept_program_reads_new_values(compilations):
    for _ in range(2):
        x = randn(20, 3)
        assert_close(afresh(waves, x), waves(x))
    (message,) = compilations()
    assert message.startswith(__file__) and "not in the disk cache" in message


def test_a_damaged_record_costs_one_compilation(compilations, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    afresh(waves, x := randn(20, 3))
    (file,) = tmp_path.rglob("record.pt")
    file.write_bytes(file.read_bytes().replace(b"extern_kernels.mm(", b"extern_kernels.mv("))
    for _ in range(2):
        assert_close(afresh(waves, x), waves(x))
    _, second = compilations()
    assert "damaged" in second


def test_pytorchs_own_form_serves_where_the_short_cut_is_wrong(monkeypatch, compilations, caplog):
    class Mistaken:
        def mm(a, b, out):
            torch.mm(a, -b, out=out)

    names = standalone._names
    monkeypatch.setattr(standalone, "_names", lambda: names() | {"extern_kernels": Mistaken})
    caplog.set_level(logging.DEBUG, "jetfold.compile")
    for _ in range(2):
        assert_close(afresh(waves, x := randn(20, 3)), waves(x))
    assert len(compilations()) == 1
    assert "no standalone form" in caplog.text and "loaded the artifact form" in caplog.text


def test_whatever_changes_the_code_changes_the_entry(monkeypatch, threads, without_inductor):
    from torch._inductor import config

    keys = []
    monkeypatch.setattr(records, "load", lambda folder, *_: keys.append(folder))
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
    with monkeypatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CPP_MARCH", "x86-64")
        afresh(f, x, y)
    for owner, name in ((private, "cpp_compiler"), (private._torch, "processor")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda: "another")
            afresh(f, x, y)
    afresh(f, y, x)
    assert keys.pop() == keys[0]
    threads(torch.get_num_threads() + 1)
    afresh(f, x, y)
    assert len(set(keys)) == len(keys) == 17


def test_no_record_is_used_with_caches_off_or_a_custom_pass(monkeypatch, without_inductor):
    from torch._inductor import config

    asked = []
    monkeypatch.setattr(records, "load", lambda *args: asked.append(args))
    with config.patch(post_grad_custom_post_pass=lambda graph: None):
        afresh(waves, randn(20, 3))
    with torch.compiler.config.patch(force_disable_caches=True):
        afresh(waves, randn(20, 3))
    assert not asked
    afresh(waves, randn(20, 3))
    assert len(asked) == 1


def test_source_that_changed_after_the_import_has_no_hash(monkeypatch):
    monkeypatch.setattr(fingerprint, "_IMPORTED", time.time() - 1e9)
    assert OF_SOURCE.__wrapped__() is None


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="not on x86"
)
def test_instructions_whose_trial_fails_are_not_taken_on_trust(monkeypatch):
    private.import_dynamo()
    from torch._inductor import config, cpu_vec_isa

    trusted = []
    monkeypatch.setattr(cpu_vec_isa, "pick_vec_isa", lambda: trusted.append(config.cpp.vec_isa_ok))
    for verdict in (False, True):
        for name in ("VecAVX2", "VecAVX512"):
            monkeypatch.setattr(cpu_vec_isa, name, lambda verdict=verdict: verdict)
        private._choose_instructions.__wrapped__()
    assert trusted[0] is None and trusted[1]


def test_no_two_primitives_share_a_name():
    grad(torch.sin)(randn())  # loads every rule
    names = collections.Counter(x.name for x in gc.get_objects() if type(x) is Primitive)
    assert len(names) > 300 and [name for name, count in names.items() if count > 1] == []
