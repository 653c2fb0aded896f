"""Gathering the derivatives that can share one pass into one node.

In `grad(u, 0)(t, x) - grad(grad(u, 1), 1)(t, x)`, the user's function was traced twice, each time
on variables of its own: u(T, x) and u(t, X). Both become u(T′, X′) on shared variables, and so one
output of one node. Use analysis can then see that only ∂t - ∂x² is read.

Derivatives are gathered if their functions have work in common, and if equally many derivatives
come before each of them, since then neither can depend on the other.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.staged import ELEMENT, JACOBIAN, MAPPED
from jetfold._graph import (
    Node,
    Nodes,
    Results,
    ancestors,
    between,
    carry_over,
    rebuild,
    rewrite,
    source,
)
from jetfold._planner.derivative import (
    ALONG,
    DERIVATIVE,
    TRANSFORMS,
    Block,
    Single,
    Site,
    has_barrier,
    is_block,
    may_change_mode,
    single,
    split,
)
from jetfold._planner.forms.nesting import FEW_INPUTS

_SOURCES = (p.VARIABLE, ELEMENT)
_Point = tuple[Node, int]
"""A value, and a count that tells apart the variables of one function that stand for it."""


class _Function(NamedTuple):
    output: Node
    variables: tuple[Node, ...]


def gather_sites(outputs: Nodes) -> list[Node]:
    nodes = ancestors(outputs)
    if not any(node.op is DERIVATIVE for node in nodes):
        return list(outputs)
    scopes = _Scopes(nodes)
    # With a variable that no transform uses any more, equal functions would differ.
    unused = lambda node, args: args[0] if node.op is p.VARIABLE and scopes.is_dead(node) else None
    outputs = rewrite(outputs, unused)
    nodes = ancestors(outputs)
    scopes = _Scopes(nodes)
    done: dict[Node, Results] = {}
    for number, parts in enumerate(_groups(nodes)):
        blocks = {part: _carried_over(single(part), done) for part in parts}
        around = {part: scopes.around(part) for part in parts}
        source.line = parts[0].line
        gathered = _site(blocks, around, number).node().unpack()
        done.update((part, p.like(new, part)) for part, new in zip(parts, gathered, strict=True))
    return carry_over(outputs, done)


def _carried_over(block: Single, done: dict[Node, Results]) -> Single:
    variables, axes = (tuple(carry_over(nodes, done)) for nodes in block[1:])
    return Single(carry_over([block.output], done)[0], variables, axes)


@dataclass(frozen=True)
class _Around:
    """The variables and elements of the transforms that enclose a node. They keep their names when
    they are rebuilt, so that is how they are known."""

    bits: Mapping[object, int]
    mask: int

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        return node.op in _SOURCES and bool(self.mask & self.bits.get(_name(node), 0))


def _name(node: Node) -> object:
    return node.op, node.params["name"]


class _Scopes:
    def __init__(self, nodes: Nodes) -> None:
        self.bits: dict[object, int] = {}
        self.masks: dict[Node, int] = {}
        for node in reversed(nodes):
            mask = inside = self.masks.get(node, 0)
            count = node.params["count"] if node.op in TRANSFORMS else 0
            for x in node.args[count:] if count else ():
                if x.op in _SOURCES:
                    inside |= self.bits.setdefault(_name(x), 1 << len(self.bits))
            for position, arg in enumerate(node.args):
                self.masks[arg] = self.masks.get(arg, 0) | (inside if position < count else mask)

    def is_dead(self, variable: Node) -> bool:
        return _name(variable) not in self.bits

    def around(self, node: Node) -> _Around:
        return _Around(self.bits, self.masks.get(node, 0))


class _Level(NamedTuple):
    height: int
    """The longest chain of derivatives that ends here."""
    samples: frozenset[Node]
    """The elements that it depends on. What lies outside a `vmap` must not come to read them."""


def _levels(nodes: Nodes) -> dict[Node, _Level]:
    levels: dict[Node, _Level] = {}
    for node in nodes:
        below = [levels[arg] for arg in node.args]
        height = (node.op in (JACOBIAN, DERIVATIVE)) + max((x.height for x in below), default=0)
        samples = frozenset[Node]().union(*(x.samples for x in below))
        if node.op is MAPPED:
            samples -= set(split(node)[1])
        levels[node] = _Level(height, samples | {node} if node.op is ELEMENT else samples)
    return levels


def _groups(nodes: Nodes) -> list[list[Node]]:
    """The blocks of each site, with those of inner sites first."""
    level = _levels(nodes)
    bare: dict[Node, Node] = {}
    rewrite(nodes, lambda node, args: args[0] if node.op is p.VARIABLE else None, bare)

    def work(whole: Node) -> set[tuple[_Level, Node]]:
        site = split(whole)
        path = between([x for x in site[1] if x.op is p.VARIABLE], site[0])
        own = [x for x in path if not x.op.view and x.op not in TRANSFORMS]
        return {(level[whole], bare[x]) for x in (*own, *site[0]) if not x.parts}

    def points(wholes: Iterable[Node]) -> set[Node]:
        return {bare[x] for whole in wholes for x in split(whole)[1] if x.op is p.VARIABLE}

    group_of: dict[tuple[_Level, Node], list[Node]] = {}
    works = {node: work(node) for node in nodes if node.op is DERIVATIVE}
    for whole, own_work in works.items():
        met = {id(group): group for key in own_work if (group := group_of.get(key))}
        group, *others = [*met.values(), [whole]]
        for member in [x for other in others for x in other] or [whole]:
            group_of.update(dict.fromkeys(works[member], group))
        group += [x for other in others for x in other]
    levels = {level[whole] for whole in works}
    for whole in (x for x in nodes if x.op is JACOBIAN and level[x] in levels):
        shared = [group_of[key] for key in work(whole) if key in group_of]
        if shared and may_change_mode(whole):
            group = min(shared, key=lambda group: group[0].serial)
            if sum(x.size for x in points([whole]) - points(group)) <= FEW_INPUTS:
                group.append(whole)
    groups = {whole: id(group) for group in group_of.values() for whole in group}
    parts: dict[int, list[Node]] = {}
    for node in nodes:
        if is_block(node) and node.args[0] in groups:
            parts.setdefault(groups[node.args[0]], []).append(node)
    return sorted(parts.values(), key=lambda own: level[own[0]].height)


def _site(blocks: Mapping[Node, Single], around: Mapping[Node, _Around], number: int) -> Site:
    functions = {(_Function(*block[:2]), around[part].mask): part for part, block in blocks.items()}
    points = {key: _points(key[0].variables, around[part]) for key, part in functions.items()}
    shared = {
        point: p.VARIABLE(point[0], name=(number, k))
        for k, point in enumerate(dict.fromkeys(x for own in points.values() for x in own.values()))
    }
    rebased = {
        key: _rebased(key[0].output, points[key], shared, around[part])
        for key, part in functions.items()
    }
    outputs = list(dict.fromkeys(rebased.values()))
    axes = {x: k for k, x in enumerate(shared.values())}
    found = []
    for part, block in blocks.items():
        key = (_Function(*block[:2]), around[part].mask)
        renamed = [_renamed(axis, points[key], shared) for axis in block.axes]
        places = tuple(axes.setdefault(axis, len(axes)) for axis in renamed)
        found.append(Block(outputs.index(rebased[key]), places))
    return Site(outputs, list(axes), found)


def _points(variables: Nodes, around: Container[Node]) -> dict[Node, _Point]:
    seen: Counter[Node] = Counter()
    points = {}
    for x in variables:
        value = x
        while value.op is p.VARIABLE and value not in around:
            value = value.args[0]
        points[x] = (value, seen[value])
        seen[value] += 1
    return points


def _renamed(axis: Node, points: Mapping[Node, _Point], shared: Mapping[_Point, Node]) -> Node:
    if axis.op is p.VARIABLE:
        return shared[points[axis]]
    count = 1 if axis.op is ALONG else len(axis.args)
    variables = [shared[points[x]] for x in axis.args[:count]]
    return axis.op(*variables, *axis.args[count:], **axis.params)


def _rebased(
    output: Node,
    points: Mapping[Node, _Point],
    shared: Mapping[_Point, Node],
    around: Container[Node],
) -> Node:
    """A function of its own variables, as the same function of the shared ones.

    It may read another function's point too. No block of this one differentiates by that point, so
    it may as well read the shared variable, and the two functions then merge.
    """
    own = {x: shared[point] for x, point in points.items()}
    values = {value for value, _ in points.values()}
    borrowed = {value: x for (value, k), x in shared.items() if k == 0 and value not in values}
    for value, x in list(borrowed.items()):  # a reshape of the point has simplified past it
        if value.op is p.RESHAPE and value.args[0] not in values:
            borrowed.setdefault(value.args[0], p.reshape(x, value.args[0].shape))
    if has_barrier(list(borrowed), [output]):
        borrowed = {}
    inside = set(between(own, [output]))
    since = min(x.serial for x in (*values, *borrowed))
    nodes = ancestors([output], {*own, *values, *borrowed}, since)
    needed = {x for node in nodes if node.op in TRANSFORMS for x in split(node)[1]}
    done = {x: x for x in values} | own
    done.update((x, new) for x, new in borrowed.items() if x not in needed or x.op not in _SOURCES)
    for node in (x for x in nodes if x not in done):
        source.line = node.line
        args = [done.get(arg, arg) for arg in node.args]
        if node in around and node not in inside:  # its transform knows it as it is
            done[node] = node
        elif node.op is p.VARIABLE and node not in needed and node not in around:
            done[node] = args[0]
        else:
            done[node] = rebuild(node, args)
    return done.get(output, output)
