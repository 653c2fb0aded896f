"""The ATen kernels that compiled code calls as they are, as it does a convolution.

Inductor would write its own loops for pooling, resampling and padding. On a CPU those are up to
several times slower than ATen's. Its transpose of an average is also wrong for a window that
`ceil_mode` cuts short, and its `frexp` does not build in float64. So each of these is traced as
an operator of the same name in our namespace, where Inductor does not know it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch

_ON_IMAGES = (
    *(f"{kind}_pool{rank}d" for kind in ("avg", "_adaptive_avg") for rank in (2, 3)),
    *(f"max_pool{rank}d_with_indices" for rank in (2, 3)),
    *(f"{kind}_max_pool{rank}d" for kind in ("adaptive", "fractional") for rank in (2, 3)),
    *_torch.interpolations(),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
    *(f"grid_sampler_{rank}d" for rank in (2, 3)),
)
NAMES = {"frexp.Tensor"} | {
    f"{name}{suffix}.default" for name in _ON_IMAGES for suffix in ("", "_backward")
}
_library = functools.cache(lambda: torch.library.Library("jetfold", "FRAGMENT"))


def replacements() -> dict[object, Callable[..., Any]]:
    """For the tracer: what stands in for each of ATen's operators."""
    return {_operator("aten", name): functools.partial(_call, name) for name in NAMES}


def _call(name: str, *args: object) -> object:
    return register(name)(*args)


def called_by(module: torch.fx.GraphModule) -> list[str]:
    """What another process must `register` before it runs the module's code."""
    called = {str(node.target) for node in module.graph.nodes}
    return sorted(name for name in NAMES if f"jetfold.{name}" in called)


def _operator(namespace: str, name: str) -> Any:
    return functools.reduce(getattr, [namespace, *name.split(".")], torch.ops)


@functools.cache
def register(name: str) -> Any:
    """Our operator with one of the `NAMES`."""
    op = _operator("aten", name)

    def kernel(x: Tensor, *args: object) -> object:
        y = op(x, *args)
        if isinstance(y, Tensor):
            return _laid_out(y, x)
        return tuple(None if part is None else _laid_out(part, x) for part in y)

    def of_given_shape(x: Tensor, _: object, shape: list[int], *__: object) -> Tensor:
        """ATen's own fake kernel for a transposed resampling takes no symbolic sizes."""
        return _laid_out(x.new_empty(shape), x)

    fake = of_given_shape if "upsample" in name and "backward" in name else kernel
    _library().define(str(op._schema).removeprefix("aten::"))
    _library().impl(op.name().removeprefix("aten::"), kernel, "CompositeExplicitAutograd")
    ours = _operator("jetfold", name)
    torch.library.register_fake(ours, fake, lib=_library())
    return ours


def _laid_out(y: Tensor, like: Tensor) -> Tensor:
    """Compiled code trusts the strides that a fake kernel predicts, so both kinds set them."""
    if like.is_contiguous() or y.ndim < 3:
        return y.contiguous()
    return y.movedim(1, -1).contiguous().movedim(-1, 1)
