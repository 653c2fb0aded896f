"""The recorder: the tape of one outermost call, and the transforms that are open on it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import BatchedValueError, unsupported, user_line
from jetfold._lowerings.registry import LOWERINGS
from jetfold._tracing import signature_cache, tape
from jetfold._tracing.aliasing.captured import Outside
from jetfold._tracing.aliasing.views import Ref
from jetfold._tracing.intercept.fallback import announce, fallback
from jetfold._tracing.placeholder import Placeholder, escaped, placeholder, stand_in
from jetfold._tracing.random.chunked_rng import ChunkedDraws
from jetfold._tracing.replayable import Replayable
from jetfold._tracing.signature import Signature, application_of, lowered, with_index
from jetfold._tracing.subclasses import subclass_of, with_subclass
from jetfold._tracing.tape import AUTOGRAD, EXTERNAL, NUMBERS, Entry, Input, Job, Meta, Step
from jetfold._tracing.values import Values

_signatures = signature_cache.known
_numbers: dict[int, tuple[int, ...]] = {}
"""The `numbers` of each lowering, by its operation's `id`: an operation is slow to hash."""
_READING = "reading a tensor's value"


@dataclass
class Level:
    """An open transform. Values that depend on its sources carry its bit."""

    kind: Literal["reverse", "forward", "map"]
    bit: int
    size: int = 0
    randomness: str = "error"
    at_run_time: bool = False
    """The size is not part of the tape."""
    lasting: bool = False
    """The derivative is taken after the trace has ended, as an outermost `vjp`'s is."""
    draws: ChunkedDraws | None = None
    sources: list[int] = field(default_factory=list)


class Trace:
    def __init__(
        self, run: Callable[[Job], list[Tensor]], exported: bool = False, replayable: bool = False
    ) -> None:
        """An `exported` tape will run without the function whatever happens, so it has no values.

        A `replayable` one may, if what `replay` has noted allows it.
        """
        self.run, self.exported, self.replayable = run, exported, replayable
        self.entries: list[Entry] = []
        self.flags: list[int] = []
        self.tensors: dict[int, Tensor] = {}
        self.numbers: dict[int, float] = {}
        self.lines: list[str] | None = None
        self.loans: list[Any] = []
        """The values that NumPy holds, and may write to."""
        self.issued: list[weakref.ref[Placeholder]] = []
        self.issued_sparse: list[weakref.ref[Any]] = []
        self.sparse_inputs: dict[tuple[int, bool], Any] = {}
        self.checks: list[tuple[int, Exception]] = []
        self.replay = Replayable()
        self.fallbacks: list[str] = []
        self.levels: list[Level] = []
        self.sweeps = 0
        """How many Jacobians are open."""
        self.directions: list[str] = []
        """The `randomness` of each open `jacfwd`."""
        self.size: int | None = None
        self.chunk: int | None = None
        self.reverse, self.forward, self.mapping, self.closed = AUTOGRAD, 0, 0, 0
        self.next_bit = 4
        self.linear = 0
        """The bit of values that Python must not read, because a rule must be linear in them."""
        self.requiring: set[Ref] = set()
        """While a custom Function's `forward` is traced, the arguments that require gradients."""
        self.differentiable = torch.is_grad_enabled()
        self.inference = torch.is_inference_mode_enabled()
        self.values, self.outside = Values(self), Outside(self)

    def release(self) -> None:
        """Drop the user's tensors now, and not when the cycles through this trace are collected."""
        self.tensors.clear()
        self.entries, self.issued, self.loans = [], [], []
        self.replay = Replayable()
        self.sparse_inputs = {}
        del self.values, self.outside

    def unrepeatable(self, cause: str) -> None:
        """The function did something that its tape will not do again, so `jit` must not replay."""
        if self.replayable and self.replay.obstacle is None:
            self.replay.obstacle = f"{cause} (at {user_line()})"

    # The tape

    def record(self, step: Step, operands: tuple[int, ...], flags: int) -> int:
        """Append an entry, and give the number of its first value."""
        first = len(self.flags)
        self.entries.append((step, operands))
        if step.count == 1:
            self.flags.append(flags)
        else:
            self.flags += [flags] * step.count
        if self.lines is not None:
            self.lines.append(user_line())
        return first

    def flags_of(self, values: Sequence[int]) -> int:
        flags = 0
        for value in values:
            flags |= self.flags[value]
        return flags

    def untracked(self, value: int) -> int:
        """A value as a step made under `no_grad` or `inference_mode` gives it."""
        flags = self.flags[value]
        if torch.is_inference_mode_enabled() and not self.inference:
            return self.record(tape.DETACH, (value,), flags & ~(self.reverse | self.forward))
        if flags & self.reverse:
            return self.record(tape.NO_GRAD, (value,), flags & ~self.reverse)
        return value

    def without_tangents(self, first: int, count: int = 1) -> int:
        """Copies of some values in a row, as a step made while forward mode is off gives them."""
        values = range(first, first + count)
        detached = [self.record(tape.DETACH, (value,), self.flags[value]) for value in values]
        for constant, value in zip(detached, values, strict=True):
            # Such a write has the tangent of its new value, and the cotangent goes to the old one.
            flags = self.flags[value] & ~self.forward
            self.record(tape.UntrackedWrite(True), (constant, value), flags)
        return len(self.flags) - count

    def result(self, value: int, meta: Meta) -> Placeholder:
        """A new tensor that holds a value, in the current grad mode."""
        if self.flags[value] & self.forward and not _torch.tangents_are_on():
            value = self.without_tangents(value)
        return placeholder(
            Ref(self, value if torch.is_grad_enabled() else self.untracked(value), meta)
        )

    def input(self, tensor: Tensor, flags: int = EXTERNAL, sample: Meta | None = None) -> Ref:
        """Make a real tensor an input. With `sample`, the outermost `vmap` maps it."""
        tensor = self.outside.admit(tensor)
        if tensor.requires_grad and self.differentiable:
            flags |= AUTOGRAD
        meta = sample or tape.meta_of(tensor)
        value = self.record(Input(meta, sample is not None), (), flags)
        self.tensors[value] = tensor
        return Ref(self, value, meta)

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

    def read(self, ref: Ref) -> int:
        """The value that a tensor holds now."""
        root = ref.root
        if root is not None and root.version != ref.version:
            stale, link = [], ref
            while link.root is not None and link.version != root.version:
                stale.append(link)
                link = link.origin[0]
            for link in reversed(stale):
                parent, step, index, tracked = link.origin
                if link.seen != parent.value:
                    flags = self.passed(step, parent.value) | self.flags_of(link.place)
                    value = self.record(step, (parent.value, *link.place), flags)
                    link.value = value + index if tracked else self.untracked(value + index)
                link.seen, link.version = parent.value, root.version
        return ref.value

    def passed(self, view: Signature, value: int) -> int:
        """The flags of a view of a value."""
        flags = self.flags[value]
        return flags & ~(self.reverse | self.forward) if view.detaches else flags

    def reclaim(self) -> None:
        """Take over what NumPy has written."""
        loans, self.loans = self.loans, []
        self.loans = [loan for loan in loans if loan.reclaim()]

    def value_of(self, tensor: Tensor) -> int:
        if self.loans:
            self.reclaim()
        value = self.read(self.ref(tensor))
        if self.flags[value] & self.closed:
            raise escaped()
        return value

    def requires_grad(self, ref: Ref) -> bool:
        inexact = ref.meta.dtype.is_floating_point or ref.meta.dtype.is_complex
        return inexact and (
            bool(self.flags[self.read(ref)] & self.reverse) or ref in self.requiring
        )

    def varies(self, tensor: Tensor) -> bool:
        """Whether an open derivative depends on a tensor."""
        return bool(self.flags[self.value_of(tensor)] & (self.reverse | self.forward))

    def set_requires_grad(self, ref: Ref, flag: bool) -> None:
        value = self.read(ref)
        if flag and not (ref.meta.dtype.is_floating_point or ref.meta.dtype.is_complex):
            raise RuntimeError("only Tensors of floating point dtype can require gradients")
        if flag and not self.flags[value] & self.reverse:
            ref.value = self.record(tape.ALIAS, (value,), self.flags[value] | self.autograd)
        elif not flag and self.flags[value] & self.reverse:
            ref.value = self.record(tape.NO_GRAD, (value,), self.flags[value] & ~self.reverse)

    # Operations

    def apply(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], fall: bool = False
    ) -> Any:
        """Record an operation by its lowering, or with `fall` by the fallback.

        This runs for every operation of every call, so it avoids what work it can.
        """
        numbers = () if fall else _numbers.get(id(op), ())
        key: list[Any] = [id(op), fall, torch.get_default_dtype()]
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

    def _encode(self, arg: Any, operands: list[int]) -> Any:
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
        self, key: Any, op: Any, args: Any, kwargs: Any, numbers: tuple[int, ...], fall: bool
    ) -> Signature | None:
        application = application_of(self, op, args, kwargs, numbers)

        def trial() -> Signature | None:
            if fall:
                return fallback(application)
            return lowered(application, LOWERINGS[op].function if op in LOWERINGS else op)

        with _torch.Suspended():
            return signature_cache.learn(key, application, fall, trial, len(self.entries))

    # Values

    def has_value(self, tensor: Tensor) -> bool:
        flags = self.flags[self.read(self.ref(tensor))]
        return not flags & (self.mapping | self.closed | EXTERNAL * self.exported)

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether Python may read a tensor at no loss. If not, prefer a form without values."""
        changes = self.replayable and self.flags[self.read(self.ref(tensor))] & EXTERNAL
        return not changes and self.has_value(tensor)

    def value(self, tensor: Tensor, what: str = _READING) -> Tensor:
        """The real values of a tensor that no `vmap` maps. Do not change them."""
        return self.evaluate(self._unmapped(tensor, what), what)

    def ask(self, tensor: Tensor, question: Callable[[Tensor], Any]) -> Any:
        """What a function, which is not recorded, gives for a tensor's real values."""
        value = self._unmapped(tensor, _READING)
        self.check_readable(value, _READING)
        self._note_read(value)
        return self.values.read(value, question)

    def _unmapped(self, tensor: Tensor, what: str) -> int:
        value = self.value_of(tensor)
        if self.flags[value] & self.mapping:
            raise BatchedValueError(
                f"vmap does not support {what} (at {user_line()}), because that differs from "
                "sample to sample. Use tensor operations instead: torch.where, torch.stack, or a "
                "mask of fixed size."
            )
        return value

    def evaluate(self, value: int, what: str) -> Tensor:
        self.check_readable(value, what)
        self._note_read(value)
        return self.values.of(value)

    def check_readable(self, value: int, what: str) -> None:
        if self.exported and self.flags[value] & EXTERNAL:
            remedy = "Use torch.where, or move this line out of make_fx."
            raise unsupported(f"{what} under make_fx, which traces only once", remedy)
        if self.flags[value] & self.linear:
            what = "forward mode through a backward rule that reads its gradient's values"
            raise unsupported(what, "Give the Function a jvp, or use reverse mode.")

    def _note_read(self, value: int) -> None:
        if self.flags[value] & EXTERNAL:
            self.replay.has_read = True
            self.unrepeatable("it reads a tensor's value")

    def assume(self, condition: Tensor) -> bool:
        """Whether all entries are true, for a branch that nearly always goes one way.

        Unlike another read it allows a replay, which checks afterwards that it went the same way.
        """
        value = self._unmapped(condition, _READING)
        self.check_readable(value, _READING)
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

    # Levels

    def new_bit(self) -> int:
        self.next_bit <<= 1
        return self.next_bit >> 1

    def open(self, kind: Literal["reverse", "forward", "map"], **options: Any) -> Level:
        level = Level(kind, self.new_bit(), **options)
        self.levels.append(level)
        self._toggle(level)
        return level

    def close(self, level: Level) -> None:
        assert self.levels.pop() is level
        self._toggle(level)
        if level.kind == "map":
            self.closed |= level.bit
            if level.draws is not None:
                level.draws.finish()

    def _toggle(self, level: Level) -> None:
        mask = "mapping" if level.kind == "map" else level.kind
        setattr(self, mask, getattr(self, mask) ^ level.bit)

    @property
    def autograd(self) -> int:
        """The bit of PyTorch's autograd: `AUTOGRAD`, or a new one inside a custom `forward`."""
        return self.reverse & -self.reverse

    @property
    def maps(self) -> list[Level]:
        return [level for level in self.levels if level.kind == "map"]


def _only_tensor(args: Sequence[Any]) -> Tensor:
    return next(x for x in _torch.tree_flatten(args)[0] if isinstance(x, Tensor))


def index_lowerings() -> None:
    _numbers.update({id(op): lowering.numbers for op, lowering in LOWERINGS.items()})
