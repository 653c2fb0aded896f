"""Collectives and data-parallel wrappers inside a transform, on two ranks of this machine.

One pair of processes runs every job, since starting them takes longer than all the jobs do.
"""

import datetime
import json
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.nn import functional as differentiable
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import jetfold
from jetfold import grad, vmap


def summed(x, op=dist.ReduceOp.SUM):
    total = x.clone()
    dist.all_reduce(total, op)
    return total


def summed_later(x):
    total = x.clone()
    dist.all_reduce(total[1:], async_op=True).wait()
    return total


def broadcast(x):
    buffer = x.clone() if dist.get_rank() == 0 else torch.zeros(x.shape, dtype=x.dtype)
    dist.broadcast(buffer, 0)
    return buffer


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(parts, x)
    return torch.stack(parts)


def gathered_into_one(x):
    whole = x.new_empty(2 * len(x))
    dist.all_gather_into_tensor(whole, x.detach())
    return whole


def scattered(x):
    part = x.new_empty(2)
    dist.scatter(part, list(x.chunk(2)) if dist.get_rank() == 0 else None)
    return part


def exchanged(x):
    result = torch.empty_like(x)
    dist.all_to_all_single(result, x)
    dist.barrier()
    return result


def ring(x):
    other, received = 1 - dist.get_rank(), torch.empty_like(x)
    for work in [dist.irecv(received, other), dist.isend(x, other)]:
        work.wait()
    return received


def objects(x):
    ranks = [None, None]
    dist.all_gather_object(ranks, {"rank": dist.get_rank() + 2})
    return x * ranks[0]["rank"] * ranks[1]["rank"]


class SumBothWays(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, gradient: summed(gradient))


def world():
    return dist.group.WORLD


def as_in_pytorch(collective, mapped=True):
    def loss(x):
        return (collective(x.sin()) + x.sum()).cos().sum()

    def expected(x):
        x = x.clone().requires_grad_()
        value = loss(x)
        return torch.autograd.grad(value, x)[0], value

    def job(points):
        slope = jetfold.grad_and_value(loss)
        rows = [expected(x) for x in points]
        assert_close([slope(x) for x in points], rows)
        if mapped:
            assert_close(vmap(slope)(points), [torch.stack(x) for x in zip(*rows, strict=True)])

    return job


JOBS = {
    **{
        f.__name__: as_in_pytorch(f)
        for f in (summed, summed_later, gathered, gathered_into_one, scattered)
    },
    "exchanged": as_in_pytorch(lambda x: exchanged(x.detach())),
    "broadcast": as_in_pytorch(lambda x: broadcast(x.detach())),
    "maximum": as_in_pytorch(lambda x: summed(x.detach(), dist.ReduceOp.MAX)),
    "ring": as_in_pytorch(lambda x: ring(x.detach()), mapped=False),
    "objects": as_in_pytorch(objects),
    "custom function": as_in_pytorch(SumBothWays.apply),
    "nn.functional": as_in_pytorch(lambda x: differentiable.all_reduce(x)),
    "functional gather": as_in_pytorch(lambda x: funcol.all_gather_tensor(x, 0, world())),
    "functional sum": as_in_pytorch(lambda x: funcol.all_reduce(x, "sum", world())),
    "functional maximum": as_in_pytorch(lambda x: funcol.all_reduce(x.detach(), "max", world())),
}


def job(f):
    JOBS[f.__name__] = f


@job
def a_hessian_by_this_ranks_own_terms(points):
    x, total = points[0], summed(points[0].sin().sum())
    expected = 2 * torch.outer(x.cos(), x.cos()) - 2 * total * torch.diag(x.sin())
    assert_close(jetfold.hessian(lambda t: summed(t.sin().sum()) ** 2)(x), expected)


@job
def a_tensor_from_outside_receives_its_sum(points):
    count = torch.ones(())
    vmap(lambda x: dist.all_reduce(count) or x)(points[: 2 + dist.get_rank()])
    assert count == 2


@job
def a_wrong_derivative_is_refused(points):
    with pytest.raises(jetfold.UnsupportedError, match=r"custom autograd\.Function"):
        grad(lambda x: summed(x, dist.ReduceOp.MAX).sum())(points[0])


@job
def batches_of_different_lengths_are_refused(points):
    with pytest.raises(RuntimeError, match="from 2 to 3 samples"):
        vmap(summed)(points[: 2 + dist.get_rank()])


class Slopes(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 1).double()

    def forward(self, points):
        return vmap(grad(lambda x: self.layer(x).tanh()[0]))(points).square().sum()


def wrapping(wrap):
    def job(points):
        alone, wrapped = Slopes(), wrap(Slopes())
        for _ in range(3):
            for module in (alone, wrapped):
                module.zero_grad()
                module(points).backward()
            found = next(wrapped.parameters()).grad
            found = found.full_tensor() if hasattr(found, "full_tensor") else found
            assert_close(found, summed(alone.layer.weight.grad) / 2)
        with pytest.raises(jetfold.UnsupportedError, match="inside the forward of the wrapped"):
            grad(wrap(Slopes()))(points)

    return job


def sharded(module):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))


JOBS["DDP"], JOBS["FSDP"] = wrapping(DistributedDataParallel), wrapping(sharded)


def one_rank(rank, folder):
    warnings.simplefilter("ignore")
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=2, rank=rank)
    failures = {}
    for name, run in JOBS.items():
        torch.manual_seed(rank)
        try:
            run(torch.randn(3, 4, dtype=torch.float64))
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names Linux's loopback")
def test_every_job_on_two_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__, str(tmp_path)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-2000:]
    for rank in range(2):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())


if __name__ == "__main__":
    torch.multiprocessing.start_processes(one_rank, sys.argv[1:], 2, start_method="fork")
