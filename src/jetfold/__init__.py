"""A derivative compiler for PyTorch, with the API of `torch.func`."""

from torch.func import functional_call, replace_all_batch_norm_modules_, stack_module_state

from jetfold import _collector

with _collector.paused():
    from jetfold import sparse
    from jetfold._api.closures import linearize, vjp
    from jetfold._api.derivatives import grad, grad_and_value, hessian, jacfwd, jacrev, jvp
    from jetfold._api.explain import explain
    from jetfold._api.fx import make_fx
    from jetfold._api.jit import jit
    from jetfold._api.mapping import vmap
    from jetfold._api.operators import (
        divergence,
        functionalize,
        hessian_diagonal,
        hvp,
        laplacian,
        vhp,
    )
    from jetfold._api.redirects import install as _install
    from jetfold._api.trainers import accelerate
    from jetfold._config import config
    from jetfold._errors import FallbackWarning, RetraceWarning, UnsupportedError
    from jetfold._products.matmul import matmul

_install()

__all__ = [
    "FallbackWarning",
    "RetraceWarning",
    "UnsupportedError",
    "accelerate",
    "config",
    "divergence",
    "explain",
    "functional_call",
    "functionalize",
    "grad",
    "grad_and_value",
    "hessian",
    "hessian_diagonal",
    "hvp",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "laplacian",
    "linearize",
    "make_fx",
    "matmul",
    "replace_all_batch_norm_modules_",
    "sparse",
    "stack_module_state",
    "vhp",
    "vjp",
    "vmap",
]
