"""Finding the norms and the spectra whose second derivatives will be taken, and treating them."""

from collections.abc import Collection
from typing import NamedTuple

from jetfold import _primitives as p
from jetfold._autodiff.staged import MAPPED
from jetfold._graph import Node, Nodes, ancestors, between
from jetfold._limits.norms import smooth_norms
from jetfold._limits.opening import opened
from jetfold._limits.orders import Orders
from jetfold._limits.spectra import SPECTRA, smooth_spectrum
from jetfold._limits.squares import KINKS, is_norm
from jetfold._limits.ties import any_of


class Limited(NamedTuple):
    outputs: list[Node]
    """With the terms that give their limits."""
    flags: list[Node]
    """Boolean, and computed from the original graph. While all are false, the terms add nothing.

    There are none if the graph needs no terms, or has no way to tell when it does."""


def has_singular_points(outputs: Nodes) -> bool:
    return any(node.op in KINKS or node.op in SPECTRA for node in ancestors(outputs))


def take_limits(outputs: Nodes, tracked: Collection[Node] = (), later: int = 1) -> Limited:
    """The planned graph will be differentiated by the `tracked` inputs, `later` more times."""
    written, orders = ancestors(outputs), Orders(outputs, tracked, later)
    sources = [x for x in written if (is_norm(x) or x.op in SPECTRA) and orders.of(x) > 1]
    nodes, start = written, opened(outputs, sources)
    if start != list(outputs):
        nodes, orders = ancestors(start), Orders(start, tracked, later)
    norms = {x: orders.of(x) for x in nodes if is_norm(x) and orders.of(x) > 1}
    results, smoothed = smooth_norms(start, norms)
    flags = [p.eq(x, 0) for x in smoothed]

    spectra = singular = _spectra(nodes, orders)
    flags += [SPECTRA[whole.op].is_near(whole, order) for whole, order in spectra.items()]
    if spectra and smoothed:
        orders = Orders(results, tracked, later)
        spectra = _spectra(ancestors(results), orders)
    # The last comes first, since treating one replaces only the nodes that follow it.
    for whole, order in reversed(spectra.items()):
        results = smooth_spectrum(results, whole, order, not orders.is_tracked(whole))
    if results == start:
        return Limited(list(outputs), [])
    if not set(written).issuperset([*smoothed, *singular]):
        return Limited(results, [])
    maps = [node for node in written if node.op is MAPPED]
    return Limited(results, _gathered(flags, maps))


def _spectra(nodes: Nodes, orders: Orders) -> dict[Node, int]:
    """Each decomposition with the order of its values, if only they are differentiated twice."""
    found, live = {}, set(nodes)
    for whole in (x for x in nodes if x.op in SPECTRA and x.args[0].size):
        counts = [orders.of(part) if part in live else 0 for part in whole.unpack()]
        order = counts.pop(SPECTRA[whole.op].part)
        if order > 1 >= max(counts):
            found[whole] = order
    return found


def _gathered(flags: Nodes, maps: Nodes) -> list[Node]:
    """Flags as outputs: each leaves the maps that it lies in, and keeps only its first axis.

    A sum over that axis too would make a loop over tiles wait for all of them.
    """
    joined: dict[tuple[int, ...], Node] = {}
    for flag in flags:
        for node in maps:
            elements = node.args[node.params["count"] :]
            if _reads(flag, elements):
                flag = MAPPED(any_of(flag), *elements, **{**node.params, "count": 1})[0]
        flag = p.convert(any_of(flag, range(1, flag.ndim)), None, flags[0].device)
        joined[flag.shape] = joined[flag.shape] | flag if flag.shape in joined else flag
    return list(joined.values())


def _reads(x: Node, elements: Nodes) -> bool:
    """Whether `x` is computed sample by sample, and not only from the results of their map."""
    free = set(elements)
    for node in between(elements, [x]):
        closes = node.op is MAPPED and node.args[-1] in elements
        if not closes and not free.isdisjoint(node.args):
            free.add(node)
    return x in free
