"""What each tensor of a trace holds now, and how Python comes to see it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch import Tensor

from jetfold._errors import BatchedValueError, unsupported, user_line
from jetfold._tracing import tape
from jetfold._tracing.recording import Recording
from jetfold._tracing.signature import Signature
from jetfold._tracing.tape import AUTOGRAD, EXTERNAL, Input, Job, Meta
from jetfold._tracing.values import Values

READING = "reading a tensor's value"
T = TypeVar("T")


class Ref:
    """What a tensor currently holds. A view also knows its parent, and how to derive itself.

    Every write counts in the root's `version`, so a view can tell that it may be stale.
    """

    __slots__ = ("levels", "meta", "origin", "place", "root", "seen", "trace", "value", "version")

    def __init__(self, trace: References, value: int, meta: Meta) -> None:
        self.trace, self.value, self.meta = trace, value, meta
        self.levels = trace.mapping
        self.root: Ref | None = None
        self.version = 0

    def view_of(self, parent: Ref, step: Signature, index: int, seen: int, tracked: bool) -> None:
        self.root = parent.root or parent
        self.version, self.seen = self.root.version, seen
        self.origin = (parent, step, index, tracked)
        self.place: tuple[int, ...] = ()
        """The step's other operands: the value of an index that is known only at run time."""


class Loan(Protocol):
    """A traced tensor's memory, while NumPy holds it."""

    def reclaim(self) -> bool: ...

    def refresh(self, root: Ref) -> None: ...


def escaped() -> RuntimeError:
    return RuntimeError(
        f"a tensor from inside a jetfold transform was used outside it (at {user_line()}): after "
        "the vmap that mapped it, in another thread, or in a hook or backward rule that found it "
        "in a global. Return it from the function, or save it on ctx."
    )


class References(Recording):
    def __init__(
        self, run: Callable[[Job], list[Tensor]], exported: bool = False, replayable: bool = False
    ) -> None:
        super().__init__(run, exported, replayable)
        self.loans: list[Loan] = []
        """The values that NumPy holds, and may write to."""
        self.issued: list[weakref.ref[Any]] = []
        self.requiring: set[Ref] = set()
        """While a custom Function's `forward` is traced, the arguments that require gradients."""
        self.values = Values(self)

    def new_input(self, tensor: Tensor, flags: int = EXTERNAL, sample: Meta | None = None) -> Ref:
        if tensor.requires_grad and self.differentiable:
            flags |= AUTOGRAD
        meta = sample or tape.meta_of(tensor)
        value = self.record(Input(meta, sample is not None), (), flags)
        self.tensors[value] = tensor
        return Ref(self, value, meta)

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

    def current(self, ref: Ref) -> int:
        """As `read`, for a use by the function, which must also see what NumPy has written."""
        if self.loans:
            self.reclaim()
        value = self.read(ref)
        if self.flags[value] & self.closed:
            raise escaped()
        return value

    def requires_grad(self, ref: Ref) -> bool:
        inexact = ref.meta.dtype.is_floating_point or ref.meta.dtype.is_complex
        return inexact and (
            bool(self.flags[self.read(ref)] & self.reverse) or ref in self.requiring
        )

    def set_requires_grad(self, ref: Ref, flag: bool) -> None:
        value = self.read(ref)
        if flag and not (ref.meta.dtype.is_floating_point or ref.meta.dtype.is_complex):
            raise RuntimeError("only Tensors of floating point dtype can require gradients")
        if flag and not self.flags[value] & self.reverse:
            ref.value = self.record(tape.ALIAS, (value,), self.flags[value] | self.autograd)
        elif not flag and self.flags[value] & self.reverse:
            ref.value = self.record(tape.NO_GRAD, (value,), self.flags[value] & ~self.reverse)

    # Real values

    def is_readable(self, ref: Ref) -> bool:
        flags = self.flags[self.read(ref)]
        return not flags & (self.mapping | self.closed | EXTERNAL * self.exported)

    def unmapped(self, ref: Ref, what: str) -> int:
        value = self.current(ref)
        if self.flags[value] & self.mapping:
            raise BatchedValueError(
                f"vmap does not support {what} (at {user_line()}), because that differs from "
                "sample to sample. Use tensor operations instead: torch.where, torch.stack, or a "
                "mask of fixed size."
            )
        return value

    def answer(self, ref: Ref, question: Callable[[Tensor], T]) -> T:
        """What a function, which is not recorded, gives for a tensor's real values."""
        value = self.unmapped(ref, READING)
        self.check_readable(value, READING)
        self._note_read(value)
        result: T = self.values.read(value, question)
        return result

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
