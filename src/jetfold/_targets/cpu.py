"""The CPU. These figures were measured on x86 processors, in float32."""

import functools

from jetfold._config import physical_memory
from jetfold._targets.target import Costs, Kernels, Target, Tiles

COSTS = Costs(per_entry=12, per_call=250_000, per_row=24)


def target() -> Target:
    return Target(
        name="cpu",
        costs=COSTS,
        kernels=Kernels(
            flash_attention=True,
            chosen_attention=(),
            fused_recurrent=False,
            patch_taps=64,  # forming the patches may take one copy for each tap
            heavy_weight=1 << 17,
            grouped_channels_last=True,
            exact_column=1 << 15,  # the kernel adds in order, which then costs float32 a digit
            float64=True,
            lenient_irfft=True,
            fused_dropout=False,
            log_sigmoid_buffer=True,
            lstsq_driver="gelsy",
        ),
        tiles=Tiles(
            typical_value=3 << 19,  # about a second-level cache
            moved_per_shared=4,
            working_set=56 << 20,  # beyond it, the allocator returns freed memory to the system
            kept=96 << 20,  # recomputing in the cache is faster than reading more back
            share=1,
        ),
        capacity=functools.cache(physical_memory),
        room=None,
        stacked_weight=256 * 256,
        full_side=32,
    )
