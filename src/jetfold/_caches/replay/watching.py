"""Watching a recording: which code runs, what it calls in C, and what it asks of real tensors."""

import enum
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._caches.replay import purity
from jetfold._caches.replay.names import names_in, names_shown, variable_given_to_id
from jetfold._caches.replay.purity import origin
from jetfold._caches.replay.reachable import Crawl, Path, UnvouchedError
from jetfold._tracing.trace import Trace


class _Frame(enum.Enum):
    WATCHED = enum.auto()
    TRUSTED = enum.auto()
    """jetfold's own code, and the plumbing around it. What that calls may be watched again."""
    MUTED = enum.auto()
    """Neither it nor anything that it calls is part of the function."""


_PLUMBING = ("abc", "typing", "importlib._bootstrap", *_torch.PLUMBING)
_READ_ANY_NAME = frozenset({"vars", "dir", "getattr", "hasattr", "setattr", "delattr"})

_GUARDED = frozenset(
    """shape dtype device layout ndim requires_grad T mT H mH data real imag names itemsize nbytes
    is_cpu is_cuda is_mps is_xpu is_meta is_sparse is_sparse_csr is_nested is_quantized is_mkldnn
    """.split()  # noqa: SIM905
)
"""The attributes of a tensor that follow from its guard, or that are recorded as operations."""
_CONVERSIONS = frozenset({"__float__", "__int__", "__index__", "__complex__"})
_UNRECORDED = _CONVERSIONS | frozenset(
    """__repr__ __format__ __deepcopy__ __reduce_ex__
    data_ptr const_data_ptr storage untyped_storage storage_offset is_set_to is_shared share_memory_
    is_pinned is_inference is_conj is_neg _is_view detach_ retain_grad register_hook
    register_post_accumulate_grad_hook""".split()  # noqa: SIM905
)
"""The methods of a real tensor that read or change what neither its guard nor the tape holds."""
_TAKE_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)


class Watcher:
    """A context around the function's call. `trace.replay.obstacle` gets the first objection."""

    def __init__(self, trace: Trace, roots: Mapping[str, tuple[object, str]]) -> None:
        """`roots` gives the object and the subject for each of the guard's parameters."""
        self.trace, self.crawl = trace, Crawl()
        self.settings: set[Callable[[], object]] = set()
        """The getters of PyTorch's global settings that were called."""
        self.identified: dict[int, object] = {}
        """The objects whose `id` was taken, as a library does for the key of its cache."""
        self.takes_ids = False
        """Whether that of some unknown object was too."""
        self._frames = [_Frame.TRUSTED]
        self._entered: set[types.CodeType] = set()
        for name, (item, subject) in roots.items():
            self.crawl.add(item, Path(name, subject))

    def __enter__(self) -> None:
        self._attempt(lambda: None)
        names_shown.__enter__()
        if self.trace.replay.obstacle is None:
            self.trace.replay.on_call = self._on_tensor_call
            sys.setprofile(self._on_event)

    def __exit__(self, *_: object) -> None:
        if self.trace.replay.obstacle is None and sys.getprofile() != self._on_event:
            self.trace.unrepeatable("it starts a profiler")
        self._stop()
        names_shown.__exit__()

    def _stop(self) -> None:
        self.trace.replay.on_call = None
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _attempt(self, extend: Callable[..., None], *args: object) -> None:
        """A fault in here must cost a recording, and must not surface in the user's code."""
        try:
            with _torch.Unobserved():
                extend(*args)
                self.crawl.settle()
        except UnvouchedError as error:
            self.trace.unrepeatable(str(error))
        except Exception as error:
            self.trace.unrepeatable(f"what it reads cannot be inspected: {error!r}")

    # Python's events

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        frames = self._frames
        if frame.f_code is names_shown.code:  # it is part of its caller
            if event == "call" and frames[-1] is _Frame.WATCHED:
                self._attempt(self._on_lookup, frame)
        elif event == "call":
            frames.append(kind := self._classify(frame, frames[-1]))
            if kind is _Frame.WATCHED and frame.f_code not in self._entered:
                self._attempt(self._enter, frame, frames[-2])
        elif event == "return":
            if len(frames) > 1:
                frames.pop()
        elif event == "c_call" and frames[-1] is _Frame.WATCHED:
            if self.trace.replay.obstacle is None:
                self._attempt(self._on_c_call, frame, argument)
            else:
                self._stop()

    def _classify(self, frame: types.FrameType, caller: _Frame) -> _Frame:
        if caller is _Frame.MUTED or _torch.state.trace is not self.trace:
            return _Frame.MUTED
        module = frame.f_globals.get("__name__")
        whose = origin(module)
        if whose == "jetfold":
            return _Frame.TRUSTED
        if whose == "user":
            return _Frame.WATCHED
        if module == "warnings":  # a replay gives no warning that its recording has not given
            by_user = frame.f_back and origin(frame.f_back.f_globals.get("__name__")) == "user"
            return _Frame.WATCHED if by_user else _Frame.MUTED
        if frame.f_code.co_name == "_find_and_load":
            return _Frame.MUTED if caller is _Frame.TRUSTED else _Frame.WATCHED
        if module in _PLUMBING:
            return _Frame.TRUSTED
        # PyTorch's functions come back through our function mode. That second run is ours.
        given = frame.f_code in self.crawl.codes or str(module).startswith(_torch.STATEFUL)
        resent = caller is _Frame.TRUSTED and module in _torch.OPERATOR_WRAPPERS
        return _Frame.WATCHED if given and not resent else caller

    def _enter(self, frame: types.FrameType, caller: _Frame) -> None:
        code = frame.f_code
        self._entered.add(code)
        if code.co_name == "_find_and_load":
            raise UnvouchedError("it imports a module")
        users = origin(frame.f_globals.get("__name__")) == "user"
        # A function that no path leads to may bring state along, unless jetfold or PyTorch has
        # found it in a registry and gives it all that it has.
        registered = caller is _Frame.TRUSTED and set(code.co_freevars) <= {"__class__"}
        if users and code not in self.crawl.codes and not registered:
            raise UnvouchedError(f"it runs {code.co_qualname}, to which no path could be found")
        self.crawl.enter(code, frame.f_globals)

    def _on_lookup(self, frame: types.FrameType) -> None:
        assert frame.f_back is not None
        trusted = origin(frame.f_back.f_globals.get("__name__")) != "user"
        if isinstance(owner := frame.f_locals["owner"], types.ModuleType) and not trusted:
            self.crawl.add(owner, Path(self.crawl.writer.constant(owner), owner.__name__))
        self.crawl.names.add([str(frame.f_locals["name"])], trusted)
        self.crawl.names.everything |= frame.f_locals["name"] == "__dict__" and not trusted

    def _on_c_call(self, frame: types.FrameType, function: types.BuiltinFunctionType) -> None:
        name, module = function.__name__, str(frame.f_globals.get("__name__"))
        users, names = origin(module) == "user", self.crawl.names
        if function.__module__ == "builtins":
            if name in _READ_ANY_NAME:
                names.everything |= users
                names.add(names_in(frame.f_code).strings, trusted=True)
            elif name in ("id", "hash") and users and frame.f_code.co_name != "__hash__":
                if name == "hash":
                    raise UnvouchedError("it calls hash")
                if (local := variable_given_to_id(frame.f_code, frame.f_lasti)) is None:
                    self.takes_ids = True
                else:
                    self.identified[id(frame.f_locals[local])] = frame.f_locals[local]
        if purity.is_pure_call(function) or (not users and purity.is_pure_in_a_library(function)):
            return
        if not _torch.reads_setting(function):
            is_method = purity.has_receiver(function)
            raise UnvouchedError(f"it calls {function.__qualname__ if is_method else name}")
        self.settings.add(function)

    # PyTorch's events

    def _on_tensor_call(self, func: Any, args: Sequence[object]) -> None:
        name = getattr(func, "__name__", "")
        if name in ("apply_", "map_", "map2_"):
            self.trace.unrepeatable(f"it calls {name}")
        elif args and _is_real(args[0]) and (name in _UNRECORDED or name in ("__get__", "__set__")):
            self._attempt(self._on_real, func, name, args[0])
        # These read the numbers out of tensors in a list, where no mode sees it.
        subscripts = args[1:2] if name in ("__getitem__", "__setitem__") else ()
        listed = args[-1:] if func in _TAKE_LISTS else _lists_in(subscripts)
        if any(isinstance(x, list | tuple) and any(map(_is_real, _leaves(x))) for x in listed):
            self.trace.unrepeatable("it reads a tensor's value")

    def _on_real(self, func: Any, name: str, tensor: Tensor) -> None:
        if name in _UNRECORDED:
            if name in _CONVERSIONS or origin(_caller().f_globals.get("__name__")) != "jetfold":
                raise UnvouchedError(f"it calls {name} on a tensor from outside")
            return
        attribute = getattr(func.__self__, "__name__", "an attribute")
        if attribute == "requires_grad" or (name == "__get__" and attribute in _GUARDED):
            return
        if name == "__set__":
            raise UnvouchedError(f"it sets .{attribute} of a tensor from outside")
        if (found := self.crawl.reached.get(id(tensor))) is None:
            return  # it was made by the function, or else the tape will not find it either
        path = found[1]
        if attribute == "grad":
            self.crawl.add(tensor.grad, path.to("@.grad", ".grad"))
        elif attribute in ("is_leaf", "grad_fn"):
            self.crawl.require(path, "type(@.grad_fn) is {}", type(tensor.grad_fn))
        else:
            raise UnvouchedError(f"it reads .{attribute} of a tensor from outside")


def _caller() -> types.FrameType:
    """The frame whose call the function mode is handling."""
    frame = sys._getframe()
    while frame.f_code.co_name != "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_back or frame


def _is_real(item: object) -> bool:
    return isinstance(item, Tensor) and not isinstance(item, _torch.Wrapper)


def _lists_in(subscripts: Sequence[object]) -> list[object]:
    parts = [part for x in subscripts for part in (x if type(x) is tuple else (x,))]
    return [part for part in parts if isinstance(part, list | tuple)]


def _leaves(item: object) -> Iterator[object]:
    if isinstance(item, list | tuple):
        for part in item:
            yield from _leaves(part)
    else:
        yield item
