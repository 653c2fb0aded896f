"""A function's replays, and the choice for each call: to replay, to watch, or only to record."""

import sys
import threading
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._caches.replay import places
from jetfold._caches.replay.purity import is_value
from jetfold._caches.replay.record import Function, Keywords, record
from jetfold._caches.replay.replay import Replay, Stale
from jetfold._config import config
from jetfold._errors import RetraceWarning
from jetfold._runtime.executable import Compiler

_REPLAYS = 8
"""For each signature. Room for `train()` and `eval()`, say, which the arguments do not show."""
_WARN_AT = 8
_NEW_SIGNATURES = 8
"""After so many recordings in a row, a signature is watched only once it has come back."""
_LONGEST_PAUSE = 64


@dataclass
class _Signature:
    replays: list[Replay] = field(default_factory=list)
    """The newest is first."""
    streak: int = 0
    """How many of its calls in a row were recorded."""
    obstacle: str | None = None
    """Why the last recording that was watched could not be kept."""


class Replays:
    def __init__(self) -> None:
        self._signatures: dict[Hashable, _Signature] = {}
        self._latest: tuple[object, _Signature, Replay] | None = None
        self._streak, self._warned = 0, False
        self._lock = threading.Lock()

    def call(self, f: Function, args: tuple[Any, ...], kwargs: Keywords, compiler: Compiler) -> Any:
        modes, tried, stale = _torch.thread_modes(), None, None
        if modes is None:
            return record(f, args, kwargs, compiler, "another mode or transform is active")
        if (latest := self._latest) is not None and latest[0] == modes:
            _, signature, tried = latest
            if type(stale := tried(args, kwargs, f)) is not Stale:
                signature.streak = self._streak = 0
                return stale
        signature = self._signature((modes, _describe(args), _describe(kwargs)))
        cause = signature.obstacle or "a new signature"
        for index, replay in enumerate(signature.replays):
            result = stale if replay is tried else replay(args, kwargs, f)
            if not isinstance(result, Stale):
                signature.streak = self._streak = 0
                self._latest = modes, signature, replay
                return result
            if index == 0:
                cause = signature.obstacle or result.cause
        signature.streak += 1
        self._streak += 1
        if signature.streak == _WARN_AT and not self._warned:
            self._warned = True
            warnings.warn(_WARNING.format(cause), RetraceWarning, stacklevel=3)
        if not self._is_worth_watching(signature):
            return record(f, args, kwargs, compiler, cause)
        if sys.getprofile() is not None:
            signature.obstacle = "a profiler is running, so it cannot be watched"
            return record(f, args, kwargs, compiler, signature.obstacle)

        def keep(replay: Replay | str) -> None:
            signature.obstacle = replay if isinstance(replay, str) else None
            if not isinstance(replay, str):
                signature.replays = [replay, *signature.replays][:_REPLAYS]
                self._latest = modes, signature, replay

        return record(f, args, kwargs, compiler, cause, keep)

    def _signature(self, key: Hashable) -> _Signature:
        with self._lock:
            found = self._signatures.pop(key, None)
            signature = self._signatures[key] = found or _Signature()
            while len(self._signatures) > max(config.cache_size, 1):
                del self._signatures[next(iter(self._signatures))]
        return signature

    def _is_worth_watching(self, signature: _Signature) -> bool:
        """Watching costs several recordings. It thins out, but goes on, since state may settle."""
        streak = signature.streak
        if streak == 1:
            return self._streak <= _NEW_SIGNATURES
        return streak <= 4 or streak.bit_count() == 1 or streak % _LONGEST_PAUSE == 0


_WARNING = (
    "jit runs this function's Python on every call, because {}. Its results are right, and its "
    "program is still compiled. To skip the Python, move that out of the function, or pass a "
    "tensor in place of a number that changes. jit(f, retrace=True) says that it is meant."
)


def _describe(item: object, depth: int = 4) -> Hashable:
    """An argument's part of a signature. It only sorts the replays: their guards decide."""
    if isinstance(item, Tensor) and not item.is_nested:
        with _torch.Unobserved():
            strides = item.stride() if item.layout is torch.strided else item.layout
            return item.shape, strides, item.dtype, item.device, item.requires_grad
    if isinstance(item, np.ndarray):
        return item.shape, item.dtype
    if is_value(item):
        return repr(item)
    if isinstance(item, nn.Module):
        return id(item)
    if isinstance(item, tuple | list | dict):
        parts = list(item.values() if isinstance(item, dict) else item)
    else:  # a batch goes by its tensors, and a trainer not by its step or its history
        attributes = (places.attributes_of(item) or {}).values()
        parts = [x for x in attributes if isinstance(x, Tensor)]
    return type(item), *[_describe(x, depth - 1) for x in parts if depth]
