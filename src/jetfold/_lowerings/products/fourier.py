"""Fourier transforms. All of `torch.fft` comes down to three linear kernels."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold._errors import user_line
from jetfold._graph import ALL, Node, Primitive, Shape, Tangents, Type, axis_rules, typical
from jetfold._lowerings.movement.factories import FACTORY
from jetfold._lowerings.pointwise.conversions import resolved
from jetfold._lowerings.registry import (
    Computed,
    Device,
    Dtype,
    Kernel,
    Lowered,
    Overload,
    aten,
    decomposition,
    emit,
    lowering,
    require,
)
from jetfold._targets import target_of

_UNSCALED, _BY_ROOT, _BY_SIZE = range(3)
"""ATen's codes for what a transform is divided by."""


def _flops(node: Node) -> int:
    signal = max(node, node.args[0], key=lambda x: typical(x.size))
    length = typical(math.prod(signal.shape[a] for a in node.params["dim"]))
    return 5 * signal.size * length.bit_length()


def _transform(
    name: str, infer: Callable[..., Type], kernel: Kernel, transpose: Callable[..., Tangents]
) -> Primitive:
    return Primitive(
        name,
        infer,
        kernel,
        linear=ALL,
        transpose=transpose,
        batch=p.batch_leading("dim"),
        axes=axis_rules.along("dim"),
        flops=_flops,
        singular=False,
    )


def _multiplicity(spectrum: Node, axis: int, size: int) -> Node:
    """How often each entry of a half spectrum occurs in the whole: twice, except at the ends."""
    index = p.iota(spectrum.shape[axis], spectrum.device)
    count = p.like(p.ne(index, 0) & p.ne(index * 2, size), spectrum) + 1
    return p.reshape(count, (index.size, *[1] * (spectrum.ndim - axis - 1)))


def _transpose_fft(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    return [FFT(cotangent, **{**node.params, "forward": not node.params["forward"]})]


def _transpose_rfft(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    x, axis = node.args[0], node.params["dim"][-1]
    size = x.shape[axis]
    if target_of(x.device).kernels.lenient_irfft:
        return [IRFFT(cotangent / _multiplicity(node, axis, size), size=size, **node.params)]
    return [p.like(FFT(p.embed(cotangent, axis, 0, size), forward=False, **node.params), x)]


def _transpose_irfft(node: Node, cotangent: Node, wanted: Sequence[bool]) -> Tangents:
    dim, norm, size = (node.params[name] for name in ("dim", "norm", "size"))
    return [RFFT(cotangent, dim=dim, norm=norm) * _multiplicity(node.args[0], dim[-1], size)]


def _resized_type(x: Node, axis: int, size: int, dtype: torch.dtype) -> Type:
    return Type(p.resized(x.shape, axis, size), dtype, x.device)


FFT = _transform(
    "fft",
    lambda x, **_: x.type,
    lambda x, dim, norm, forward: aten._fft_c2c.default(x, dim, norm, forward),
    _transpose_fft,
)
RFFT = _transform(
    "rfft",
    lambda x, dim, norm: _resized_type(x, dim[-1], x.shape[dim[-1]] // 2 + 1, x.dtype.to_complex()),
    lambda x, dim, norm: aten._fft_r2c.default(x, dim, norm, True),
    _transpose_rfft,
)
IRFFT = _transform(
    "irfft",
    lambda x, dim, norm, size: _resized_type(x, dim[-1], size, x.dtype.to_real()),
    lambda x, dim, norm, size: aten._fft_c2r.default(x, dim, norm, size),
    _transpose_irfft,
)


def _axes(x: Node, dim: Shape) -> Shape:
    """In the given order, because the last is the one that a real transform halves."""
    return tuple(axis % x.ndim for axis in dim)


@lowering(aten._fft_c2c)
def _fft(x: Node, dim: Shape, norm: int, forward: bool) -> Node:
    return FFT(x, dim=_axes(x, dim), norm=norm, forward=forward) if dim else x


@lowering(aten._fft_r2c)
def _rfft(x: Node, dim: Shape, norm: int, onesided: bool) -> Node:
    if onesided:
        return RFFT(x, dim=_axes(x, dim), norm=norm)
    return _fft(p.convert(x, x.dtype.to_complex()), dim, norm, True)


@lowering(aten._fft_c2r)
def _irfft(x: Node, dim: Shape, norm: int, size: int) -> Node:
    return IRFFT(p.narrow(x, dim[-1], 0, size // 2 + 1), dim=_axes(x, dim), norm=norm, size=size)


def _frequencies(op: Overload) -> None:
    @lowering(op)
    def lower(size: int, spacing: float, *, dtype: Dtype, device: Device, **_: object) -> Node:
        example = op(size, spacing, dtype=dtype)
        options = {"shape": tuple(example.shape), "dtype": example.dtype}
        return FACTORY(op=op, args=(size, spacing), device=resolved(device), **options)


_frequencies(aten.fft_fftfreq.default)
_frequencies(aten.fft_rfftfreq.default)


def _frame_indices(count: int, size: int, hop: int, device: torch.device) -> Node:
    return p.unsqueeze(p.iota(count, device) * hop, 1) + p.iota(size, device)


def _centred_window(window: Node | None, length: int | None, size: int, like: Type) -> Node:
    if window is None:
        window = p.full(1, Type((length or size,), like.dtype.to_real(), like.device))
    return p.embed(window, 0, (size - window.size) // 2, size)


@lowering(aten.stft.default)
def _stft(
    x: Node,
    size: int,
    hop: int | None,
    length: int | None,
    window: Node | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Lowered:
    hop = hop or size // 4
    if align_to_window:  # the window, not the frame, then starts at each hop
        margin = (size - (length or size)) // 2
        count = 1 + (x.shape[-1] - (length or size)) // hop
        x = p.embed(x, -1, margin, x.shape[-1] + size - (length or size))
    else:
        count = 1 + (x.shape[-1] - size) // hop
    frames = p.take(x, _frame_indices(count, size, hop, x.device), -1)
    frames = frames * _centred_window(window, length, size, x.type)
    norm = _BY_ROOT if normalized else _UNSCALED
    if frames.dtype.is_complex:
        spectra = p.swap(_fft(frames, (-1,), norm, True))
    else:
        spectra = p.swap(_rfft(frames, (-1,), norm, onesided is not False))
    if return_complex or (return_complex is None and frames.dtype.is_complex):
        return spectra
    return p.stack([p.convert(z, z.dtype.to_real()) for z in (spectra, spectra * -1j)], -1)


def _overlap_add(
    spectra: Node,
    window: Node | None,
    size: int,
    hop: int,
    length: int | None,
    norm: int,
    real: bool,
) -> tuple[Node, Node]:
    """The windowed frames added up, and the squared windows likewise."""
    spectra = p.swap(spectra)
    frames = _irfft(spectra, (-1,), norm, size) if real else _fft(spectra, (-1,), norm, False)
    window = _centred_window(window, length, size, frames.type)
    count = frames.shape[-2]
    index, total = _frame_indices(count, size, hop, frames.device), size + hop * (count - 1)
    envelope = p.take_add(p.broadcast(window * window, index.shape), index, 0, total)
    return p.take_add(frames * window, index, frames.ndim - 2, total), envelope


@decomposition(aten.istft)
def _istft(
    x: Tensor,
    size: int,
    hop: int | None,
    window_length: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Computed:
    hop, width = size // 4 if hop is None else hop, size if window_length is None else window_length
    if not (x.is_complex() and x.ndim in (2, 3) and x.numel() and 0 < hop <= width <= size):
        return NotImplemented  # PyTorch's definition says what is wrong
    halved = x.shape[-2] != size if onesided is None else onesided
    if (
        x.shape[-2] != (size // 2 + 1 if halved else size)
        or (halved and return_complex)
        or (window is not None and window.shape != (width,))
        or (window is not None and window.is_complex() and not return_complex)
    ):
        return NotImplemented
    norm = _BY_ROOT if normalized else _BY_SIZE
    signal, envelope = emit(_overlap_add, x, window, size, hop, width, norm, not return_complex)
    start = size // 2 if center else 0
    end = signal.shape[-1] - start if length is None else start + length
    signal, envelope = signal[..., start:end], envelope[start:end]
    message = f"istft: the window overlap add min is zero, so it has no inverse (at {user_line()})"
    require(envelope.abs() >= 1e-11, RuntimeError(message))
    return torch.constant_pad_nd(signal / envelope, (0, end - start - signal.shape[-1]))
