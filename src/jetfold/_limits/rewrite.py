"""Finding the norms and the decompositions whose derivatives need limits, and treating them."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch

from jetfold import _primitives as p
from jetfold._autodiff.staged import MAPPED
from jetfold._graph import Node, Nodes, ancestors, between, consumers
from jetfold._limits.decompositions import DECOMPOSITIONS
from jetfold._limits.enclosed import ENCLOSED, lowered_again
from jetfold._limits.modes import functions_of_vectors, modes_used
from jetfold._limits.norms import is_near_zero, smooth_norms
from jetfold._limits.opening import opened
from jetfold._limits.orders import Orders
from jetfold._limits.spectra import SPECTRA, smooth_spectrum
from jetfold._limits.squares import is_flat, is_kink, is_norm
from jetfold._limits.ties import any_of
from jetfold._limits.vectors import is_tied, smooth_vectors


class Limited(NamedTuple):
    exact: Callable[[], list[Node]]
    """The outputs with the terms that give their limits. They are built late: few programs ask."""
    plain: list[Node]
    """The outputs without the terms."""
    flags: list[Node]
    """Boolean, and part of the plain graph. While all are false, the terms add nothing.

    There are none if the graph needs no terms, or has no way to tell when it does."""

    def watched(self) -> list[Node]:
        """The outputs, and last one flag that says whether they lack any terms."""
        outputs = self.plain if self.flags else self.exact()
        flag = p.scalar(False, torch.bool, outputs[0].device)
        for own in self.flags:
            flag |= p.like(any_of(own), flag)
        return [*outputs, flag]


def has_singular_points(outputs: Nodes) -> bool:
    singular = {*DECOMPOSITIONS, ENCLOSED}
    return any(node.op in singular or is_kink(node) for node in ancestors(outputs))


def take_limits(outputs: Nodes, tracked: Collection[Node] = (), later: int = 1) -> Limited:
    """The planned graph will be differentiated by the `tracked` inputs, `later` more times."""
    orders_in = functools.partial(Orders, tracked=tracked, later=later)

    @functools.cache
    def with_norms(*outputs: Node) -> tuple[list[Node], list[Node], list[Node]]:
        start = opened(outputs, _sources(ancestors(outputs), orders_in(outputs)))
        return start, *smooth_norms(start, _norms(ancestors(start), orders_in(start)))

    plain, flags = lowered_again(outputs, orders_in, may_watch=True)
    start, _, norms = with_norms(*plain)
    nodes, orders = ancestors(start), orders_in(start)
    spectra, users, ends = _spectra(nodes, orders), consumers(nodes), set(start)
    bases = {x: k for x, k in _bases(nodes, orders).items() if functions_of_vectors(x, users, ends)}
    singular = [*norms, *spectra, *bases]

    @functools.cache
    def exact() -> list[Node]:
        whole = lowered_again(outputs, orders_in, may_watch=False)[0] if flags else plain
        return _smooth_ties(with_norms(*whole)[1], orders_in) if singular else whole

    written = ancestors(plain)
    if not set(written).issuperset(singular):
        return Limited(exact, plain, [])
    tests = [*flags, *(is_near_zero(x, orders.of(x)) for x in norms)]
    # A second derivative of one vector passes through all the others.
    tests += [is_tied(x, modes_used(x, users, ends) if k == 1 else None) for x, k in bases.items()]
    tests += [SPECTRA[whole.op].is_near(whole, order) for whole, order in spectra.items()]
    return Limited(exact, plain, _gathered(tests, [x for x in written if x.op is MAPPED]))


def _sources(nodes: Nodes, orders: Orders) -> list[Node]:
    return [*_norms(nodes, orders), *_spectra(nodes, orders), *_bases(nodes, orders)]


def _smooth_ties(outputs: list[Node], orders_in: Callable[[Nodes], Orders]) -> list[Node]:
    """The last decomposition comes first, since treating one replaces the nodes that follow it.

    The functions of vectors no longer read it then, which may leave only functions of its values.
    """
    for whole, order in reversed(_bases(ancestors(outputs), orders_in(outputs)).items()):
        outputs = smooth_vectors(outputs, whole, order)
    orders = orders_in(outputs)
    for whole, order in reversed(_spectra(ancestors(outputs), orders).items()):
        outputs = smooth_spectrum(outputs, whole, order, not orders.is_tracked(whole))
    return outputs


def _norms(nodes: Nodes, orders: Orders) -> dict[Node, int]:
    """A flat norm already gives the limit of a first derivative, which is zero."""
    return {x: orders.of(x) for x in nodes if is_norm(x) and orders.of(x) > is_flat(x)}


def _decompositions(nodes: Nodes, orders: Orders) -> Iterator[tuple[Node, int, int]]:
    """Each with the order of its values, and that of its vectors."""
    live = set(nodes)
    for whole in (x for x in nodes if x.op in DECOMPOSITIONS and x.args[0].size):
        counts = [orders.of(part) if part in live else 0 for part in whole.unpack()]
        yield whole, counts.pop(DECOMPOSITIONS[whole.op].part), max(counts)


def _spectra(nodes: Nodes, orders: Orders) -> dict[Node, int]:
    """The decompositions of which only the values are differentiated twice, with that order."""
    return {
        whole: values
        for whole, values, vectors in _decompositions(nodes, orders)
        if whole.op in SPECTRA and values > 1 >= vectors
    }


def _bases(nodes: Nodes, orders: Orders) -> dict[Node, int]:
    """The decompositions whose vectors are differentiated, with that order."""
    return {whole: vectors for whole, _, vectors in _decompositions(nodes, orders) if vectors}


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
