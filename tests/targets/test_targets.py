"""The record of a device, and the costs that follow from it."""

import torch

import jetfold
from jetfold import _primitives as p
from jetfold._graph import Type, leaf
from jetfold._targets import target_of
from jetfold._targets.limits import budget_on


def matrix(*shape):
    return leaf(Type(shape, torch.float32, p.CPU))


def test_a_product_costs_its_call_its_entries_and_its_arithmetic():
    target = target_of(p.CPU)
    per_entry, per_call, _ = target.costs
    product = p.matmul(matrix(8, 4), matrix(4, 2))
    assert target.cost(product) == per_call + per_entry * (32 + 8 + 16) + 2 * 8 * 4 * 2


def test_a_broadcast_costs_more_in_short_rows():
    cost = target_of(p.CPU).cost
    assert cost(matrix(512, 2) * matrix(1, 2)) > cost(matrix(2, 512) * matrix(2, 1))


def test_a_gpu_prefers_fewer_launches_to_less_arithmetic():
    small, large = (p.matmul(matrix(n, 256), matrix(256, 256)) for n in (8, 64))
    gpu, cpu = target_of(torch.device("cuda:0")), target_of(p.CPU)
    assert gpu.cost(large) < 2 * gpu.cost(small)
    assert cpu.cost(large) > 2 * cpu.cost(small)


def test_a_device_without_its_own_memory_takes_the_hosts_budget(budget):
    budget(1 << 50)
    assert budget_on(p.CPU) == budget_on(torch.device("meta")) == jetfold.config.memory_budget
