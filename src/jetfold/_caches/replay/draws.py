"""Drawing a tape's random inputs again, with the stream that the function itself would take."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._caches.programs import prepared
from jetfold._caches.replay.reachable import UnvouchedError
from jetfold._tracing.replayable import Draw
from jetfold._tracing.tape import Input, Job, Number, Tape

_MOST_COMPUTED = 8
"""Of the draws whose parameters the tape computes. Each runs the tape again up to its place."""


class Draws:
    def __init__(self, draws: Sequence[Draw], job: Job, positions: dict[int, int]) -> None:
        """`positions` gives the place among the job's tensors for each input's value."""
        if sum(bool(draw.parameters) for draw in draws) > _MOST_COMPUTED:
            raise UnvouchedError(f"it draws from more than {_MOST_COMPUTED} computed distributions")
        self.positions = [positions[draw.value] for draw in draws]
        self._draws = [(draw.sample, _parameters(draw, job.unrolled or job)) for draw in draws]
        devices = [job.tensors[i].device for i in self.positions]
        self._sources = {d.generator or x for d, x in zip(draws, devices, strict=True)}
        self.may_raise = any(draw.parameters for draw in draws)

    def fill(self, inputs: list[Tensor]) -> None:
        for position, (sample, parameters) in zip(self.positions, self._draws, strict=True):
            given = parameters(inputs)
            with _torch.bare_kernels():
                inputs[position] = sample(given)

    def rewinder(self) -> Callable[[], None]:
        """A function that takes back the draws made from now on."""
        states = [(source, _state(source)) for source in self._sources]

        def rewind() -> None:
            for source, state in states:
                if isinstance(source, torch.Generator):
                    source.set_state(state)
                elif source.type in ("cpu", "meta"):
                    torch.set_rng_state(state)
                else:
                    torch.get_device_module(source).set_rng_state(state, source)

        return rewind


def _state(source: torch.Generator | torch.device) -> Tensor:
    if isinstance(source, torch.Generator):
        return source.get_state()
    if source.type in ("cpu", "meta"):
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(source).get_rng_state(source)
    return state


def _parameters(draw: Draw, job: Job) -> Callable[[list[Tensor]], list[Tensor]]:
    """A function of the tape's inputs, of which it needs only those before the draw."""
    if not draw.parameters:
        return lambda _: []
    entries = job.tape.entries[: draw.entry]
    tensors, numbers = (sum(type(step) is kind for step, _ in entries) for kind in (Input, Number))
    before = Job(Tape(entries, draw.parameters), job.tensors[:tensors], job.numbers[:numbers], None)
    program = prepared(before)

    def compute(inputs: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            return program(inputs[:tensors])

    return compute
