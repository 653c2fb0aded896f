"""The long tail: one operation on PyTorch's own reverse formula, with a loop for batching."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from jetfold._autodiff.opaque import Flags, Function, opaque
from jetfold._errors import FallbackWarning, unsupported, user_line
from jetfold._graph import Node, symbols_in
from jetfold._tracing.recording import Recording
from jetfold._tracing.signature import Application, Signature, metas_of
from jetfold._tracing.tape import Sizes, Step

_warned: dict[Any, Any] = {}


def loop(f: Function, xs: Sequence[Tensor], mapped: Flags) -> list[Tensor]:
    """`vmap`, one sample at a time."""
    size = xs[mapped.index(True)].shape[0]
    rows = [f(*(x[i] if m else x for x, m in zip(xs, mapped, strict=True))) for i in range(size)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


@dataclass(frozen=True)
class Autograd:
    """The engine that differentiates with PyTorch's reverse mode alone."""

    what: str
    line: str

    def vjp(self, f: Function, xs: Sequence[Tensor], cts: Sequence[Tensor]) -> list[Tensor]:
        nested = torch.is_grad_enabled()
        with torch.enable_grad():
            xs = [
                x.clone() if nested and x.requires_grad else x.detach().clone().requires_grad_()
                for x in xs
            ]
            try:
                pairs = [(y, ct) for y, ct in zip(f(*xs), cts, strict=True) if y.requires_grad]
                if not pairs:
                    return [torch.zeros_like(x) for x in xs]
                ys, vectors = zip(*pairs, strict=True)
                results = torch.autograd.grad(
                    ys, xs, vectors, create_graph=nested, retain_graph=True, materialize_grads=True
                )
            except RuntimeError as error:
                if not any(text in str(error) for text in _NO_FORMULA):
                    raise
                remedy = f"Write it with other operations. PyTorch says: {error}"
                raise unsupported(f"this derivative of {self.what}", remedy, self.line) from error
        return [result.to_dense() for result in results]

    def jvp(self, f: Function, xs: Sequence[Tensor], ts: Sequence[Tensor]) -> list[Tensor]:
        """A VJP is linear in its cotangents, and its own VJP is the JVP."""
        with torch.no_grad():
            zeros = [torch.zeros_like(y) for y in f(*xs)]
        return self.vjp(lambda *cts: self.vjp(f, xs, cts), zeros, ts)

    def vmap(self, f: Function, xs: Sequence[Tensor], mapped: Flags) -> list[Tensor]:
        return loop(f, xs, mapped)


_NO_FORMULA = ("not implemented", "no autograd formula", "differentiate twice")


@dataclass(frozen=True)
class Fallback(Step):
    signature: Signature
    line: str
    count: int = field()
    heavy = True

    @property
    def family(self) -> Hashable:
        return self.signature.family, self.line

    @property
    def sizes(self) -> Sizes:
        return self.signature.sizes

    def resized(self, sizes: Iterator[int]) -> Step:
        """The operation runs with the arguments that it was recorded with, so they are taken."""
        resized, recorded = self.signature.resized(sizes), self.signature.application
        for symbol in symbols_in((*resized.application.args, *resized.application.kwargs.values())):
            int(symbol.size)
        resized.application = recorded
        return replace(self, signature=resized)

    @property
    def engine(self) -> Autograd:
        return Autograd(str(self.signature.application.op), self.line)

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        dense = [operand.contiguous() for operand in operands]
        return self.signature.unpack(self.signature.application.run(dense))

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        metas = self.signature.metas
        pairs = zip(metas, self.signature.shapes or [meta.shape for meta in metas], strict=True)
        return opaque(self, operands, [meta.type.with_shape(shape) for meta, shape in pairs])

    def replay(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        return self(*operands)


def fallback(application: Application) -> Signature:
    result = metas_of(application.probe()[0], application.device)
    return Signature(application, None, result, view=False)


def announce(trace: Recording, signature: Signature, flags: int) -> Fallback:
    """The step for one use of the fallback. It warns if a transform has to pass through it."""
    op, line = signature.application.op, user_line()
    if flags & (trace.reverse | trace.forward | trace.mapping):
        trace.fallbacks.append(str(op))
        file, _, number = line.rpartition(":")
        message = (
            f"jetfold has no rule for {op} (at {line}), so it uses PyTorch's reverse formula "
            "and a loop over samples. That is slow, and no more right than the formula."
        )
        warnings.warn_explicit(
            message, FallbackWarning, file, int(number) if file else 0, registry=_warned
        )
    return Fallback(signature, line, signature.count)
