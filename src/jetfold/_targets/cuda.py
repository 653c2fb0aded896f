"""A CUDA GPU. Every cost and threshold here is an estimate: none was measured on a GPU.

The costs assume a large card: 2·10¹³ operations a second in float32, 1.6 TB a second from memory,
and 5 µs to launch a kernel. The threshold at the end is the CPU's.
"""

import torch

from jetfold._targets.target import Costs, Kernels, Target, Tiles

COSTS = Costs(per_entry=50, per_call=100_000_000, per_row=0)


def _room(device: torch.device) -> int:
    """Half of the card, halved again until that much is free.

    Code is generated for each budget, so the answer must not follow every allocation.
    """
    free, total = torch.cuda.mem_get_info(device)
    room = total // 2
    if free < room:  # PyTorch's allocator also holds blocks that no tensor uses
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    while room > max(free, 1):
        room //= 2
    return room


def target(device: torch.device) -> Target:
    return Target(
        name="cuda",
        costs=COSTS,
        kernels=Kernels(
            flash_attention=False,
            chosen_attention=(torch.float32, torch.float16, torch.bfloat16),
            fused_recurrent=torch.backends.cudnn.is_available(),
            patch_taps=0,  # cuDNN chooses its own algorithm
            heavy_weight=1 << 63,
            grouped_channels_last=False,
            exact_column=None,
            float64=True,
            lenient_irfft=False,
            fused_dropout=True,
            log_sigmoid_buffer=False,
            lstsq_driver="gels",
        ),
        tiles=Tiles(
            typical_value=32 << 20,  # reading two and writing one takes as long as twelve launches
            moved_per_shared=4,
            working_set=2 << 30,
            kept=2 << 30,
            share=4,  # a loss has several terms, and each keeps its part while the next one runs
        ),
        capacity=lambda: torch.cuda.mem_get_info(device)[1],
        room=lambda: _room(device),
        stacked_weight=256 * 256,
        full_side=32,
    )
