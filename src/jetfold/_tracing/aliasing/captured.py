"""Tensors from outside the transform: each becomes an input, and writes to it are held back."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._tracing.references import Ref, References
from jetfold._tracing.signature import check_plain


def is_shared(tensor: Tensor) -> bool:
    """Whether others, such as NumPy, may change a tensor's memory without PyTorch's knowledge."""
    return tensor.layout is torch.strided and not tensor.untyped_storage().resizable()


def same_bits(a: Tensor, b: Tensor) -> bool:
    """`torch.equal`, except that a NaN equals itself."""
    return torch.equal(a, b) or (
        a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())
    )


def without_subclass(tensor: Tensor) -> Tensor:
    """A subclass has seen the user's calls. It must not see the program's kernels too."""
    if type(tensor) in (Tensor, nn.Parameter) or _torch.intercepts_kernels(tensor):
        return tensor
    with _torch.Suspended(), _torch.Unobserved(), _torch.ordinary_dispatch(), torch.enable_grad():
        return Tensor.as_subclass(tensor, Tensor)


def admitted(tensor: Tensor) -> Tensor:
    """A tensor as a program's input."""
    check_plain(tensor)
    if _torch.is_dual(tensor):
        raise unsupported("a dual tensor of torch.autograd.forward_ad", "Use jetfold.jvp.")
    return without_subclass(tensor)


class Fence(NamedTuple):
    """A branch or a loop's body is being recorded once, however often it is to run."""

    what: str
    first: int
    """Its first value. It must not change a tensor that holds an earlier one."""
    draws: bool
    """Whether it may draw random numbers or call other ranks, as it would while it is recorded."""

    def refuse_effect(self, effect: str) -> None:
        if not self.draws:
            raise unsupported(
                f"{effect} in {self.what}", "Do that outside, and pass the result in."
            )


class Outside:
    def __init__(self, trace: References) -> None:
        self.trace = trace
        self.fence: Fence | None = None
        self.captured: dict[int, tuple[Ref, Tensor]] = {}
        """By the tensor's `id`."""
        self.originals: dict[Ref, Tensor] = {}
        self.mutated: dict[Ref, Tensor] = {}
        """The tensors that are to receive a value when the program has run."""

    def ref(self, tensor: Tensor) -> Ref:
        if self.mutated:
            self.flush(tensor)
        found = self.captured.get(id(tensor))
        if found is not None and not (found[0].version == 0 and self._rewritten(found[0], tensor)):
            return found[0]
        if found is not None:
            self.trace.unrepeatable("NumPy writes to a tensor's memory")
        with _torch.Unobserved():
            if not (self.trace.exported or tensor.requires_grad) and is_shared(tensor):
                with _torch.Suspended():
                    copy = tensor.clone()
                ref = self.trace.new_input(admitted(copy))
            else:
                ref = self.trace.new_input(admitted(tensor))
        ref.levels = 0
        self.trace.replay.origins[ref.value] = tensor
        self.captured[id(tensor)], self.originals[ref] = (ref, tensor), tensor
        return ref

    def _rewritten(self, ref: Ref, tensor: Tensor) -> bool:
        snapshot = self.trace.tensors.get(ref.value, tensor)
        if snapshot is tensor:
            return False
        with _torch.Suspended(), _torch.Unobserved():
            return not tensor.is_meta and not same_bits(snapshot, tensor)

    def written(self, root: Ref) -> None:
        """Note a new value. Other tensors on the same memory will be read afresh."""
        real = self.originals.get(root)
        if real is None:
            return
        with _torch.Unobserved():
            if root not in self.mutated:
                self.mutated[root] = real
                storage = _torch.storage_id(real)
                for key, (ref, other) in list(self.captured.items()):
                    if ref not in self.mutated and _torch.storage_id(other) == storage:
                        del self.captured[key]
            watched = is_shared(real)
        if watched and self._is_settled(root):
            self.forget(real)

    def _is_settled(self, ref: Ref) -> bool:
        """Whether a write can be carried out now, with no loss."""
        trace = self.trace
        return not (
            trace.exported
            or trace.flags[ref.value] & (trace.reverse | trace.forward | trace.mapping)
        )

    def flush(self, tensor: Tensor, itself: bool = False) -> None:
        """Before a real tensor is read, carry out the pending writes to memory that it shares."""
        with _torch.Unobserved():
            storage = _torch.storage_id(tensor)
            pending = [
                (ref, target)
                for ref, target in self.mutated.items()
                if (itself or target is not tensor) and _torch.storage_id(target) == storage
            ]
        for ref, target in pending:
            if not self._is_settled(ref):
                what = "reading a tensor that shares memory with one changed inside the transform"
                raise unsupported(what, "Take the view inside the function, or clone the tensor.")
            new = self.trace.values.of(ref.value)
            self.snapshot(target)
            with _torch.Suspended():
                target.copy_(new)
            _torch.count_write(target)
            del self.mutated[ref]

    def forget(self, tensor: Tensor) -> None:
        """Bring a tensor up to date, and read it afresh when it is next used."""
        self.flush(tensor, itself=True)
        self.captured.pop(id(tensor), None)

    def snapshot(self, tensor: Tensor, tracked: bool = True) -> None:
        """Real memory is about to change: the uses recorded so far keep its present values."""
        trace = self.trace
        trace.unrepeatable("it reads or writes the memory of a tensor from outside directly")
        with _torch.Suspended(), _torch.Unobserved(), _torch.ordinary_dispatch():
            storage = _torch.storage_id(tensor)
            for value, old in trace.tensors.items():
                if _torch.storage_id(old) == storage:
                    with torch.set_grad_enabled(tracked and trace.differentiable):
                        trace.tensors[value] = old.clone()
                    trace.values.forget_aliases(storage)

    def resize(
        self, tensor: Tensor, shape: tuple[int, ...], memory_format: torch.memory_format
    ) -> None:
        """`tensor.resize_(shape)`, at once."""
        self.forget(tensor)
        self.snapshot(tensor)
        self.originals = {ref: x for ref, x in self.originals.items() if x is not tensor}
        with _torch.Suspended(), _torch.Unobserved(), _torch.ordinary_dispatch():
            tensor.resize_(shape, memory_format=memory_format)

    def replace_data(self, tensor: Tensor, value: Tensor) -> None:
        """`tensor.data = value`, at once. Earlier views of the tensor keep the old memory."""
        self.forget(tensor)
        self.snapshot(tensor, tracked=tensor.size() == value.size())
        self.originals = {ref: x for ref, x in self.originals.items() if x is not tensor}
        with _torch.Suspended(), _torch.Unobserved(), _torch.ordinary_dispatch():
            tensor.data = value.clone()
