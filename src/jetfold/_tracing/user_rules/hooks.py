"""`Tensor.register_hook` on a traced tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.opaque import CUSTOM, Flags
from jetfold._graph import Node
from jetfold._primitives import VARIABLE
from jetfold._tracing.placeholder import Placeholder
from jetfold._tracing.tape import Retroactive
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules.captures import Captures
from jetfold._tracing.user_rules.rules import Rule, State, handle


class Handle:
    """What `register_hook` gives. As a context, it removes the hook on the way out."""

    def __init__(self, hook: Callable[[Tensor], object], single: bool) -> None:
        """With `single`, one call of the hook on real tensors is a whole backward pass."""
        self.hook: Callable[[Tensor], object] | None = hook
        self.single, self.running = single, 0

    def __call__(self, gradient: Tensor) -> object:
        self.running += 1
        try:
            return None if self.hook is None else self.hook(gradient)
        finally:
            self.running -= 1

    def remove(self) -> None:
        """A hook that removes itself must still run for the other samples and tiles of its pass."""
        if not self.running or (self.single and not _torch.is_tracing()):
            self.hook = None

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@dataclass(frozen=True)
class Hook(Retroactive):
    """`(tensor, owner, handle, *captured)`. Without `owned`, every reverse pass calls it."""

    owned: bool

    def lower(self, operands: Sequence[Node], name: int) -> Sequence[Node]:
        x, owner, state, *captured = operands
        while self.owned and owner.op is not VARIABLE:  # behind its own hooks
            owner = owner.args[0] if owner.op is not CUSTOM else owner.args[1]
        options = {"maps": (), "owner": owner.params["name"] if self.owned else None}
        return CUSTOM(state, x, x, *captured, rules=self, inputs=1, outputs=1, **options).unpack()

    def backward(self, present: Flags, wanted: Flags) -> Rule:
        return Rule(self, Hook._call, present, wanted)

    def jvp(self, present: Flags, wanted: Flags) -> None:
        return None

    def _call(
        self, hook: Handle, saved: Sequence[Tensor], cotangents: Sequence[Tensor], wanted: Flags
    ) -> list[Tensor]:
        (gradient,) = cotangents
        result = hook(gradient)
        if result is None:
            return [gradient]
        if not isinstance(result, Tensor):
            raise TypeError(f"a hook must return a tensor or None, but returned {type(result)}")
        if (result.shape, result.dtype) != (gradient.shape, gradient.dtype):
            raise RuntimeError("a hook has changed the size or the type of its gradient")
        return [result]


def register_hook(
    trace: Trace, func: Callable[..., object], tensor: Tensor, hook: Callable[[Tensor], object]
) -> object:
    if not isinstance(tensor, Placeholder):
        return func(tensor, hook)
    if not tensor.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    value, captures = trace.value_of(tensor), Captures(trace, [hook])
    # As in `torch.func`, a hook belongs to the innermost reverse transform.
    level = next((x for x in reversed(trace.levels) if x.kind == "reverse"), None)
    owned = level is not None and not level.lasting
    registered = Handle(hook, single=level is not None and level.lasting and not trace.maps)
    state = handle(trace, State(lambda _: registered, captures))
    operands = (value, level.sources[0] if level and owned else value, state, *captures.values)
    trace.record(Hook(owned), operands, trace.flags_of(operands))
    return registered
