"""The values that are known at planning time.

In `(hessian * torch.eye(3)).sum()`, the factor is made of constants, so it is evaluated, and the
sum is seen to be a trace. A tensor that was made outside the transform is an input. It may be
*assumed* to keep its value, and the program then compares it on every call.
"""

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import torch

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import LEAF, Node, ancestors

_LARGEST_CONSTANT = 1 << 20


class Constants:
    """Gives a node's value in NumPy, or `None`. An input counts only if it is among `given`."""

    def __init__(self, given: Mapping[Node, torch.Tensor]) -> None:
        self.given = given
        self.read: set[Node] = set()

    def __call__(self, node: Node) -> npt.NDArray[np.float64] | None:
        nodes = ancestors([node])
        if len(nodes) > 64 or not all(map(self._is_known, nodes)):
            return None
        values: dict[Node, torch.Tensor] = {}
        with _torch.Suspended():
            for x in nodes:
                if x.op is LEAF:
                    values[x] = self.given[x]
                elif x.op.kernel is None:
                    values[x] = values[x.args[0]]
                else:
                    values[x] = x.op.kernel(*(values[arg] for arg in x.args), **x.params)
            result = values[node].detach().cpu().double().numpy()  # a GPU may lack float64
        self.read.update(x for x in nodes if x.op is LEAF)
        return result if np.isfinite(result).all() else None

    def _is_known(self, x: Node) -> bool:
        if x.batched or x.op is p.SIZE:
            return False
        if x.size > _LARGEST_CONSTANT or x.dtype.is_complex or x.device.type == "meta":
            return False
        if x.op is LEAF:
            return x in self.given
        return x.op in (p.DETACH, p.NO_GRAD) or (x.op.kernel is not None and x.op.pure)
