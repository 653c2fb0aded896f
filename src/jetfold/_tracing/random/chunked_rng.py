"""The order in which `torch.func` draws under `vmap(randomness="different", chunk_size=...)`.

It runs the function once for each chunk. Ours runs once, so each draw fills its first chunk on the
spot, and the other chunks follow when the function has returned.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch


def generator_state(device: torch.device, new: Tensor | None = None) -> Tensor:
    """The state of a device's default generator, before `new` replaces it."""
    on_cpu = device.type in ("cpu", "meta")
    module: Any = torch if on_cpu else torch.get_device_module(device)
    where = () if on_cpu else (device,)
    old: Tensor = module.get_rng_state(*where)
    if new is not None:
        module.set_rng_state(new, *where)
    return old


class ChunkedDraws:
    def __init__(self, size: int, chunk: int, device: torch.device) -> None:
        self.size, self.chunk, self.device = size, chunk, device
        self.pending: list[tuple[Tensor, Callable[[int], Tensor]]] = []
        with _torch.Suspended():
            self.state: Tensor | None = generator_state(self.device)

    def begin(self, sampler: Callable[[int], Tensor]) -> Tensor | None:
        """Room for all samples, or `None` if the function has set the seed itself."""
        with _torch.Suspended():
            if self.state is None or not torch.equal(self.state, generator_state(self.device)):
                return None
            first = sampler(self.chunk)
            whole = first.new_empty((self.size, *first.shape[1:]))
            whole[: self.chunk] = first
            self.pending.append((whole, sampler))
            self.state = generator_state(self.device)
        return whole

    def finish(self) -> None:
        """Fill the other chunks. Any later draw covers all samples at once."""
        state, pending, self.state, self.pending = self.state, self.pending, None, []
        if state is None or not pending:
            return
        with _torch.Suspended():
            current = generator_state(self.device, state)
            for start in range(self.chunk, self.size, self.chunk):
                for whole, sampler in pending:
                    whole[start : start + self.chunk] = sampler(min(self.chunk, self.size - start))
            if not torch.equal(current, state):
                generator_state(self.device, current)
