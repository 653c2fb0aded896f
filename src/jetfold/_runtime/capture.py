"""A program as PyTorch's `make_fx` and fake tensors need it: plain ATen calls, none in place."""

from collections.abc import Sequence

from torch import Tensor

from jetfold._backends.python import Code
from jetfold._graph import Graph
from jetfold._runtime.executable import Function, strides_of


def as_aten(
    graph: Graph,
    examples: Sequence[Tensor],
    unit: int | None,
    n: int | None,
    owned: int,
    tile: bool,
    sizes: Sequence[int],
) -> Function:
    """It takes the place of a `Compiler`."""
    function = Code(graph, strides_of(examples), unit, target="aten", owned=owned).function
    count = len(graph.inputs)

    def run(*args: Tensor) -> list[Tensor]:
        return function(args[-1] if n is None and sizes else n, *args[:count], sizes=args[count:])

    return run
