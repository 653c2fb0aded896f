"""How a program calls a user's derivative rule or hook.

A rule is not traced with the function. It runs when the program does, on real tensors and under
our own transforms, so it is never stale and its side effects happen as often as in PyTorch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.absence import absent, is_absent
from jetfold._autodiff.opaque import Engine, Flags, spread
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules.captures import Captures
from jetfold._tracing.user_rules.stand_ins import StandIns


def handle(trace: Trace, state: object) -> int:
    """An empty tensor that carries Python state into the program."""
    with _torch.Suspended():
        carrier = torch.empty(0, dtype=torch.uint8)
        vars(carrier)["state"] = state
        return trace.input(carrier, flags=0).value


@dataclass
class State:
    """What the handle of a rule carries."""

    subject: Callable[[Sequence[Tensor]], object]
    """From the call's results and saved tensors, the `ctx` or the hook."""
    captures: Captures
    same_draws: bool = False
    """Whether the rule is mapped by a transform with `randomness="same"`."""


def state_of(tensor: Tensor) -> State | None:
    state = vars(tensor).get("state")
    return state if isinstance(state, State) else None


def require_same_draws(trace: Trace) -> None:
    """Tell the rules that have been recorded so far that a transform wants the same draws."""
    for state in filter(None, map(state_of, trace.tensors.values())):
        state.same_draws = True


class RuleEngine(Engine, Protocol):
    def traced(self, body: Callable[[Trace], Tensor]) -> Tensor: ...


@dataclass(frozen=True)
class Rule:
    """`(handle, *saved, *vectors)` calls `method(step, subject, saved, vectors, wanted)`."""

    step: Any
    method: Callable[..., Sequence[Tensor]]
    present: Flags
    wanted: Flags
    engine: ClassVar[RuleEngine]

    def __call__(self, *args: Tensor) -> Sequence[Tensor]:
        state: State = vars(args[0])["state"]
        end = len(args) - sum(self.present)
        start = end - len(state.captures.values)
        # A rule may write to its vectors or keep them, and the program reuses its own memory.
        vectors = [absent(x.clone()) if is_absent(x) else x.clone() for x in args[end:]]
        stand_ins = StandIns(state.captures, args[start:end], self.engine.traced)
        saved = [*args[1:start], *stand_ins.saved]
        with stand_ins.in_place():
            results = self.method(
                self.step, state.subject(saved), saved, spread(vectors, self.present), self.wanted
            )
        return [stand_ins.find(result) for result in results]
