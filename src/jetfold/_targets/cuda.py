"""A CUDA GPU. Every cost and threshold here is an estimate: none was measured on a GPU.

The costs assume a large card: 2·10¹³ operations a second in float32, 1.6 TB a second from memory,
and 5 µs to launch a kernel. The two thresholds at the end are the CPU's.
"""

from jetfold._targets.target import Costs, Kernels, Target

COSTS = Costs(per_entry=50, per_call=100_000_000, per_row=0)


def target(capacity: int) -> Target:
    """For a card with `capacity` bytes of memory."""
    return Target(
        name="cuda",
        costs=COSTS,
        kernels=Kernels(
            fused_attention=False,
            patch_taps=0,  # cuDNN chooses its own algorithm
            heavy_weight=1 << 63,
            grouped_channels_last=False,
            exact_column=None,
            float64=True,
            fused_dropout=True,
            log_sigmoid_buffer=False,
            lstsq_driver="gels",
        ),
        cache=None,
        capacity=capacity,
        largest_budget=capacity // 2,
        symmetric_terms=96,
        stacked_weight=256 * 256,
    )
