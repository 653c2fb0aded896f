"""Telling whether a trace of `jit` still holds, and finding its tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, strided

from jetfold._caches.reachable import PLAIN, Place, Surroundings, read


class Guards:
    """Finds this call's tensors, and notices when anything else is no longer as it was traced."""

    def __init__(self, surroundings: Surroundings, tensors: Sequence[Tensor]) -> None:
        positions = {id(tensor): i for i, tensor in enumerate(tensors)}
        self.sources: dict[int, Place] = {}
        self.tied: list[tuple[Any, Any, int]] = []
        self.fixed: list[tuple[Any, Any, Any]] = []
        self.rebound: list[Place] = []
        """Places of inputs to which the function itself assigns a new tensor."""
        for container, key, value in surroundings.places:
            unchanged = read(container, key) is value
            if (i := positions.get(id(value))) is None:
                if unchanged and not (isinstance(value, Tensor) and value.layout is strided):
                    self.fixed.append((container, key, value))
            elif not unchanged:
                self.sources[i] = (container, key)
                self.rebound.append((container, key))
                self.tied = [place for place in self.tied if place[2] != i]
            elif i not in self.sources:
                self.sources[i] = (container, key)
            elif self.sources[i] not in self.rebound:
                self.tied.append((container, key, i))
        self.sized = surroundings.sized
        self.sizes = list(map(len, self.sized))
        self.described = [(i, describe(tensor)) for i, tensor in enumerate(tensors)]

    def fetch(self, tensors: list[Any]) -> bool:
        """Fill in the tensors that have a place. False means that the trace is stale."""
        try:
            for container, key, value in self.fixed:
                now = container[key]
                if now is not value and not (
                    type(now) is type(value) in PLAIN and repr(now) == repr(value)
                ):
                    return False
            for i, (container, key) in self.sources.items():
                tensors[i] = container[key]
            for container, key, i in self.tied:
                if container[key] is not tensors[i]:
                    return False
            for i, description in self.described:
                if describe(tensors[i]) != description:
                    return False
        except (LookupError, AttributeError):
            return False
        return list(map(len, self.sized)) == self.sizes


def describe(x: Tensor) -> tuple[Any, ...]:
    return (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
