"""Random tensors in awkward layouts."""

import torch


def scrambled(rng, shape, dtype=torch.float64):
    """A tensor whose axes may be permuted, stepped, padded or expanded in memory."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(rng.getrandbits(32))
    order = rng.sample(range(len(shape)), len(shape))
    kinds = [rng.choice(["plain"] * 9 + ["step", "pad", "expand"]) for _ in shape]
    stored = [
        {"plain": size, "step": 2 * size, "pad": size + 1, "expand": 1}[kind]
        for size, kind in zip(shape, kinds, strict=True)
    ]
    tensor = torch.randn([stored[axis] for axis in order], dtype=dtype, generator=generator)
    tensor = tensor.permute([order.index(axis) for axis in range(len(shape))])
    cuts = {"step": slice(None, None, 2), "pad": slice(1, None)}
    return tensor[tuple(cuts.get(kind, slice(None)) for kind in kinds)].expand(shape)
