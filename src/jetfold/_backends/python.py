"""Straight-line Python for a graph. Layouts are chosen here, and dead buffers are written over."""

import functools
import itertools
import linecache
import re
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch

from jetfold import _primitives as p
from jetfold._graph import (
    LEAF,
    PART,
    Graph,
    Node,
    Shape,
    Size,
    Symbol,
    asymptotic,
    owner,
    symbols_in,
    typical,
)
from jetfold._kernels import dense
from jetfold._kernels.routes import Fold, Operand, plan
from jetfold._rewrites.peephole import AFFINE, Target, fuse_pairs
from jetfold._schedule import layout, order
from jetfold._schedule.layout import Strides
from jetfold._schedule.remat import within_budget
from jetfold._schedule.tiling import LOOP

LITERALS = (type(None), bool, int, float, str, torch.dtype, Size)
"""The types whose `repr` says all that there is to them."""
_SMALL = 4096
"""Constants up to this size are computed once, and layouts up to it do not matter."""
_TAKES_NUMBER = {p.ADD, p.SUB, p.MUL, p.DIV, p.POW, p.EQ, p.NE, p.LT, p.LE, p.GT, p.GE}
_OWN_KERNELS = {p.CONTRACT, AFFINE, p.SUM, p.EMBED, p.CONCAT}
_file_numbers = itertools.count()


class Copy(NamedTuple):
    """A copy made only to change a layout."""

    node: Node
    reason: str


class Code:
    """`function(n, *inputs)` gives the outputs. `n` is the value of the symbol `unit`.

    A graph with given symbols also needs their values, as the keyword argument `sizes`.

    Only eager code writes in place and keeps constants. `mm`, if given, runs the larger products.
    Each of the first `owned` outputs is contiguous, and shares memory with nothing else.
    """

    def __init__(
        self,
        graph: Graph,
        strides: Sequence[Strides | None],
        unit: int | None = None,
        *,
        target: Target = "eager",
        owned: int = 0,
        budget: int | None = None,
        mm: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        self.unit, self.eager = unit, target == "eager"
        self._symbols = dict.fromkeys(unit.symbols if isinstance(unit, Size) else (), "n")
        self.outputs = fuse_pairs(graph.outputs, target)
        self.order = order.schedule(self.outputs)
        if budget is not None:
            self.order, self.outputs = within_budget(self.order, self.outputs, budget)
        self._given: dict[Symbol, None] = {}
        self.copies: list[Copy] = []
        self._namespace: dict[str, object] = {"torch": torch, "bmm": dense.bmm}
        self._namespace["mm"] = mm or (dense.mm if self.eager else None)
        self._objects: dict[int, str] = {}
        self._names = {node: f"x{i}" for i, node in enumerate(graph.inputs)}
        self.strides = {
            node: layout.packed(node.shape, given)
            if given is None or symbols_in(node.shape)
            else given
            for node, given in zip(graph.inputs, strides, strict=True)
        }
        self._constants: set[Node] = set()
        self._whole: set[Node] = set()
        self._last = order.last_uses(self.order, self.outputs)

        setup, body = self._statements()
        claimed = {owner(node) for node in self.outputs[owned:]}
        results = [self._own(node, claimed) for node in self.outputs[:owned]]
        results += [self._names[node] for node in self.outputs[owned:]]
        header = (
            f"def program({', '.join(['n', *(self._names[x] for x in graph.inputs)])}, sizes=()):"
        )
        body[:0] = [f"{symbol} = sizes[{symbol.index}]" for symbol in self._given]
        lines = [header, *(f"    {line}" for line in body), f"    return [{', '.join(results)}]"]
        self.source = "\n".join([*setup, *lines, ""])

    @functools.cached_property
    def function(self) -> Callable[..., list[torch.Tensor]]:
        name = f"<jetfold program {next(_file_numbers)}>"
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(True), name)
        namespace = dict(self._namespace)
        with torch.inference_mode(False):
            exec(compile(self.source, name, "exec"), namespace)
        program = cast("Callable[..., list[torch.Tensor]]", namespace.pop("program"))
        weakref.finalize(program, linecache.cache.pop, name, None)
        return program

    def _statements(self) -> tuple[list[str], list[str]]:
        final = {arg: position for position, node in enumerate(self.order) for arg in node.args}
        for node in self.outputs:
            final.pop(node, None)
        setup: list[str] = []
        body: list[str] = []
        shown = None
        for position, node in enumerate(self.order):
            if node.op is LEAF:
                continue
            small = asymptotic(node.size) <= _SMALL and node.op.fusible and not node.parts
            if (
                self.eager
                and small
                and not symbols_in(tuple(node.params.values()))
                and self._constants.issuperset(node.args)
            ):
                self._constants.add(node)
            constant = node in self._constants
            name = self._names[node] = f"{'c' if constant else 'v'}{position}"
            line = f"{name} = {self._expression(node, position)}"
            if node.line is not None and node.line != shown:
                line, shown = f"{line}  # {node.line}", node.line
            (setup if constant else body).append(line)
            dead = [
                self._names[arg]
                for arg in dict.fromkeys(node.args)
                if final.get(arg) == position and self._names[arg][0] == "v"
            ]
            if dead:
                body.append(f"del {', '.join(dead)}")
        return setup, body

    def _expression(self, node: Node, position: int) -> str:
        op, args = node.op, [self._names[arg] for arg in node.args]
        self.strides[node] = layout.packed(node.shape)
        if op in _OWN_KERNELS or op.elementwise:
            self._whole.add(node)
        if op is PART:
            return f"{args[0]}[{node.params['index']}]"
        if op.view:
            return self._view(node, args)
        if op.elementwise:
            return self._elementwise(node, args, position)
        if op in (p.CONTRACT, AFFINE):
            return self._contraction(node, args)
        if op is p.SUM and node.inexact:
            return f"{args[0]}.sum({node.params['dim']})"
        if op is LOOP:
            return self._call(node, [*args, "sizes=sizes"])
        if op is p.CONCAT:
            return f"torch.cat([{', '.join(args)}], {node.params['axis']})"
        return self._call(node, args)

    def _call(self, node: Node, args: list[str]) -> str:
        keywords = [f"{name}={self._literal(value)}" for name, value in node.params.items()]
        kernel = self._bind(node.op.kernel, node.op.name)
        return f"{kernel}({', '.join(args + keywords)})"

    def _view(self, node: Node, args: list[str]) -> str:
        op, x, params = node.op, node.args[0], node.params
        strides = layout.of_view(node, self.strides[x])
        if strides is None:
            self.copies.append(Copy(node, "a reshape merges axes that are not adjacent in memory"))
        else:
            self.strides[node] = strides
        if x in self._whole and op in (p.RESHAPE, p.PERMUTE, p.TO_TILES, p.FROM_TILES):
            self._whole.add(node)
        if op in (p.TO_TILES, p.FROM_TILES):
            return args[0]
        if op is p.RESHAPE:
            return f"{args[0]}.reshape({self._literal(node.shape)})"
        if op is p.BROADCAST:
            return f"{args[0]}.expand({self._literal(node.shape)})"
        if op is p.PERMUTE:
            return f"{args[0]}.permute({params['dims']})"
        if op is p.SLICE and params["step"] == 1:
            window = params["axis"], params["start"], params["count"]
            return f"{args[0]}.narrow{self._literal(window)}"
        return self._call(node, args)

    def _takes_number(self, node: Node) -> bool:
        """Elsewhere a constant tensor is better: PyTorch would wrap the number on every call."""
        return (
            node.op in _TAKES_NUMBER
            and node.args[1].op is p.SCALAR
            and node.args[0].op is not p.SCALAR
            and (node.op is p.POW or node.args[0].dtype.itemsize < 4 or not self.eager)
        )

    def _elementwise(self, node: Node, args: list[str], position: int) -> str:
        if self._takes_number(node):
            args[1] = self._literal(node.args[1].params["value"])
        full = [arg for arg in node.args if arg.shape == node.shape]
        full.sort(key=lambda arg: arg.op is p.BROADCAST)  # it has no layout to hand on
        for arg in full if self.eager and node not in self._constants else ():
            root = owner(arg)
            alone = all(x is arg or owner(x) is not root for x in node.args)
            spent = (
                arg in self._whole and root not in self._constants and self._last[root] == position
            )
            if spent and alone and arg.type == node.type:
                self.strides[node] = self.strides[arg]
                return self._call(node, [*args, f"out={self._names[arg]}"])
        if full:
            self.strides[node] = layout.packed(node.shape, self.strides[full[0]])
        natural = all(layout.descends(arg.shape, self.strides[arg]) for arg in node.args)
        if not natural and asymptotic(node.size) > _SMALL and (full[:1] != [node.args[0]]):
            # PyTorch would copy the order of the first operand, however small that is.
            if not self.eager:
                self.strides[node] = layout.packed(node.shape)
                odd = [not layout.descends(x.shape, self.strides[x]) for x in node.args]
                return self._call(
                    node, [a + ".contiguous()" * o for a, o in zip(args, odd, strict=True)]
                )
            shape, strides = self._literal(node.shape), self._literal(self.strides[node])
            options = f"dtype={node.dtype}, device={self._literal(node.device)}"
            args = [*args, f"out=torch.empty_strided({shape}, {strides}, {options})"]
        return self._call(node, args)

    def _contraction(self, node: Node, args: list[str]) -> str:
        labels = node.params["labels"]
        left, right = (
            Operand(labels[i], node.args[i].shape, self.strides[node.args[i]]) for i in (0, 1)
        )
        # Only a mapped operand that meets a shared one hands its layout on. Any other product, such
        # as a weight's gradient, comes out in the order that was asked for.
        as_asked = node.args[0].batched == node.args[1].batched
        route = plan(left, right, labels[2], follow_result=as_asked)
        first, second = (1, 0) if route.swap else (0, 1)
        operands = [
            self._folded(node, node.args[i], args[i], fold)
            for i, fold in ((first, route.first), (second, route.second))
        ]
        fused_bias = node.op is AFFINE and route.kernel == "mm" and not route.swap
        if route.kernel == "bmm":
            text = f"{'bmm' if self.eager else 'torch.bmm'}({', '.join(operands)})"
        elif self._namespace["mm"] and typical(p.contraction_flops(node)) > 2 * _SMALL:
            text = f"mm({', '.join(operands + args[2:] * fused_bias)})"
        elif fused_bias:
            text = f"torch.addmm({', '.join(args[2:] + operands)})"
        else:
            text = f"torch.mm({', '.join(operands)})"
        if route.unfolded != route.product:
            text += f".view({self._literal(route.unfolded)})"
        if route.permutation != tuple(range(node.ndim)):
            text += f".permute({route.permutation})"
        strides = layout.packed(route.unfolded)
        self.strides[node] = tuple(strides[axis] for axis in route.permutation)
        if node.op is AFFINE and not fused_bias:
            text += f".{'add_' if self.eager else 'add'}({args[2]})"
        return text

    def _folded(self, product: Node, x: Node, text: str, fold: Fold) -> str:
        shape: Shape = tuple(x.shape[axis] for axis in fold.permutation)
        if fold.permutation != tuple(range(x.ndim)):
            text += ".t()" if x.ndim == 2 else f".permute({fold.permutation})"
        if fold.shape != shape:
            text += f".reshape({self._literal(fold.shape)})"
        if fold.copies:
            self.copies.append(
                Copy(product, f"the axes of the operand {x} do not fold into a matrix")
            )
            text += ".contiguous()"
        return text if fold.expand is None else f"{text}.expand({self._literal(fold.expand)})"

    def _own(self, node: Node, claimed: set[Node]) -> str:
        root, name, view = owner(node), self._names[node], node
        while view is not root and view.op in (p.RESHAPE, p.PERMUTE, p.TO_TILES, p.FROM_TILES):
            view = view.args[0]
        if view is not root or root.op is LEAF or root in self._constants or root in claimed:
            return f"{name}.clone(memory_format=torch.contiguous_format)"
        claimed.add(root)
        if not layout.is_contiguous(node.shape, self.strides[node]):
            self.copies.append(
                Copy(node, f"the result {node} is computed with its axes in another order")
            )
        return f"{name}.contiguous()"

    def _literal(self, value: object) -> str:
        if isinstance(value, Size):
            for symbol in value.symbols:
                found = symbols_in(symbol.length) if symbol.mapped else [symbol]
                self._given.update(dict.fromkeys(() if symbol in self._symbols else found))
            return value.spelt(self._symbols)
        if isinstance(value, tuple) and type(value) is not tuple and symbols_in(value):
            return f"{self._bind(type(value), 'record')}{self._literal(tuple(value))}"
        if type(value) is tuple:
            return f"({', '.join(map(self._literal, value))}{',' * (len(value) == 1)})"
        if isinstance(value, torch.device):
            name = re.sub(r"\W", "_", str(value))
            self._namespace[name] = value
            return name
        text = repr(value)
        if type(value) in LITERALS and text not in ("inf", "-inf", "nan"):
            return text
        return self._bind(value, type(value).__name__.lower())

    def _bind(self, value: object, hint: str) -> str:
        """The name under which the code sees an object."""
        public = getattr(value, "__name__", "")
        if public and getattr(torch, public, None) is value:
            return f"torch.{public}"
        if id(value) not in self._objects:
            name = re.sub(r"\W", "_", hint) + "_"
            while name in self._namespace:
                name += "_" if len(name) < 24 else str(len(self._namespace))
            self._objects[id(value)], self._namespace[name] = name, value
        return self._objects[id(value)]
