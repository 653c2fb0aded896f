"""The record of what later stages need to know about a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from jetfold._graph import LEAF, Node, typical


class Costs(NamedTuple):
    """Times, each as the number of a matrix product's operations that would take as long."""

    per_entry: float
    """Streaming one entry through memory."""
    per_call: float
    """Calling a kernel."""
    per_row: float
    """The entries' worth that a row costs, where a broadcast keeps a kernel from running flat."""


class Tiles(NamedTuple):
    """What makes a tile fast on a device. Sizes are in bytes."""

    typical_value: int
    """The best size for a tile's typical value: in a CPU's cache, or enough to fill a GPU."""
    moved_per_shared: int
    """Every tile reads the shared weights again, so it should move this many times their bytes,
    even if its values then grow past that size."""
    working_set: int
    """All of a tile's values together should fit in this much."""
    kept: int
    """Beyond this, a batch that can be tiled is computed again for its backward pass."""
    share: int
    """A tile, and what a call keeps, each take at most one part in this many of the budget."""


class Kernels(NamedTuple):
    """Which of two equal ways to compute an operation suits the device."""

    flash_attention: bool
    """Attention runs on PyTorch's flash kernel for the CPU, and does not form all of its scores."""
    chosen_attention: tuple[torch.dtype, ...]
    """The dtypes in which it runs instead on a fused kernel that PyTorch chooses."""
    fused_recurrent: bool
    """A recurrent layer's value and first derivative run on PyTorch's kernel, and not unrolled."""
    patch_taps: int
    """A convolution with at most this many taps may run as a matrix product of its patches."""
    heavy_weight: int
    """From this many entries on, repacking a convolution's weight can rival its arithmetic."""
    grouped_channels_last: bool
    """Group normalisation has a kernel that takes images with their channels last."""
    exact_column: int | None
    """Batch normalisation loses digits in a column longer than this. `None` means never."""
    float64: bool
    """A kernel may widen to float64 where float32 would cancel."""
    lenient_irfft: bool
    """A real inverse FFT ignores the part of a spectrum that is not Hermitian."""
    fused_dropout: bool
    """PyTorch draws a dropout mask inside one kernel, and not as a tensor of its own."""
    log_sigmoid_buffer: bool
    """`log_sigmoid_forward` gives a second result as large as its first, and not an empty one."""
    lstsq_driver: str
    """The driver that `torch.linalg.lstsq` takes by default."""


@dataclass(frozen=True)
class Target:
    """A device's costs, memory, tile sizes and choices of kernel. `target_of` finds it."""

    name: str
    costs: Costs
    kernels: Kernels
    tiles: Tiles
    capacity: Callable[[], int]
    """The device's memory, in bytes."""
    room: Callable[[], int] | None
    """The most that a call may take of that at present, or `None` if the memory is the host's."""
    stacked_weight: int
    """From this many entries on, the vectors that meet a weight are faster as one product. A
    smaller weight is cheap to read again."""
    full_side: int
    """A batch of matrix products runs at full speed if no side of theirs is shorter than this.
    Thinner ones take about as long as if they were padded to it."""

    def cost(self, node: Node) -> float:
        """The time that a node takes, in the unit of `Costs`."""
        if node.op is LEAF:
            return 0.0
        per_entry, per_call, per_row = self.costs
        if node.op.view:
            return per_call / 2
        size, operands = typical(node.size), [typical(arg.size) for arg in node.args]
        entries: float = size + sum(operands)
        if node.op.elementwise and any(x.size not in (0, 1, node.size) for x in node.args) and size:
            row = next(length for length in reversed(node.shape) if length != 1)
            entries += per_row * (size // typical(row))
        arithmetic = typical(node.op.flops(node)) if node.op.flops else 0
        return per_call + per_entry * entries + arithmetic
