"""One operation on operands of given shapes, strides and dtypes: a tape's most common step.

A signature is worked out once. It tries the lowering, and runs PyTorch's kernel on zeros to get
PyTorch's own errors, dtypes, strides and aliasing. Later calls only look it up.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._errors import UnsupportedError, unsupported
from jetfold._graph import Node, Shape, ancestors, equate, leaf, symbols_in
from jetfold._lowerings.registry import SHAPED, Rule
from jetfold._lowerings.regular import is_regular
from jetfold._tracing.replay import Replayer, is_large_product
from jetfold._tracing.tape import NUMBERS, Meta, Sizes, Step, dense, intern, with_sizes

_REAL_PROBE = 1 << 21
"""Up to this many elements the real kernel is tried: meta kernels check less, and import Dynamo."""


class Slot:
    """The place of an operand among the arguments."""

    def __init__(self, index: int) -> None:
        self.index = index


def fill(template: Any, operands: Sequence[Any]) -> Any:
    if isinstance(template, Slot):
        return operands[template.index]
    if type(template) is tuple:
        return tuple(fill(item, operands) for item in template)
    if type(template) is dict:
        return {name: fill(item, operands) for name, item in template.items()}
    return template


def frozen(value: object) -> object:
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


@functools.cache
def _defaults(op: _torch.OpOverload) -> list[tuple[str, object, bool]]:
    return [(a.name, frozen(a.default_value), a.kwarg_only) for a in _torch.schema(op).arguments]


def normalised(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Every argument of the schema, with defaults, and with tuples for lists."""
    positional, keywords = list(map(frozen, args)), {}
    for name, default, by_keyword in _defaults(op)[len(args) :]:
        value = frozen(kwargs[name]) if name in kwargs else default
        if by_keyword:
            keywords[name] = value
        else:
            positional.append(value)
    return tuple(positional), keywords


@functools.cache
def _axis_arguments(op: Hashable) -> frozenset[int | str]:
    """The positions and names of the arguments whose integers are axes, and so no sizes."""
    arguments = _torch.schema(op).arguments if isinstance(op, _torch.OpOverload) else []
    pairs = [(i, a.name) for i, a in enumerate(arguments) if "dim" in a.name]
    return frozenset(place for pair in pairs for place in pair)


def _outlined(value: object, sizes: list[int] | None) -> Hashable:
    """An argument with only the signs of its sizes, which go to a list. 1, 1.0 and True differ."""
    if type(value) is tuple:
        return tuple([_outlined(item, sizes) for item in value])
    if type(value) is int and sizes is not None and abs(value) > 1:
        sizes.append(abs(value))
        return value > 0
    if type(value) is Slot:
        return Slot
    return type(value), repr(value) if isinstance(value, float | complex) else value


def _resized(value: object, sizes: Iterator[int]) -> object:
    if type(value) is tuple:
        return tuple([_resized(item, sizes) for item in value])
    if type(value) is int and abs(value) > 1:
        return next(sizes) if value > 0 else -next(sizes)
    return value


class Application(NamedTuple):
    """An operation with slots for its operands, each of which is a `Meta` or a sample number."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Any]

    def run(self, operands: Sequence[Any], **overrides: Any) -> Any:
        return self.op(*fill(self.args, operands), **{**fill(self.kwargs, operands), **overrides})

    def lower(self, lowering: Rule | None, operands: Sequence[object]) -> Any:
        assert lowering is not None
        args, kwargs = self.args, self.kwargs
        if isinstance(self.op, _torch.OpOverload):
            args, kwargs = normalised(self.op, args, kwargs)
        return lowering(*fill(args, operands), **fill(kwargs, operands))

    def outline(self) -> tuple[Hashable, Sizes]:
        """All but the sizes of its operands and among its arguments, and the latter."""
        sizes: list[int] = []
        axes, places = _axis_arguments(self.op), (*enumerate(self.args), *self.kwargs.items())
        arguments = [(k, _outlined(x, None if k in axes else sizes)) for k, x in places]
        operands = [x.family if type(x) is Meta else type(x) for x in self.operands]
        outline: tuple[object, ...] = (self.op, torch.get_default_dtype(), *arguments, *operands)
        return outline, tuple(sizes)

    def with_sizes(self, sizes: Iterator[int]) -> Application:
        """With the next of some sizes in place of each that `outline` gives."""
        axes = _axis_arguments(self.op)
        args = tuple([x if i in axes else _resized(x, sizes) for i, x in enumerate(self.args)])
        kwargs = {k: x if k in axes else _resized(x, sizes) for k, x in self.kwargs.items()}
        return self._replace(args=args, kwargs=kwargs)

    @property
    def device(self) -> torch.device:
        devices = [x.device for x in self.operands if isinstance(x, Meta)]
        if self.kwargs.get("device") is not None:
            return torch.empty(0, device=self.kwargs["device"]).device
        return next((device for device in devices if device != p.CPU), p.CPU)

    def probe(self, result_size: int = 0) -> tuple[object, list[object]]:
        """PyTorch's result on zeros, and the zeros."""
        metas = [x for x in self.operands if isinstance(x, Meta)]
        size = result_size + sum(map(_extent, metas))
        # Meta tensors would hide that operands lie on two devices, which a host's scalar may.
        devices = {x.device for x in metas if x.shape or x.device != p.CPU}
        if self.op.is_view or (size > _REAL_PROBE and len(devices) <= 1):
            try:
                return self._probe(meta=True)
            except NotImplementedError:
                return self._probe(meta=False)
        try:
            self._rehearse()
            return self._probe(meta=False)
        except Exception as error:
            if any(word in str(error) for word in ("type", "Type", "not implemented", "device")):
                raise
            try:  # zeros may be what the kernel objects to
                return self._probe(meta=True)
            except Exception:
                raise error from None

    def _rehearse(self) -> None:
        """Raise if the host's kernel objects to zeros as indices, such as pivots that count from 1.

        A device's kernel would instead write out of bounds, or end the process's use of the device.
        """
        metas = [x for x in self.operands if isinstance(x, Meta)]
        if any(x.device != p.CPU and x.dtype in (torch.int32, torch.int64) for x in metas):
            on_host = [
                _zeros(intern(x.shape, x.strides, x.dtype, p.CPU), False) if x in metas else x
                for x in self.operands
            ]
            with contextlib.suppress(NotImplementedError):  # only the device has this kernel
                self.run(on_host)

    def _probe(self, meta: bool) -> tuple[object, list[object]]:
        operands = [_zeros(x, meta) if isinstance(x, Meta) else x for x in self.operands]
        takes_device = any(
            name == "device" and by_keyword for name, _, by_keyword in _defaults(self.op)
        )
        return self.run(operands, **({"device": "meta"} if meta and takes_device else {})), operands


def with_index(device: torch.device) -> torch.device:
    """Without an index, "cuda" is whichever device is current, and that may change."""
    if device.index is not None or device.type in ("cpu", "meta"):
        return device
    with _torch.Suspended():
        return torch.empty(0, device=device).device


def application_of(
    meta_of: Callable[[torch.Tensor], Meta],
    op: Any,
    args: Sequence[object],
    kwargs: Any,
    numbers: tuple[int, ...] = (),
) -> Application:
    """`numbers` are the positions where a Python number is an operand, as tensors are."""
    operands: list[Any] = []

    def template(arg: object, position: int = -1) -> object:
        if isinstance(arg, list | tuple):
            return tuple(template(item) for item in arg)
        if isinstance(arg, torch.Tensor):
            operands.append(meta_of(arg))
        elif position in numbers and type(arg) in NUMBERS and arg == arg != 0:
            operands.append(arg)
        else:
            return with_index(arg) if isinstance(arg, torch.device) else arg
        return Slot(len(operands) - 1)

    positional = tuple(template(arg, position) for position, arg in enumerate(args))
    return Application(op, positional, {k: template(v) for k, v in kwargs.items()}, operands)


def check_plain(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = (
            "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        )
        raise unsupported(f"a {kind} tensor here", "Convert it to a dense tensor outside.")


def _extent(x: Meta) -> int:
    """A column of a large tensor has few entries, but a probe would need all that lies between."""
    return max(math.prod(x.shape), _torch.span(x.shape, x.strides))


def _zeros(like: Meta, meta: bool) -> torch.Tensor:
    if meta:
        return torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device="meta")
    storage = torch.zeros(
        _torch.span(like.shape, like.strides), dtype=like.dtype, device=like.device
    )
    return storage.as_strided(like.shape, like.strides)


class Signature(Step):
    family: Hashable = None
    sizes: Sizes = ()
    """Those among its arguments, and then those of its results."""
    shapes: list[Shape] | None = None
    """The results' shapes, where they may be symbolic."""

    def __init__(
        self, application: Application, lowering: Rule | None, result: Any, view: bool
    ) -> None:
        """`result` is the operation's result, with a `Meta` for each tensor."""
        self.application, self.lowering, self.view, self.heavy = application, lowering, view, False
        self.single = isinstance(result, Meta)
        self.layout = _torch.tree_flatten(result)
        self.metas = [item for item in self.layout[0] if isinstance(item, Meta)]
        self.count = len(self.metas)
        flat = type(result) in (list, tuple) and all(isinstance(x, Meta) for x in result)
        self.sequence = type(result) if flat else None
        name = getattr(application.op, "__name__", "").partition(".")[0]
        self.factory = name.endswith("_like") or name.startswith("new_")
        """It takes only the shape and dtype of its tensor."""
        self.detaches = application.op is torch.ops.aten.detach.default
        self.constants = [
            index
            for index, meta in enumerate(self.metas)
            if self.factory
            or self.detaches
            or not (meta.dtype.is_floating_point or meta.dtype.is_complex)
        ]
        """The results that have no derivative."""

    def pack(self, tensors: Sequence[Any]) -> object:
        """Tensors in the structure of the operation's result."""
        if self.sequence is not None:
            return self.sequence(tensors)
        remaining = iter(tensors)
        items = [next(remaining) if isinstance(x, Meta) else x for x in self.layout[0]]
        return _torch.tree_unflatten(items, self.layout[1])

    def unpack(self, result: Any) -> list[Any]:
        if self.single:
            return [result]
        if self.sequence is not None and isinstance(result, list | tuple):
            return list(result)
        pairs = zip(_torch.tree_flatten(result)[0], self.layout[0], strict=True)
        return [item for item, expected in pairs if isinstance(expected, Meta)]

    def sibling(self, application: Application, metas: list[Meta]) -> Signature:
        """The signature of the same operation at other sizes."""
        other = object.__new__(Signature)
        vars(other).update(vars(self), application=application, metas=metas)
        for cached in ("_kernel", "_replayer"):
            vars(other).pop(cached, None)
        return other

    def resized(self, sizes: Iterator[int]) -> Signature:
        other = self.sibling(self.application.with_sizes(sizes), self.metas)
        other.shapes = [with_sizes(meta.shape, sizes) for meta in self.metas]
        return other

    def lower(self, operands: Sequence[Any], name: int) -> Sequence[Node]:
        application, lowering = self.application, self.lowering
        if self.shapes is not None:
            shapes = [x.shape for x in operands if isinstance(x, Node)]
            arguments = (*application.args, *application.kwargs.values())
            symbols = symbols_in((*shapes, *self.shapes, *arguments))
            for symbol in () if is_regular(application.op) else symbols:
                symbol.strict = True
            if symbols and application.op in SHAPED:
                lowering = functools.partial(SHAPED[application.op], self.shapes)
        return self.conform(application.lower(lowering, operands))

    def conform(self, result: object) -> list[Node]:
        nodes, shapes = self.unpack(result), self.shapes or [meta.shape for meta in self.metas]
        if [node.ndim for node in nodes] != list(map(len, shapes)) or not all(
            all(map(equate, node.shape, shape)) for node, shape in zip(nodes, shapes, strict=True)
        ):
            raise AssertionError(
                f"the lowering of {self.application.op} gave {nodes}, "
                f"but PyTorch gives the shapes {shapes}"
            )
        return [p.convert(n, m.dtype, m.device) for n, m in zip(nodes, self.metas, strict=True)]

    @functools.cached_property
    def _replayer(self) -> Replayer | None:
        """What runs it in place of PyTorch's kernel, which it may lack or which may be slower."""
        op, _, _, operands = self.application
        if isinstance(op, _torch.OpOverload) and not (
            self.heavy
            and all(type(x) is Meta for x in operands)
            and is_large_product(self.lower([leaf(x.type) for x in operands], 0))
        ):
            return None
        return Replayer(lambda operands: self.lower(operands, 0))

    def replay(self, operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        if self._replayer is not None:
            return self._replayer(operands)
        if self.view and operands[0].stride() != self.application.operands[0].strides:
            operands = [operands[0].contiguous()]  # any `view` of a contiguous tensor exists
        result = self._kernel(operands)
        if self.factory and "empty" in str(self.application.op):
            result.zero_()  # as in the program; a write of the bits that lay there would go unseen
        return (result,) if self.single else self.unpack(result)

    @functools.cached_property
    def _kernel(self) -> Callable[[Sequence[Any]], Any]:
        op, args, kwargs, operands = self.application
        if len(args) < len(operands) or not all(isinstance(x, Slot) for x in args[: len(operands)]):
            return self.application.run
        kernel, rest = _torch.kernel_of(op), args[len(operands) :]
        return lambda given: kernel(*given, *rest, **kwargs)


def metas_of(result: object, device: torch.device) -> Any:
    """A probe's result with a `Meta` for each tensor."""

    def describe(x: object) -> object:
        if not isinstance(x, torch.Tensor):
            return x
        check_plain(x)
        return intern(x.shape, x.stride(), x.dtype, device if x.is_meta else x.device)

    return describe(result) if type(result) is torch.Tensor else _torch.tree_map(describe, result)


def lowered(application: Application, lowering: Rule) -> Signature | None:
    """The signature of an operation that has a lowering, or `None` if that declines."""
    is_aten = isinstance(application.op, _torch.OpOverload)
    try:
        result = application.lower(
            lowering, [leaf(x.type) if isinstance(x, Meta) else x for x in application.operands]
        )
    except UnsupportedError:
        raise
    except Exception:
        if is_aten:
            application.probe()  # if the arguments are at fault, PyTorch says how
        raise
    if result is NotImplemented:
        return None
    nodes = [node for node in _torch.tree_flatten(result)[0] if isinstance(node, Node)]
    if is_aten:
        probed, operands = application.probe(sum(node.size for node in nodes))
        first = next(iter(_torch.tree_flatten(probed)[0]), None)
        view = len(operands) == 1 and _shares_memory(first, operands[0])
        signature = Signature(application, lowering, metas_of(probed, application.device), view)
        signature.conform(result)
    else:
        metas = _torch.tree_map(lambda x: dense(x.type) if isinstance(x, Node) else x, result)
        signature = Signature(application, lowering, metas, view=False)
    signature.heavy = any(node.op.flops is not None for node in ancestors(nodes))
    return signature


def _shares_memory(a: Any, b: Any) -> bool:
    tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return tensors and _torch.storage_id(a) == _torch.storage_id(b)
