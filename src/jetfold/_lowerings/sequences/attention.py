"""Scaled dot-product attention. PyTorch's attention layers reach it, or plain products."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jetfold import _primitives as p
from jetfold._autodiff.batching import vmapped
from jetfold._autodiff.fused import fused, vjp_of
from jetfold._graph import Fates, Node, Nodes, Primitive, Results, Tangents, Type, axis_rules
from jetfold._kernels.pullbacks import by_autograd
from jetfold._lowerings.images.channels import batch_images
from jetfold._lowerings.promotion import widened
from jetfold._lowerings.reductions.softmax import logsumexp, safe_softmax, softmax
from jetfold._lowerings.registry import Computed, Kernel, aten, decomposition, emit, lowering
from jetfold._targets import target_of


def _scores(query: Node, key: Node, mask: Nodes, causal: bool, scale: float) -> Node:
    """`mask` holds an additive mask, or nothing."""
    scores = p.matmul(widened(query) * scale, p.swap(widened(key)))
    if causal:
        rows, columns = (p.iota(size, query.device) for size in scores.shape[-2:])
        scores = p.where(p.unsqueeze(rows, 1) >= columns, scores, -math.inf)
    return scores + p.like(mask[0], scores) if mask else scores


def _weights(query: Node, key: Node, mask: Nodes, causal: bool, scale: float) -> Node:
    """A query from which the mask hides every key attends to nothing."""
    return (safe_softmax if mask else softmax)(_scores(query, key, mask, causal, scale), -1)


def _attention(query: Node, key: Node, value: Node, *mask: Node, **params: Any) -> Node:
    return p.like(p.matmul(_weights(query, key, mask, **params), widened(value)), query)


def _flash_definition(
    query: Node, key: Node, value: Node, *mask: Node, **params: Any
) -> list[Node]:
    # Only the backward kernel reads the second part, and its rules allow for that.
    normaliser = p.DETACH(logsumexp(_scores(query, key, mask, **params), -1))
    return [_attention(query, key, value, *mask, **params), normaliser]


def _backward_definition(
    ct: Node, y: Node, normaliser: Node, *args: Node, **params: Any
) -> list[Node]:
    wanted = [i < 3 for i in range(len(args))]
    return vjp_of(functools.partial(_attention, **params), args, [ct], wanted)


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    """The kernels assume this of their operands, and do not check."""
    usable = [x.stride(-1) == 1 and x.stride(-2) >= x.shape[-1] for x in tensors]
    return [
        x if fine else x.clone(memory_format=torch.contiguous_format)
        for x, fine in zip(tensors, usable, strict=True)
    ]


def _flash_kernel(*args: Tensor, causal: bool, scale: float) -> Computed:
    return aten._scaled_dot_product_flash_attention_for_cpu.default(
        *_dense_rows(*args[:3]), 0.0, causal, attn_mask=(*args, None)[3], scale=scale
    )


def _backward_kernel(
    ct: Tensor, y: Tensor, normaliser: Tensor, *args: Tensor, causal: bool, scale: float
) -> Computed:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *_dense_rows(ct, *args[:3], y),
        normaliser,
        0.0,
        causal,
        attn_mask=(*args, None)[3],
        scale=scale,
    )


def _flash(
    name: str, kernel: Kernel, definition: Callable[..., list[Node]], first: int, **rules: Any
) -> Primitive:
    """`first` is the query's place among the arguments. The key, value and mask follow it."""

    def batch(node: Node, args: Nodes, mapped: Sequence[bool], size: int) -> Results:
        end = first + 3
        if not all(mapped[:end]):  # the kernel would need a copy of the shared ones for each sample
            return vmapped(functools.partial(definition, **node.params), args, mapped, size)
        masks = p.all_mapped(args[end:], mapped[end:], size)
        masks = [p.broadcast(x, (*args[0].shape[:2], *x.shape[2:])) for x in masks]
        return batch_images(node, [*args[:end], *masks], [True] * len(args), size)

    def flops(node: Node) -> int:
        products = 5 if first else 2
        return 2 * products * node.args[first].size * node.args[first + 1].shape[-2]

    return fused(name, kernel, definition, batch=batch, flops=flops, singular=False, **rules)


def _flash_type(query: Node, *_: Node, **__: object) -> list[Type]:
    return [query.type, widened(query).type.with_shape(query.shape[:-1])]


def _pullback(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    if cotangents[0] is None:
        return [None] * len(wanted)
    if not any(wanted[3:]):
        kept = node.unpack() if node.op is FLASH else ()
        backward = FLASH_BACKWARD if node.op is FLASH else CHOSEN_BACKWARD
        return [*backward(cotangents[0], *kept, *node.args, **node.params).unpack(), None]
    function = functools.partial(_attention, **node.params)
    results = iter(vjp_of(function, node.args, cotangents[:1], wanted))
    return [next(results) if want else None for want in wanted]


def _flash_axes(node: Node) -> Fates:
    """Queries are independent too, unless a causal mask makes their places matter."""
    heads = axis_rules.first(2)(node)
    queries = heads if node.params["causal"] else axis_rules.first(3)(node)
    return [queries[0], heads[1], heads[2], *queries[3:]]


FLASH = _flash(
    "attention",
    _flash_kernel,
    _flash_definition,
    0,
    infer=_flash_type,
    pullback=_pullback,
    axes=_flash_axes,
)
"""On (batch, heads, length, width): the result, and the logarithm of each softmax's denominator."""

FLASH_BACKWARD = _flash(
    "attention_backward",
    _backward_kernel,
    _backward_definition,
    3,
    infer=lambda *args, **_: [x.type for x in args[3:6]],
    axes=axis_rules.first(2),
)


def _chosen_kernel(*args: Tensor, causal: bool, scale: float) -> Tensor:
    query, key, value = _dense_rows(*args[:3])
    mask = (*args, None)[3]
    return F.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=scale)


CHOSEN = _flash(
    "chosen_attention",
    lambda *args, **params: [_chosen_kernel(*args, **params)],
    lambda *args, **params: [_attention(*args, **params)],
    0,
    infer=lambda query, *_, **__: [query.type],
    pullback=_pullback,
    axes=_flash_axes,
)
"""Attention on whichever kernel PyTorch chooses. Its one part is the first of `FLASH`."""

CHOSEN_BACKWARD = _flash(
    "chosen_attention_backward",
    lambda ct, *args, **params: by_autograd(
        functools.partial(_chosen_kernel, **params), args, [ct], 3
    ),
    lambda ct, *args, **params: _backward_definition(ct, ct, ct, *args, **params),
    1,
    infer=lambda *args, **_: [x.type for x in args[1:4]],
    axes=axis_rules.first(2),
)


def _for_each_head(x: Node, query: Node) -> Node:
    """Repeat each head of the keys or values for the queries of its group."""
    heads, rest = x.shape[:-2], x.shape[-2:]
    repeated = p.broadcast(p.unsqueeze(x, -3), (*heads, query.shape[-3] // heads[-1], *rest))
    return p.reshape(repeated, (*heads[:-1], query.shape[-3], *rest))


def _operands(
    query: Node, key: Node, value: Node, mask: Node | None, scale: float | None, grouped: bool
) -> tuple[Node, Node, list[Node], float]:
    """The keys, values, additive mask and scale that the arguments stand for."""
    if grouped:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    if mask is not None and not mask.inexact:
        mask = p.where(mask, p.like(0, query), -math.inf)
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    return key, value, [] if mask is None else [mask], scale


@lowering(aten.scaled_dot_product_attention)
def _scaled_dot_product_attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    key, value, masks, scale = _operands(query, key, value, mask, scale, enable_gqa)
    kernels = target_of(query.device).kernels
    fits = (
        (kernels.flash_attention or query.dtype in kernels.chosen_attention)
        and query.ndim == 4
        and key.shape == value.shape == p.resized(query.shape, 2, key.shape[-2])
        and 0 not in query.shape + key.shape
        and all(x.ndim <= 4 and x.dtype == query.dtype for x in masks)
        and not (causal and (masks or scale <= 0))
    )
    if not fits:
        return _attention(query, key, value, *masks, causal=causal, scale=scale)
    masks = [p.align(x, 4) for x in masks]
    masks = [p.broadcast(x, (*x.shape[:2], query.shape[2], key.shape[2])) for x in masks]
    op = FLASH if kernels.flash_attention else CHOSEN
    return op(query, key, value, *masks, causal=causal, scale=scale)[0]


def _weights_and_values(
    query: Node, key: Node, value: Node, mask: Node | None, causal: bool, *options: Any
) -> list[Node]:
    key, value, masks, scale = _operands(query, key, value, mask, *options)
    return [_weights(query, key, masks, causal, scale), widened(value)]


def _mixture(weights: Node, value: Node, like: Node) -> Node:
    return p.like(p.matmul(weights, value), like)


@decomposition(aten.scaled_dot_product_attention)
def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    **options: Any,
) -> Computed:
    """One draw in the shape of the weights, as PyTorch makes on a CPU."""
    if not dropout:
        return NotImplemented
    # The result is unused: this call has PyTorch check the arguments.
    aten.scaled_dot_product_attention.default(query, key, value, mask, 0.0, causal, **options)
    settings = (causal, options["scale"], options["enable_gqa"])
    weights, value = emit(_weights_and_values, query, key, value, mask, *settings)
    return emit(_mixture, torch.dropout(weights, dropout, True), value, query)


@decomposition(aten._nested_tensor_from_mask_left_aligned)
def _never_nested(x: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this of its mask's values, for a path no transform takes."""
    return False
