"""Fixed numbers with no pattern that a program is likely to share, to test what holds for all."""

import math

from jetfold import _primitives as p
from jetfold._graph import Node, Type

_PERIOD = 2**16


def generic(type: Type, seed: int = 0) -> Node:
    """Entries between -1 and 1, from a quadratic in their places. No generator is touched."""

    def drawn(factor: int) -> Node:
        places = (p.iota(math.prod(type.shape), type.device) + 1) * factor & (_PERIOD - 1)
        residues = places * (places + 7 + 5000 * seed) & (_PERIOD - 1)
        return p.reshape(p.convert(residues, type.dtype) * (2 / _PERIOD) - 1, type.shape)

    return drawn(40503) + drawn(25733) * 1j if type.dtype.is_complex else drawn(40503)


def probe(change: Node) -> Node:
    """One real number for each matrix, which moves when the matrix does."""
    weighted = change * generic(change.type.with_shape(change.shape[-2:]))
    return p.sum_(p.convert(weighted, change.dtype.to_real()), (-2, -1))
