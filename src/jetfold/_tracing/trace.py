"""The recorder: it turns the operations on tensors into entries of the tape."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._lowerings.registry import LOWERINGS
from jetfold._tracing import signature_cache
from jetfold._tracing.aliasing.captured import Outside, admitted
from jetfold._tracing.intercept.fallback import announce, fallback
from jetfold._tracing.placeholder import Placeholder, placeholder, stand_in
from jetfold._tracing.references import READING, Ref, References, escaped
from jetfold._tracing.replayable import Replayable
from jetfold._tracing.signature import Signature, application_of, lowered, with_index
from jetfold._tracing.subclasses import subclass_of, with_subclass
from jetfold._tracing.tape import EXTERNAL, NUMBERS, Job, Meta, Step

_signatures = signature_cache.known
_numbers: dict[int, tuple[int, ...]] = {}
"""The `numbers` of each lowering, by its operation's `id`: an operation is slow to hash."""
T = TypeVar("T")
Operation = Callable[..., object]
"""An ATen operation, or a function on nodes."""
Keywords = Mapping[str, object]


class Trace(References):
    def __init__(
        self, run: Callable[[Job], list[Tensor]], exported: bool = False, replayable: bool = False
    ) -> None:
        super().__init__(run, exported, replayable)
        self.issued_sparse: list[weakref.ref[Any]] = []
        self.sparse_inputs: dict[tuple[int, bool], Any] = {}
        self.outside = Outside(self)

    def release(self) -> None:
        """Drop the user's tensors now, and not when the cycles through this trace are collected."""
        self.tensors.clear()
        self.entries, self.issued, self.loans = [], [], []
        self.replay = Replayable()
        self.sparse_inputs = {}
        del self.values, self.outside

    def result(self, value: int, meta: Meta) -> Placeholder:
        """A new tensor that holds a value, in the current grad mode."""
        if self.flags[value] & self.forward and not _torch.tangents_are_on():
            value = self.without_tangents(value)
        return placeholder(
            Ref(self, value if torch.is_grad_enabled() else self.untracked(value), meta)
        )

    def input(self, tensor: Tensor, flags: int = EXTERNAL, sample: Meta | None = None) -> Ref:
        """Make a real tensor an input. With `sample`, the outermost `vmap` maps it."""
        return self.new_input(admitted(tensor), flags, sample)

    def argument(self, tensor: Tensor) -> Tensor:
        """A placeholder for a real tensor, to which writes go through."""
        return with_subclass(placeholder(self.ref(tensor)), subclass_of(tensor))

    # Reading

    def ref(self, tensor: Tensor) -> Ref:
        if not isinstance(tensor, Placeholder):
            return self.outside.ref(tensor)
        if tensor.ref.trace is self:
            return tensor.ref
        if (replacement := stand_in(tensor)) is tensor:
            raise escaped()
        return self.ref(replacement)

    def value_of(self, tensor: Tensor) -> int:
        if self.loans:  # first, since a write may replace the reference of a tensor from outside
            self.reclaim()
        return self.current(self.ref(tensor))

    def varies(self, tensor: Tensor) -> bool:
        """Whether an open derivative depends on a tensor."""
        return bool(self.flags[self.value_of(tensor)] & (self.reverse | self.forward))

    # Operations

    def apply(
        self, op: Operation, args: Sequence[Any], kwargs: Keywords, fall: bool = False
    ) -> Any:
        """Record an operation by its lowering, or with `fall` by the fallback.

        This runs for every operation of every call, so it avoids what work it can.
        """
        numbers = () if fall else _numbers.get(id(op), ())
        key: list[object] = [id(op), fall, torch.get_default_dtype()]
        operands: list[int] = []
        for position, arg in enumerate(args):
            kind = type(arg)
            if kind is Placeholder and (ref := arg.ref).trace is self:
                operands.append(ref.value if ref.root is None else self.read(ref))
                key.append(ref.meta)
            elif position in numbers and kind in NUMBERS and arg == arg != 0:
                operands.append(number := self.record(NUMBERS[kind], (), 0))
                self.numbers[number] = arg
                key.append(kind)
            elif kind is int:
                key.append(arg)
            else:
                key.append(self._encode(arg, operands))
        if kwargs:
            for name, arg in kwargs.items():
                key += (name, self._encode(arg, operands))

        signature: Signature | Literal[False] | None = _signatures.get(
            hashable := tuple(key), False
        )
        if signature is False:
            signature = self._learn(hashable, op, args, kwargs, numbers, fall)
        if signature is None:
            return NotImplemented

        flags, known = 0, self.flags
        for value in operands:
            flags |= known[value]
        if flags & self.closed:
            raise escaped()
        step: Step = signature
        if fall:
            step = announce(self, signature, flags)
        first = self.record(step, tuple(operands), flags)
        for index in signature.constants:
            known[first + index] &= ~(self.reverse | self.forward | self.linear * signature.factory)
        if flags & self.forward and not _torch.tangents_are_on():
            first = self.without_tangents(first, step.count)

        tracked, results = torch.is_grad_enabled(), []
        if tracked and signature.single and not signature.view:
            return placeholder(Ref(self, first, signature.metas[0]))
        for index, meta in enumerate(signature.metas):
            ref = Ref(self, first + index if tracked else self.untracked(first + index), meta)
            if signature.view:
                parent = args[0] if isinstance(args[0], Tensor) else _only_tensor(args)
                ref.view_of(self.ref(parent), signature, index, operands[0], tracked)
            results.append(placeholder(ref))
        return results[0] if signature.single else signature.pack(results)

    def _encode(self, arg: object, operands: list[int]) -> Hashable:
        """An argument's part of a key. It tells 1, 1.0 and True apart, and -0.0 from 0.0."""
        if isinstance(arg, Tensor):
            ref = self.ref(arg)
            operands.append(self.read(ref))
            return ref.meta
        if isinstance(arg, list | tuple):
            return tuple([x if type(x) is int else self._encode(x, operands) for x in arg])
        if isinstance(arg, torch.device):
            return with_index(arg)
        return (type(arg), repr(arg) if isinstance(arg, float | complex) else arg)

    def _learn(
        self,
        key: tuple[object, ...],
        op: Any,
        args: Sequence[object],
        kwargs: Keywords,
        numbers: tuple[int, ...],
        fall: bool,
    ) -> Signature | None:
        application = application_of(lambda x: self.ref(x).meta, op, args, kwargs, numbers)

        def trial() -> Signature | None:
            if fall:
                return fallback(application)
            return lowered(application, LOWERINGS[op].function if op in LOWERINGS else op)

        with _torch.Suspended():
            return signature_cache.learn(key, application, fall, trial, len(self.entries))

    # Values

    def has_value(self, tensor: Tensor) -> bool:
        return self.is_readable(self.ref(tensor))

    def value(self, tensor: Tensor, what: str = READING) -> Tensor:
        """The real values of a tensor that no `vmap` maps. Do not change them."""
        return self.evaluate(self.unmapped(self.ref(tensor), what), what)

    def ask(self, tensor: Tensor, question: Callable[[Tensor], T]) -> T:
        return self.answer(self.ref(tensor), question)

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether Python may read a tensor at no loss. If not, prefer a form without values."""
        changes = self.replayable and self.flags[self.read(self.ref(tensor))] & EXTERNAL
        return not changes and self.has_value(tensor)

    def assume(self, condition: Tensor) -> bool:
        """Whether all entries are true, for a branch that nearly always goes one way.

        Unlike another read it allows a replay, which checks afterwards that it went the same way.
        """
        value = self.unmapped(self.ref(condition), READING)
        self.check_readable(value, READING)
        verdict: bool = self.values.read(
            value, lambda x: x.is_meta or bool(x.all() if x.ndim else x)
        )
        if self.replayable and self.flags[value] & EXTERNAL:
            self.replay.assumed.append((value, verdict))
        return verdict

    def require(self, condition: Tensor, error: Exception) -> None:
        if not self.has_value(condition):
            self.checks.append((self.value_of(condition), error))
        elif not self.assume(condition):
            raise error


def _only_tensor(args: Sequence[object]) -> Tensor:
    return next(x for x in _torch.tree_flatten(args)[0] if isinstance(x, Tensor))


def index_lowerings() -> None:
    _numbers.update({id(op): lowering.numbers for op, lowering in LOWERINGS.items()})
