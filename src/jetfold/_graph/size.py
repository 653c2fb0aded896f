"""The tag that marks a mapped axis, so that the scheduler can cut it into tiles.

The outermost mapped axis of N points has the size `N * TAG` in the graph. No real size is a
multiple of so large a prime, so the tag survives any product of sizes (a reshape, a stride, a
group count), and shape rules need nothing but integer arithmetic. Generated code replaces each
multiple with the matching multiple of the tile's length. The one thing that a rule must not do is
use a size that may be tagged as a *value*, or loop over it.
"""

TAG = 2**40 + 15


def is_tagged(size: int) -> bool:
    """Whether a size, or a product of sizes, includes a mapped axis."""
    return size >= TAG and size % TAG == 0


def measure(size: int) -> int:
    """A size, or a product of sizes, without its tag."""
    return size // TAG if size >= TAG and size % TAG == 0 else size


NOMINAL = 1024 * TAG
"""The size of a mapped axis whose length is a run-time parameter. Plans assume 1,024 points."""
