"""What the host must learn from a pass before it hands the results on.

A plan that changed mode needs finite results, one that assumed a tensor's values needs them
unchanged, and the user's own checks need their verdicts. An accelerator runs behind the host, and
each read waits until it has caught up. So a pass gathers all of these and reads them once.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._graph import Node


def is_read_by_host(output: Node) -> bool:
    """Whether an output only copies a vector of verdicts from an accelerator."""
    return (
        output.op is p.CONVERT
        and output.device == p.CPU != output.args[0].device
        and output.dtype is output.args[0].dtype is torch.bool
        and output.ndim == 1
    )


def read(
    finite: Sequence[Tensor | None],
    equal: Sequence[tuple[Tensor, Tensor]] = (),
    verdicts: Sequence[Tensor] = (),
) -> tuple[bool, bool, list[Tensor]]:
    """Whether all of `finite` are, whether each pair is `equal`, and the `verdicts` on the host.

    A sum is finite only if its terms are. If it overflows, a sound result is only computed again.
    """
    with _torch.bare_kernels():
        sums = [
            x.sum(dtype=torch.promote_types(x.dtype, torch.float32))
            for x in finite
            if x is not None and (x.is_floating_point() or x.is_complex()) and not x.is_meta
        ]
        given = [*sums, *(a for a, _ in equal), *verdicts]
        device = next((x.device for x in given if not x.is_cpu), None)
        if device is None:
            is_finite = all(abs(total.item()) < math.inf for total in sums)
            return is_finite, all(torch.equal(*pair) for pair in equal), list(verdicts)
        _refuse_to_wait_in_a_graph(device)
        # Times zero, a finite sum is zero and any other is NaN.
        faults = [(torch.stack(group) * 0).ne(0) for group in _by_device(sums)]
        count = sum(map(len, faults))
        faults += [a.ne(b).any().view(1) for a, b in equal]
        parts = [*faults, *verdicts]
        remote = [x.to(device) for x in parts if not x.is_cpu]
        fetched = iter(torch.cat(remote).cpu().split([len(x) for x in remote]))
        parts = [x if x.is_cpu else next(fetched).clone() for x in parts]
        failed = [flag for x in parts[: len(faults)] for flag in x.tolist()]
        return not any(failed[:count]), not any(failed[count:]), parts[len(faults) :]


def _by_device(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[x for x in tensors if x.device == device] for device in {x.device for x in tensors}]


def _refuse_to_wait_in_a_graph(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise unsupported(
            "a check of its results while a CUDA graph is being captured",
            "Set jetfold.config.check_finite = False, and give distributions validate_args=False.",
        )
