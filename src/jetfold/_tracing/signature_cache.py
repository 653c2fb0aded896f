"""The signatures that have been worked out, and how one gives others that differ only in sizes.

Signatures of one *family* have the same operation, dtypes, ranks and order of strides, and their
sizes are 0 or 1 in the same places. After two members have been tried on PyTorch's kernel, the
sizes in which they differ become symbols, and the lowering says what the results' shapes are in
terms of those. Later members take their shapes from that rule, and the order of their axes from the
trial.
"""

import collections
import math
import weakref
from collections.abc import Callable, Hashable

from jetfold._graph import Shape, SizePattern, at_length, leaf
from jetfold._lowerings.regular import is_regular
from jetfold._tracing.signature import Application, Signature, metas_of
from jetfold._tracing.tape import Meta, Sizes, intern, with_sizes

_MOST_SIGNATURES = 1 << 15
_LASTING_MEMBERS = 16
"""A family with more members than this is taken for one whose sizes never stop changing."""
_PASSING_SIGNATURES = 1024
"""How many later members are kept, over all families, unless one tape needs more."""
_MOST_TRIALS = 16
"""A family whose members still break its rule after this many trials is not worth another rule."""

known: dict[Hashable, Signature | None] = {}
"""By the tracer's key. `None` means that the lowering declines."""
_passing: collections.deque[Hashable] = collections.deque()


class _Name:
    """It stands for a family in a tape's key, where it hashes by identity."""


_names: weakref.WeakValueDictionary[Hashable, _Name] = weakref.WeakValueDictionary()


class _Rule:
    """The results' shapes and strides, for every member of a family that fits a pattern."""

    def __init__(self, tried: Signature, calls: list[Sizes]) -> None:
        self.tried, self.pattern = tried, SizePattern.covering(calls)
        application, sizes = tried.application, iter(self.pattern.sizes)
        operands = [
            leaf(x.type.with_shape(with_sizes(x.shape, sizes))) if isinstance(x, Meta) else x
            for x in application.operands
        ]
        nodes = tried.unpack(application.with_sizes(sizes).lower(tried.lowering, operands))
        self.shapes = [node.shape for node in nodes]
        self.inner = [
            [[a for a, step in enumerate(x.strides) if step < own] for own in x.strides]
            for x in tried.metas
        ]
        """For each axis of each result, the axes whose sizes multiply to its stride."""
        if self.metas(calls[-1]) != tried.metas:
            raise ValueError("its results are not dense")

    def metas(self, sizes: Sizes) -> list[Meta] | None:
        if (values := self.pattern.bind(sizes)) is None:
            return None
        metas = []
        for symbolic, inner, like in zip(self.shapes, self.inner, self.tried.metas, strict=True):
            shape = tuple([at_length(size, None, values) for size in symbolic])
            if _outline(shape) != _outline(like.shape):
                return None
            strides = tuple([math.prod([shape[axis] for axis in axes]) for axes in inner])
            metas.append(intern(shape, strides, like.dtype, like.device))
        return metas


def _outline(shape: Shape) -> Shape:
    return tuple([min(size, 2) for size in shape])


class _Family:
    def __init__(self) -> None:
        self.members = 0
        self.calls: list[Sizes] = []
        """The sizes of the members that were tried."""
        self.rule: _Rule | None = None
        self.view: Signature | None = None

    def derive(self, application: Application, sizes: Sizes) -> Signature | None:
        """A member's signature, if that takes no trial."""
        if self.view is not None:  # PyTorch works out a view's strides, and runs no kernel for it
            result = metas_of(application.probe()[0], application.device)
            return Signature(application, self.view.lowering, result, view=True)
        if (rule := self.rule) is not None and (metas := rule.metas(sizes)) is not None:
            return rule.tried.sibling(application, metas)
        return None

    def note(self, tried: Signature, sizes: Sizes) -> None:
        if tried.view:
            self.view = tried if tried.application.op.is_view else None
        elif len(self.calls) < _MOST_TRIALS and sizes not in self.calls:
            self.calls = calls = [*self.calls, sizes]
            try:
                self.rule = _Rule(tried, calls) if len(calls) > 1 else None
            except (TypeError, ValueError, RuntimeError):  # the lowering cannot take symbols
                self.rule = None


_families: dict[Hashable, _Family] = {}


def learn(
    key: Hashable,
    application: Application,
    fall: bool,
    trial: Callable[[], Signature | None],
    entries: int,
) -> Signature | None:
    """Work out a signature and keep it. The tape that needs it has so many `entries`.

    With `fall`, it is the fallback's. The family holds the operation, whose `id` is in the key.
    """
    outline, arguments = application.outline()
    outline = (outline, fall)
    if len(known) > _MOST_SIGNATURES:
        known.clear()
        _families.clear()
    family = _families.get(outline) or _families.setdefault(outline, _Family())
    sizes = (*(n for x in application.operands if isinstance(x, Meta) for n in x.sizes), *arguments)
    signature = family.derive(application, sizes)
    if signature is None and (signature := trial()) is not None and _follows_rules(signature):
        family.note(signature, sizes)
    if signature is not None:
        results = [(x.dtype, x.device, _outline(x.shape)) for x in signature.metas]
        signature.family = _names.setdefault((outline, signature.view, *results), _Name())
        signature.sizes = (*arguments, *(n for x in signature.metas for n in x.sizes))
    known[key] = signature
    family.members += 1
    if family.members > _LASTING_MEMBERS:
        _passing.append(key)
        while len(_passing) > max(_PASSING_SIGNATURES, 2 * entries):
            known.pop(_passing.popleft(), None)
    return signature


def _follows_rules(signature: Signature) -> bool:
    return signature.lowering is not None and is_regular(signature.application.op)
