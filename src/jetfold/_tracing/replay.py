"""Running one recorded step on real tensors by its lowering, when Python needs its value."""

from collections.abc import Callable, Sequence

from torch import Tensor

from jetfold._graph import Graph, Nodes, ancestors, leaf
from jetfold._rewrites.markers import drop_markers
from jetfold._runtime.executable import Call, Executable
from jetfold._tracing.tape import meta_of

_LARGE = 1 << 21
"""Floating-point operations. Below this, PyTorch's own kernel is as good."""


def is_large_product(results: Nodes) -> bool:
    """Whether the heavy work is in products and convolutions, which no value can make fail."""
    heavy = [(x.op, x.op.flops(x)) for x in ancestors(results) if x.op.flops is not None]
    return all(op.linear for op, _ in heavy) and sum(flops for _, flops in heavy) >= _LARGE


class Replayer:
    """Takes the final program's kernels, and leaves results in the layouts that those want."""

    def __init__(self, lower: Callable[[Nodes], Nodes]) -> None:
        self.lower = lower
        self.executable: Executable | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.executable is None:
            inputs = [leaf(meta_of(x).type) for x in tensors]
            self.executable = Executable(Graph(inputs, drop_markers(self.lower(inputs))), owned=0)
        return self.executable(tensors, Call())
