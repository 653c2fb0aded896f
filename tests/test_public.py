"""The public surface. It may grow, but nothing listed here may change or go."""

import inspect
import operator
import pkgutil

import torch

import jetfold

SIGNATURES = """
accelerate(trainer)
divergence(f, argnums=0, has_aux=False)
explain(f, *args, stages=False)
functionalize(func, *, remove='mutations')
grad(func, argnums=0, has_aux=False)
grad_and_value(func, argnums=0, has_aux=False)
hessian(func, argnums=0, *, has_aux=False, chunk_size=None)
hessian_diagonal(f, argnums=0, has_aux=False)
hvp(f, primals, tangents)
jacfwd(func, argnums=0, has_aux=False, *, randomness='error', chunk_size=None)
jacrev(func, argnums=0, *, has_aux=False, chunk_size=None, _preallocate_and_copy=False)
jit(f, *, retrace=False)
jvp(func, primals, tangents, *, strict=False, has_aux=False)
laplacian(f, argnums=0, has_aux=False)
linearize(func, *primals)
make_fx(f, tracing_mode='real')
matmul(input, other, *, out=None)
vhp(f, primals, tangents)
vjp(func, *primals, has_aux=False)
vmap(func, in_dims=0, out_dims=0, randomness='error', *, chunk_size=None)
sparse.hessian(f, argnums=0, has_aux=False)
sparse.jacobian(f, argnums=0, has_aux=False)
sparse.sampled_addmm(input, mat1, mat2, *, beta=1, alpha=1)
sparse.sddmm(pattern, mat1, mat2)
sparse.spmm(pattern, values, dense)
""".strip().splitlines()
HELPERS = ["functional_call", "replace_all_batch_norm_modules_", "stack_module_state"]
OTHERS = ["FallbackWarning", "RetraceWarning", "UnsupportedError", "config", "sparse"]
FUNCTIONS = [line.partition("(")[0] for line in SIGNATURES]


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def test_names():
    top = sorted([name for name in FUNCTIONS if "." not in name] + HELPERS + OTHERS)
    assert public(vars(jetfold)) == sorted(jetfold.__all__) == top
    assert [f"sparse.{name}" for name in public(vars(jetfold.sparse))] == FUNCTIONS[-5:]
    assert public(module.name for module in pkgutil.iter_modules(jetfold.__path__)) == ["sparse"]


def test_signatures():
    def spelt(name):
        parameters = inspect.signature(operator.attrgetter(name)(jetfold)).parameters.values()
        return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"

    assert [spelt(name) for name in FUNCTIONS] == SIGNATURES


def test_helpers_errors_settings_and_reports():
    assert all(getattr(jetfold, name) is getattr(torch.func, name) for name in HELPERS)
    assert issubclass(jetfold.UnsupportedError, NotImplementedError)
    assert issubclass(jetfold.FallbackWarning, Warning)
    assert public(dir(jetfold.config)) == ["cache_size", "check_finite", "memory_budget"]
    report = jetfold.explain(torch.sin, torch.ones(1))
    assert public(dir(report)) == ["copies", "fallbacks", "flops", "peak_bytes", "saved_bytes"]
