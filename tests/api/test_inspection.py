"""`make_fx` and `explain`."""

import pytest
import torch
from oracles import randn
from programs import Kernels, mlp
from torch.testing import assert_close

import jetfold
from jetfold import explain, grad, hessian, jacrev, make_fx, vmap


def test_the_module_holds_aten_operations_and_runs_on_new_arguments():
    net = mlp([2, 5, 3])
    f = lambda x, flag: vmap(hessian(net))(x) if flag else (vmap(jacrev(net))(x), {"x": x * 2})
    module, x = make_fx(f)(randn(4, 2), False), randn(4, 2)
    targets = {node.target for node in module.graph.nodes if node.op == "call_function"}
    assert targets and all(target.namespace == "aten" for target in targets)
    assert_close(module(x, False), f(x, False))
    with pytest.raises(ValueError, match="constant False"):
        module(x, True)


def test_fake_mode_runs_no_kernel_on_real_tensors():
    x = torch.zeros(1).expand(200_000, 100_000)  # 80 GB, if anything were computed
    assert "cos" in make_fx(vmap(grad(lambda x: x.sin().sum())), tracing_mode="fake")(x).code


def test_other_tracing_modes_raise():
    with pytest.raises(jetfold.UnsupportedError, match="symbolic"):
        make_fx(torch.sin, tracing_mode="symbolic")
    with pytest.raises(ValueError, match="'real' and 'fake'"):
        make_fx(torch.sin, tracing_mode="quick")


def test_the_module_draws_afresh():
    module = make_fx(lambda x: x + torch.randn_like(x))(x := randn(4))
    assert not torch.equal(module(x), module(x))


def test_explain_names_the_plan_and_its_rivals_without_running(capsys):
    net, x = mlp([2, 64, 64, 9]), randn(1000, 2)
    with Kernels() as kernels:
        report = explain(vmap(hessian(net)), x)
    assert not {"mm", "addmm"} & set(kernels.calls)
    assert capsys.readouterr().out == f"{report}\n"
    assert all(word in str(report) for word in ("plan: Taylor", "adjoint", "as written"))
    products = 1000 * 2 * (6 * 64 * 64 + 3 * 64 * 9)
    assert products < report.flops < 1.3 * products
    assert (report.fallbacks, report.saved_bytes > 0) == ((), True)


def test_a_tiled_programs_memory_does_not_follow_the_batch():
    f = vmap(jetfold.laplacian(mlp([2, 512, 512, 1])))
    small, large = (explain(f, randn(n, 2)) for n in (20_000, 200_000))
    assert large.peak_bytes < 1.3 * small.peak_bytes
    assert large.saved_bytes == 0


def test_a_copy_is_traced_to_its_line():
    def f(x):
        return x.permute(1, 0, 2).reshape(-1).sin()

    report = explain(f, randn(30, 40, 50))
    assert report.copies == 1
    assert f"test_inspection.py:{f.__code__.co_firstlineno + 1}: a reshape" in str(report)


def test_explain_says_why_jit_would_not_compile():
    report = explain(lambda z: (z * z).exp(), torch.randn(3, dtype=torch.complex64))
    assert "jit would run it uncompiled, because it has complex numbers" in str(report)


@pytest.mark.parametrize(
    "use",
    [
        torch.linalg.solve,
        lambda gram, r: torch.cholesky_solve(r, torch.linalg.cholesky(gram)),
        lambda gram, r: r * 2 if gram.sum() > 0 else r,
    ],
)
def test_explain_counts_the_work_whose_value_python_asked_for(use):
    report = explain(lambda j, r: use(j @ j.T, r), randn(100, 2000), randn(100, 1))
    assert report.flops >= 100 * 100 * 2000
    assert report.peak_bytes >= 100 * 100 * 8
