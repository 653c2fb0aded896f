"""While a user's rule runs, the program's operands stand in for the tensors that it captured.

An operand is a plain value with no graph. Where the rule uses autograd, it gets a *connected*
tensor in its place, which requires gradients if the original did, and has the graph of its `Link`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._tracing import tape
from jetfold._tracing.placeholder import Placeholder, placeholder
from jetfold._tracing.references import Ref
from jetfold._tracing.subclasses import Subclass, with_subclass
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules.captures import Captures

Traced = Callable[[Callable[[Trace], Tensor]], Tensor]
"""Runs a function on the open trace, or on a new one that is then compiled and run."""

_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_DETACHING = (Tensor.detach, torch.detach)


class StandIns:
    """A function mode. `operands` are the call's tensors for `captures.values`."""

    def __init__(self, captures: Captures, operands: Sequence[Tensor], traced: Traced) -> None:
        self.captures, self.traced = captures, traced
        self.trace: Trace | None = _torch.state.trace
        self.subclasses = {read.value: read.subclass for read in captures.reads}
        self.plain: dict[int, Tensor] = {}
        self.connected: dict[int, Tensor] = {}
        distinct: set[int] = set()
        for value, x in dict(zip(captures.values, operands, strict=True)).items():
            # The program merges equal values, but the rule tells its tensors apart by identity.
            subclass = self.subclasses.get(value)
            is_own = value in captures.leaves or (value in self.subclasses and id(x) in distinct)
            self.plain[value] = _alias(x, subclass) if is_own or subclass else x
            distinct.add(id(x))
        self.saved = [self.plain[read.value] for read in captures.reads[: captures.saved]]
        originals = [*self.saved, *(reference() for reference in captures.tensors)]
        self.table = {
            id(x): (x, read.value)
            for x, read in zip(originals, captures.reads, strict=True)
            if x is not None
        }

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_current(self))
            if self.table:  # `torch.func` would wrap a captured tensor before this mode saw it
                stack.enter_context(_torch.patched)
                stack.enter_context(_torch.function_mode(self))
            yield

    def _value(self, item: object) -> int | None:
        """A program that runs while the rule's own trace is suspended is none of its business."""
        if self.trace is not None and self.trace is not _torch.state.trace:
            return None
        return self.table[id(item)][1] if id(item) in self.table else None

    def find(self, item: Any, connect: bool | None = None) -> Any:
        if type(item) in (list, tuple):
            return type(item)(self.find(x, connect) for x in item)
        if (value := self._value(item)) is None:
            return item
        if not (torch.is_grad_enabled() if connect is None else connect):
            return self.plain[value]
        with contextlib.ExitStack() as stack:
            if self.trace is not _torch.state.trace:  # the rule has begun a transform of its own
                stack.enter_context(_torch.Suspended())
                stack.enter_context(_torch.ordinary_dispatch())
            with _current(None), _torch.Unobserved(), torch.enable_grad():
                return self._connect(value)

    def requires_grad(self, tensor: Tensor) -> bool:
        return self._value(tensor) in self.captures.tracked

    def grad(self, tensor: Tensor) -> Tensor | None:
        """What the rule's own `.backward()` has left for a tensor that was computed inside."""
        value = self._value(tensor)
        if value is None or value not in self.connected:
            return None
        with _torch.Unobserved():
            return self.connected[value].grad

    def _connect(self, value: int) -> Tensor:
        if value not in self.captures.tracked:
            return self.plain[value]
        if value not in self.connected:
            self.connected[value] = self._connected(value)
        return self.connected[value]

    def _connected(self, value: int) -> Tensor:
        x, subclass, trace = self.plain[value], self.subclasses[value], self.trace
        if (link := self.captures.links.get(value)) is not None:
            inputs = {v: self._connect(v) for v in link.inputs}
            x = self.traced(lambda trace: link.record(trace, inputs))
        elif trace is not None:
            old = trace.value_of(x)
            new = trace.record(tape.ALIAS, (old,), trace.flags[old] | trace.autograd)
            x = placeholder(Ref(trace, new, trace.ref(x).meta))
        elif value in self.captures.computed or not x.requires_grad:
            x = x.detach().requires_grad_()
        return x if x is self.plain[value] else with_subclass(x, subclass)

    def _check_graph(self, outputs: object, inputs: object) -> None:
        """Refuse to differentiate a captured result whose graph was not kept in full."""
        captures = self.captures
        variables = set(map(self._value, _torch.tree_flatten(inputs)[0]))
        for value in captures.computed.intersection(
            map(self._value, _torch.tree_flatten(outputs)[0])
        ):
            link = captures.links.get(value)
            if value not in captures.leaves and (link is None or link.partial & variables):
                what = "a hook or backward rule that differentiates this part of the forward pass"
                remedy = (
                    "Compute that part again inside the rule, under torch.enable_grad(), from "
                    "x.detach().requires_grad_()."
                )
                raise unsupported(what, remedy)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__") and (value := self._value(args[0])) is not None:
            attribute = func.__self__.__name__
            if attribute == "grad":
                own = name == "__get__" and value in self.captures.computed
                return self.grad(args[0]) if own else func(*args)
            if attribute == "requires_grad" and name == "__get__":
                return value in self.captures.tracked or func(*args)
        connect = False if func in _DETACHING else None
        if func in _DIFFERENTIATING:
            self._check_graph(args[0], args[1] if func is torch.autograd.grad else ())
            connect = True
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if writes and not isinstance(args[0], Placeholder) else ()
        keywords = {key: self.find(value, connect) for key, value in kwargs.items()}
        return func(*kept, *self.find(args[len(kept) :], connect), **keywords)


def _alias(x: Tensor, subclass: Subclass | None) -> Tensor:
    with torch.enable_grad():
        return with_subclass(Tensor.as_subclass(x, Tensor), subclass)


@contextlib.contextmanager
def _current(stand_ins: StandIns | None) -> Iterator[None]:
    outer, _torch.state.stand_ins = _torch.state.stand_ins, stand_ins
    try:
        yield
    finally:
        _torch.state.stand_ins = outer
