"""What runs when the indices that a coloured plan rests on have changed."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from jetfold._config import config
from jetfold._runtime import checks
from jetfold._runtime.executable import Call
from jetfold._runtime.limits import Runnable


def _hold(assumed: Mapping[int, Tensor], tensors: Sequence[Tensor]) -> bool:
    return bool(assumed) and checks.read((), [(tensors[i], x) for i, x in assumed.items()])[1]


class Recolouring:
    """New indices get a plan of their own if they come twice in a row, or if one call repays it.

    Until then the `general` program runs, which assumes nothing.
    """

    def __init__(
        self,
        positions: Sequence[int],
        build: Callable[[Sequence[Tensor]], Runnable],
        general: Callable[[], Runnable],
        repaid_at_once: bool,
    ) -> None:
        self._positions, self._build, self._general = positions, build, general
        self._repaid_at_once = repaid_at_once
        self._seen: dict[int, Tensor] = {}
        self._latest: tuple[dict[int, Tensor], Runnable] | None = None

    def __call__(self, tensors: Sequence[Tensor], call: Call) -> list[Tensor]:
        if not config.check_finite or any(tensors[i].requires_grad for i in self._positions):
            return self._general()(tensors, call)
        latest = self._latest
        if latest is None or not _hold(latest[0], tensors):
            is_worthwhile = self._repaid_at_once or _hold(self._seen, tensors)
            seen = self._seen = {i: tensors[i].clone() for i in self._positions}
            if not is_worthwhile:
                return self._general()(tensors, call)
            latest = self._latest = seen, self._build(tensors)
        return latest[1](tensors, call)
