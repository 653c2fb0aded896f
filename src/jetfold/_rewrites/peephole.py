"""Pairs of nodes that one eager kernel computes in a single pass over memory."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Literal

import torch

from jetfold import _primitives as p
from jetfold._graph import (
    Node,
    Nodes,
    Primitive,
    Type,
    ancestors,
    axis_rules,
    graph_pass,
    rewrite,
    typical,
)

Target = Literal["eager", "aten", "compiler"]
"""What code is for: running as it is, tracing into plain ATen, or tracing and then fusing."""

_LONG, _THIN = 64, 16
"""A fused loop beats `bmm` if one side is this long, and the others' product this small."""


def _made(name: str, kernel: Callable[..., torch.Tensor]) -> Primitive:
    def infer(*args: Node, **_: object) -> Type:
        return args[0].type.with_shape(p.broadcast_shapes(*(arg.shape for arg in args)))

    return Primitive(name, infer, kernel, elementwise=True, axes=axis_rules.broadcasting)


ADD_PRODUCT, ADD_SCALED = _made("addcmul", torch.addcmul), _made("add_scaled", torch.add)
AFFINE = Primitive(
    "affine",
    lambda a, b, bias, labels: p.CONTRACT.infer(a, b, labels=labels),
    None,
    flops=p.contraction_flops,
)
"""A contraction plus a bias along its last axis."""


@graph_pass()
def fuse_pairs(outputs: Nodes, target: Target) -> list[Node]:
    elementwise, compiled = target == "eager", target == "compiler"
    uses = Counter(arg for node in ancestors(outputs) for arg in node.args)
    uses.update(outputs)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op is p.CONTRACT:
            return _without_blas(node, args, compiled)
        if node.op is p.MUL and elementwise and uses[node.args[0]] == 1:
            return _scaled_product(*args)
        if node.op not in (p.ADD, p.SUB) or not node.inexact:
            return None
        sign = 1 if node.op is p.ADD else -1
        for i in (1, 0) if sign == 1 else (1,):
            term, other = args[i], args[1 - i]
            if uses[node.args[i]] > 1 or term.shape != node.shape:
                continue
            if term.op is p.CONTRACT and sign == 1 and _is_bias(other, term):
                return AFFINE(*term.args, p.reshape(other, term.shape[-1:]), **term.params)
            if term.op is p.MUL and elementwise and node.dtype.itemsize > 2:
                a, b = term.args
                if b.op is p.SCALAR:
                    return ADD_SCALED(other, a, alpha=sign * b.params["value"])
                return ADD_PRODUCT(other, a, b, value=sign)
            if term.op is ADD_PRODUCT and term.args[0] is _nothing(term):
                return ADD_PRODUCT(other, *term.args[1:], value=sign * term.params["value"])
        return None

    return rewrite(outputs, rule)


def _nothing(x: Node) -> Node:
    """The one number whose addition changes no other, not even the sign of a zero."""
    return p.like(-0.0, x)


def _scaled_product(product: Node, factor: Node) -> Node | None:
    """Only for the small powers of two that derivatives bring, since the kernel scales first."""
    real = product.dtype in (torch.float32, torch.float64)
    if product.op is p.MUL and real and (value := p.value_of(factor)) in (2, -2):
        return ADD_PRODUCT(_nothing(product), *product.args, value=value)
    return None


def _is_bias(bias: Node, product: Node) -> bool:
    left, right, _ = product.params["labels"]
    one_column_axis = product.ndim > 1 and sum(label not in left for label in right) == 1
    return one_column_axis and bias.shape[-1:] == product.shape[-1:] == (bias.size,)


def _without_blas(node: Node, args: list[Node], compiled: bool) -> Node | None:
    """A batch of dot products, or of other thin ones, as an elementwise product and a sum."""
    left, right, out = node.params["labels"]
    if any(label in left and label in right for label in out):
        gains = set(left) == set(right) or (compiled and _is_thin(node))
    else:
        gains = compiled and _is_readout(node)
    if node.dtype.itemsize < 4 or not gains:
        return None
    order = [*out, *(label for label in left if label not in out)]
    a, b = (p.arrange(x, labels, order) for x, labels in zip(args, (left, right), strict=True))
    return p.sum_(a * b, range(len(out), len(order)))


def _is_readout(node: Node) -> bool:
    """Whether each sample's features meet one shared vector, so that they need not be stored."""
    operands = zip(node.args, node.params["labels"], strict=False)
    (vector, own), (features, labels) = sorted(operands, key=lambda pair: pair[0].ndim)
    return features.batched and not vector.batched and own == labels[-1:] and vector.size >= _LONG


def _is_thin(node: Node) -> bool:
    """Whether a loop can run in vectors along one long last axis, and the other sides are short."""
    left, right, out = node.params["labels"]
    sizes = p.label_sizes(node.args[0], node.args[1], left, right)
    sides = {x: typical(n) for x, n in sizes.items() if not (x in left and x in right and x in out)}
    longest = max(sides, key=sides.__getitem__)
    return (
        sides[longest] >= _LONG
        and math.prod(sides.values()) <= _THIN * sides[longest]
        and all(labels[-1] == longest for labels in (left, right, out) if longest in labels)
    )
