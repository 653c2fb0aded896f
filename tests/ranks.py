"""One rank of `test_distributed.py`. It holds DDP's gradients against one process's."""

import contextlib
import copy
import datetime
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import jetfold


class Poisson(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)]
        self.net, self.compiled = nn.Sequential(*layers).double(), None

    def loss(self, x):
        residual = lambda x: jetfold.hessian(self.net)(x)[0].trace() + self.net(x)[0] - x.prod()
        return jetfold.vmap(residual)(x).square().mean()

    def forward(self, x):
        return (self.compiled or self.loss)(x)


def train(rank, ranks, use_jit):
    torch.manual_seed(0)
    shared = Poisson()
    alone = copy.deepcopy(shared)
    shared.compiled = jetfold.jit(shared.loss) if use_jit else None
    wrapped = DistributedDataParallel(shared)
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (shared, alone)]
    for parts in (1, 3, 1, 2):  # all but a step's last part run under no_sync
        for part, x in enumerate(torch.randn(parts, 6 * ranks, 2, dtype=torch.float64), 1):
            with wrapped.no_sync() if part < parts else contextlib.nullcontext():
                wrapped(x.chunk(ranks)[rank].clone()).backward()
            alone(x).backward()
        assert_close(*([p.grad for p in model.parameters()] for model in (shared, alone)))
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


if __name__ == "__main__":
    warnings.filterwarnings("error", "jetfold.jit")
    store, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=ranks, rank=rank)
    for use_jit in (False, True):
        train(rank, ranks, use_jit)
        print(f"jit={use_jit}: equal")
    dist.destroy_process_group()
