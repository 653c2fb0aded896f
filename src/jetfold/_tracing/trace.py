"""The recorder: the tape of one outermost call, and the transforms that are open on it."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._errors import BatchedValueError, FallbackWarning, unsupported, user_line
from jetfold._graph import NOMINAL
from jetfold._lowerings.registry import LOWERINGS
from jetfold._tracing import tape
from jetfold._tracing.fallback import Fallback, fallback
from jetfold._tracing.placeholder import Placeholder, escaped, placeholder
from jetfold._tracing.signature import Application, Signature, Slot, lowered
from jetfold._tracing.tape import NUMBERS, Entry, Input, Job, Meta, Staged, Step
from jetfold._tracing.values import Values
from jetfold._tracing.views import Ref, WriteBack, overlaps
from jetfold._transforms.staged import MAPPED

AUTOGRAD = 1
"""The bit of PyTorch's own autograd, which is a reverse level around all of ours."""
EXTERNAL = 2
"""The bit of values that depend on a tensor from outside, which may differ in the next call."""

_signatures: dict[tuple[Any, ...], Signature | None] = {}
_DETACH = torch.ops.aten.detach.default


@dataclass
class Level:
    """An open transform. Values that depend on its sources carry its bit."""

    kind: Literal["reverse", "forward", "map"]
    bit: int
    size: int = 0
    randomness: str = "error"
    at_run_time: bool = False
    """The size is not part of the tape."""
    sources: list[int] = field(default_factory=list)


class Trace:
    def __init__(self, run: Callable[[Job], list[Tensor]], once: str | None = None) -> None:
        """`once` names the caller if the tape will be replayed without tracing again."""
        self.once = once
        self.entries: list[Entry] = []
        self.flags: list[int] = []
        self.tensors: dict[int, Tensor] = {}
        self.numbers: dict[int, float] = {}
        self.lines: list[str] | None = None
        self.captured: dict[int, tuple[Ref, Tensor]] = {}
        self.mutated: dict[Ref, Tensor] = {}
        self.issued: list[weakref.ref[Placeholder]] = []
        self.issued_sparse: list[weakref.ref[Any]] = []
        self.sparse_inputs: dict[tuple[int, bool], Any] = {}
        self.checks: list[tuple[int, Exception]] = []
        self.draws: list[tuple[int, Callable[[], Tensor]]] = []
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
        self.differentiable = torch.is_grad_enabled()
        self.inference = torch.is_inference_mode_enabled()
        self.values = Values(self, run)

    def release(self) -> None:
        """Drop the user's tensors now, and not when the cycles through this trace are collected."""
        for held in (self.tensors, self.captured, self.mutated, self.values.computed):
            held.clear()
        self.entries, self.issued, self.draws = [], [], []
        self.sparse_inputs = {}
        del self.values

    # The tape

    def record(self, step: Step, operands: tuple[int, ...], flags: int) -> int:
        """Append an entry, and give the number of its first value."""
        first = len(self.flags)
        self.entries.append((step, operands))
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

    def result(self, value: int, meta: Meta) -> Placeholder:
        """A new tensor that holds a value, in the current grad mode."""
        return placeholder(
            Ref(self, value if torch.is_grad_enabled() else self.untracked(value), meta)
        )

    def input(self, tensor: Tensor, flags: int = EXTERNAL, sample: Meta | None = None) -> Ref:
        """Make a real tensor an input. With `sample`, the outermost `vmap` maps it."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise unsupported(f"a {tensor.layout} tensor here", "Convert it to a dense tensor.")
        if tensor.requires_grad and self.differentiable:
            flags |= AUTOGRAD
        meta = sample or tape.meta_of(tensor)
        value = self.record(Input(meta, sample is not None), (), flags)
        self.tensors[value] = tensor
        return Ref(self, value, meta)

    def argument(self, tensor: Tensor) -> Tensor:
        """A placeholder for a real tensor, to which writes go through."""
        return placeholder(self.ref(tensor))

    # Reading and writing

    def ref(self, tensor: Tensor) -> Ref:
        if type(tensor) is Placeholder:
            if tensor.ref.trace is not self:
                raise escaped()
            return tensor.ref
        if self.mutated:
            self.flush_aliases(tensor)
        found = self.captured.get(id(tensor))
        if found is not None and not (found[0].version == 0 and self._rewritten(found[0], tensor)):
            return found[0]
        with _torch.Unobserved():
            # Memory that NumPy shares can change behind our back, so each use reads it afresh.
            shared = not (self.once or tensor.requires_grad) and _is_foreign(tensor)
            if shared:
                with _torch.Suspended():
                    copy = tensor.clone()
            ref = self.input(copy if shared else tensor)
        ref.levels = 0
        self.captured[id(tensor)] = (ref, tensor)
        return ref

    def _rewritten(self, ref: Ref, tensor: Tensor) -> bool:
        snapshot = self.tensors.get(ref.value, tensor)
        if snapshot is tensor:
            return False
        with _torch.Suspended():
            return not torch.equal(snapshot, tensor)

    def flush_aliases(self, tensor: Tensor, itself: bool = False) -> None:
        """Before a real tensor is read, carry out the pending writes to memory that it shares."""
        with _torch.Unobserved():
            storage = _torch.storage_id(tensor)
            pending = [
                (ref, target)
                for ref, target in self.mutated.items()
                if (itself or target is not tensor) and _torch.storage_id(target) == storage
            ]
        for ref, target in pending:
            if self.once or self.flags[ref.value] & (self.reverse | self.forward | self.mapping):
                what = "reading a tensor that shares memory with one changed inside the transform"
                raise unsupported(what, "Take the view inside the function, or clone the tensor.")
            new = self.values.of(ref.value)
            self.snapshot(target)
            with _torch.Suspended():
                target.copy_(new)
            del self.mutated[ref]

    def snapshot(self, tensor: Tensor) -> None:
        """Real memory is about to change: the uses recorded so far keep its present values."""
        with _torch.Suspended(), _torch.ordinary_dispatch():
            storage = _torch.storage_id(tensor)
            for value, old in self.tensors.items():
                if _torch.storage_id(old) == storage:
                    with torch.set_grad_enabled(self.differentiable):
                        self.tensors[value] = old.clone()
                    self.values.forget_aliases(storage)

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
                    flags = self._passed(step, parent.value) | self.flags_of(link.place)
                    value = self.record(step, (parent.value, *link.place), flags)
                    link.value = value + index if tracked else self.untracked(value + index)
                link.seen, link.version = parent.value, root.version
        return ref.value

    def _passed(self, view: Signature, value: int) -> int:
        flags = self.flags[value]
        return flags & ~(self.reverse | self.forward) if view.detaches else flags

    def value_of(self, tensor: Tensor) -> int:
        value = self.read(self.ref(tensor))
        if self.flags[value] & self.closed:
            raise escaped()
        return value

    def write(self, tensor: Tensor, value: int) -> None:
        """Make a tensor, and all that shares its memory, hold a value of its own type."""
        ref = self.ref(tensor)
        root, old = ref.root or ref, self.read(ref)
        if self.flags[value] & self.mapping & ~root.levels:
            raise RuntimeError(
                "vmap: cannot write a mapped value in place into a tensor that is not mapped "
                f"(at {user_line()}). Use an out-of-place operation, or create the tensor inside."
            )
        if any(
            step == 0 and size > 1
            for size, step in zip(ref.meta.shape, ref.meta.strides, strict=True)
        ):
            raise RuntimeError(
                "more than one element of the written-to tensor refers to a single memory "
                "location. Please clone() the tensor before performing the operation."
            )
        real = None
        if root.version == 0 or root not in self.mutated:
            real = (
                next((t for r, t in self.captured.values() if r is root), None)
                if root.value in self.tensors or root.version
                else None
            )
        if real is not None:
            if real.is_leaf and self.requires_grad(ref) and torch.is_grad_enabled():
                raise RuntimeError(
                    "a leaf Variable that requires grad is being used in an in-place operation."
                )
            self.mutated[root] = real
            self._release_aliases(real)
        if not torch.is_grad_enabled() and self.flags[old] & self.reverse:
            value = self.record(tape.Relabel(True), (value, old), self.flags_of((value, old)))
        root.version += 1
        while ref.root is not None:
            parent, step, index, _ = ref.origin
            ref.value, ref.version = value, root.version
            operands = (parent.value, value, *ref.place)
            flags = self.flags[parent.value] | self._passed(step, value)
            value = ref.seen = self.record(WriteBack(step, index, _line_for(step)), operands, flags)
            ref = parent
        ref.value = value

    def _release_aliases(self, real: Tensor) -> None:
        """Other tensors on the same memory are read afresh, after the write has been flushed."""
        with _torch.Unobserved():
            storage = _torch.storage_id(real)
            for key, (ref, other) in list(self.captured.items()):
                if (
                    other is not real
                    and ref not in self.mutated
                    and _torch.storage_id(other) == storage
                ):
                    del self.captured[key]

    def requires_grad(self, ref: Ref) -> bool:
        inexact = ref.meta.dtype.is_floating_point or ref.meta.dtype.is_complex
        return inexact and bool(self.flags[self.read(ref)] & self.reverse)

    def varies(self, tensor: Tensor) -> bool:
        """Whether an open derivative depends on a tensor."""
        return bool(self.flags[self.value_of(tensor)] & (self.reverse | self.forward))

    def set_requires_grad(self, ref: Ref, flag: bool) -> None:
        value = self.read(ref)
        if flag and not (ref.meta.dtype.is_floating_point or ref.meta.dtype.is_complex):
            raise RuntimeError("only Tensors of floating point dtype can require gradients")
        if flag and not self.flags[value] & self.reverse:
            ref.value = self.record(tape.ALIAS, (value,), self.flags[value] | AUTOGRAD)
        elif not flag and self.flags[value] & self.reverse:
            ref.value = self.record(tape.NO_GRAD, (value,), self.flags[value] & ~self.reverse)

    # Operations

    def apply(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], fall: bool = False
    ) -> Any:
        """Record an operation by its lowering, or with `fall` by the fallback.

        This runs for every operation of every call, so it avoids what work it can.
        """
        lowering = LOWERINGS.get(op)
        numbers = lowering.numbers if lowering is not None and not fall else ()
        key: list[Any] = [op, fall, torch.get_default_dtype()]
        operands: list[int] = []
        for position, arg in enumerate(args):
            kind = type(arg)
            if kind is Placeholder and (ref := arg.ref).trace is self:
                operands.append(ref.value if ref.root is None else self.read(ref))
                key.append(ref.meta)
            elif position in numbers and kind in NUMBERS and arg == arg != 0:
                operands.append(self.record(NUMBERS[kind], (), 0))
                self.numbers[operands[-1]] = arg
                key.append(kind)
            else:
                key.append(self._encode(arg, operands))
        for name, arg in kwargs.items():
            key += (name, self._encode(arg, operands))

        signature = _signatures.get(hashable := tuple(key), False)
        if signature is False:
            signature = self._learn(hashable, op, args, kwargs, numbers, fall)
        if signature is None:
            return NotImplemented
        assert isinstance(signature, Signature)

        flags, known = 0, self.flags
        for value in operands:
            flags |= known[value]
        if flags & self.closed:
            raise escaped()
        step: Step = signature
        if fall:
            step = self._announce(signature, flags)
        elif op is _DETACH:
            flags &= ~(self.reverse | self.forward)
        first = self.record(step, tuple(operands), flags)

        tracked, results = torch.is_grad_enabled(), []
        for index, meta in enumerate(signature.metas):
            ref = Ref(self, first + index if tracked else self.untracked(first + index), meta)
            if signature.view:
                parent = (
                    next(x for x in _torch.tree_flatten(args)[0] if isinstance(x, Tensor))
                    if not isinstance(args[0], Tensor)
                    else args[0]
                )
                ref.view_of(self.ref(parent), signature, index, operands[0], tracked)
            results.append(placeholder(ref))
        return results[0] if signature.single else signature.pack(results)

    def _encode(self, arg: Any, operands: list[int]) -> Any:
        """An argument's part of a signature's key. It tells 1, 1.0 and True apart, and -0.0 from 0.0."""
        if isinstance(arg, Tensor):
            ref = self.ref(arg)
            operands.append(self.read(ref))
            return ref.meta
        if isinstance(arg, list | tuple):
            return tuple([x if type(x) is int else self._encode(x, operands) for x in arg])
        return (type(arg), repr(arg) if isinstance(arg, float | complex) else arg)

    def _learn(
        self, key: Any, op: Any, args: Any, kwargs: Any, numbers: tuple[int, ...], fall: bool
    ) -> Signature | None:
        application = self.application(op, args, kwargs, numbers)
        with _torch.Suspended():
            if fall:
                signature: Signature | None = fallback(application)
            else:
                signature = lowered(application, LOWERINGS[op].function if op in LOWERINGS else op)
        if len(_signatures) > tape.MEMO_SIZE:
            _signatures.clear()
        _signatures[key] = signature
        return signature

    def application(
        self, op: Any, args: Any, kwargs: Any, numbers: tuple[int, ...] = ()
    ) -> Application:
        operands: list[Any] = []

        def template(arg: Any, position: int = -1) -> Any:
            if isinstance(arg, list | tuple):
                return tuple(template(item) for item in arg)
            if isinstance(arg, Tensor):
                operands.append(self.ref(arg).meta)
            elif position in numbers and type(arg) in NUMBERS and arg == arg != 0:
                operands.append(arg)
            else:
                return arg
            return Slot(len(operands) - 1)

        positional = tuple(template(arg, position) for position, arg in enumerate(args))
        return Application(op, positional, {k: template(v) for k, v in kwargs.items()}, operands)

    def _announce(self, signature: Signature, flags: int) -> Step:
        op, line = signature.application.op, user_line()
        if flags & (self.reverse | self.forward | self.mapping):
            self.fallbacks.append(str(op))
            file, _, number = line.rpartition(":")
            message = (
                f"jetfold has no rule for {op} (at {line}), so it uses PyTorch's reverse formula "
                "and a loop over samples. That is slow, and no more right than the formula."
            )
            warnings.warn_explicit(
                message, FallbackWarning, file, int(number) if file else 0, registry=_warned
            )
        return Fallback(signature, line, signature.count)

    # Values

    def has_value(self, tensor: Tensor) -> bool:
        flags = self.flags[self.read(self.ref(tensor))]
        return not flags & (self.mapping | self.closed | (EXTERNAL if self.once else 0))

    def value(self, tensor: Tensor, what: str = "reading a tensor's value") -> Tensor:
        """The real values of a tensor that no `vmap` maps. Do not change them."""
        value = self.value_of(tensor)
        if self.flags[value] & self.mapping:
            raise BatchedValueError(
                f"vmap does not support {what} (at {user_line()}), because that differs from "
                "sample to sample. Use torch.where or a mask of fixed size instead."
            )
        return self.evaluate(value, what)

    def evaluate(self, value: int, what: str) -> Tensor:
        if self.once and self.flags[value] & EXTERNAL:
            remedy = f"Use torch.where, or move this line out of {self.once}."
            raise unsupported(f"{what} under {self.once}, which traces only once", remedy)
        return self.values.of(value)

    def require(self, condition: Tensor, error: Exception) -> None:
        if not self.has_value(condition):
            self.checks.append((self.value_of(condition), error))
            return
        value = self.value(condition)
        with _torch.Suspended():
            if not value.is_meta and not value.all():
                raise error

    # Levels

    def open(self, kind: Literal["reverse", "forward", "map"], **options: Any) -> Level:
        level = Level(kind, self.next_bit, **options)
        self.next_bit <<= 1
        self.levels.append(level)
        self._toggle(level)
        return level

    def close(self, level: Level) -> None:
        assert self.levels.pop() is level
        self._toggle(level)
        if level.kind == "map":
            self.closed |= level.bit

    def _toggle(self, level: Level) -> None:
        mask = "mapping" if level.kind == "map" else level.kind
        setattr(self, mask, getattr(self, mask) ^ level.bit)

    @property
    def maps(self) -> list[Level]:
        return [level for level in self.levels if level.kind == "map"]

    def sample(self, level: Level, stacked: Tensor, flags: int = EXTERNAL) -> Placeholder:
        """One sample along the first axis."""
        with _torch.Unobserved():
            whole = stacked.ref.meta if type(stacked) is Placeholder else tape.meta_of(stacked)
            meta = tape.dense(whole.type.with_shape(whole.shape[1:]), whole.strides[1:])
            if level.at_run_time:
                ref = self.input(stacked, flags | level.bit, meta)
            else:
                value = self.value_of(stacked)
                ref = Ref(
                    self, self.record(tape.SAMPLE, (value,), self.flags[value] | level.bit), meta
                )
        level.sources.append(ref.value)
        return placeholder(ref)

    def stack(self, level: Level, values: Sequence[int]) -> list[int]:
        """Some values for all of a level's samples, along a new first axis."""
        if not values:
            return []
        outermost = level is self.maps[0] and not level.at_run_time
        params = (("size", NOMINAL if level.at_run_time else level.size), ("tiled", outermost))
        step = Staged(MAPPED, len(values), len(level.sources), len(values), params)
        first = self.record(step, (*values, *level.sources), 0)
        self.flags[first:] = [self.flags[value] & ~level.bit for value in values]
        return list(range(first, first + len(values)))


_warned: dict[Any, Any] = {}


def _is_foreign(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.untyped_storage().resizable()


def _line_for(view: Signature) -> str:
    """Only an unusual view can refuse a write, so only that pays for finding the line."""
    return user_line() if any(map(overlaps, view.metas)) else ""
