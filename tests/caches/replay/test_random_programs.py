"""Random stateful functions, called with and without `jit`, between random changes from outside."""

import collections
import random
import types

import numpy as np
import pytest
import torch
from replaying import recordings
from torch.testing import assert_close

from jetfold import jit

pytestmark = [
    pytest.mark.usefixtures("compiled"),
    pytest.mark.filterwarnings("ignore::jetfold.RetraceWarning"),
]

# Each is a line of a function of `x`, with the state `s`. These leave it fit for a replay.
READS = [
    "x = x * s.number",
    "x = x + s.table['number']",
    "x = x + len(s.history)",
    "x = x + s.inner.queue[0]",
    "x = x + torch.from_numpy(s.array)",
    "x = x * float(s.array[0])",
    "x = x + s.tensor",
    "x = x + s.other",
    "x = x + s.table['tensor']",
    "x = x.sin() if s.flag else x.cos()",
    "x = x + (s.other is s.tensor)",
    "x = x + getattr(s, 'late', 0)",
    "x = x + torch.rand(2)",
    "x = x + torch.rand(2, generator=s.generator)",
    "x = x + torch.bernoulli(x.sigmoid())",
    "s.tensor.add_(1)",
    "s.other.mul_(0.5)",
    "s.tensor = x * 0.5",
    "s.table['tensor'] = s.tensor",
    "s.inner.pair = (x + 1, [x - 1])",
    "s.flag = not s.flag; x = x + s.flag; s.flag = not s.flag",
    "s.flag = True",
]
WRITES = [
    "s.number += 0.5",
    "s.table['number'] -= 1",
    "s.history.append(x + 0)",
    "s.history.clear()",
    "s.inner.queue.rotate()",
    "s.array[0] += 1",
    "s.flag = not s.flag",
    "s.late = 3",
    "s.other = s.tensor",
    "s.tensor, s.other = s.other, s.tensor",
    "s.tensor = torch.ones(2, dtype=torch.float64)",
    "s.other = s.tensor[:]",
    "s.generator.manual_seed(1)",
    "x = x + s.numpy.random()",
    "x = x + next(s.numbers)",
    "x = x + (x[0].item() > 1)",
    "torch.manual_seed(2)",
]


def new_state():
    tensor = lambda value: torch.full((2,), value, dtype=torch.float64)
    return types.SimpleNamespace(
        number=1.0,
        flag=False,
        table={"number": 2, "tensor": tensor(3.0)},
        history=[],
        inner=types.SimpleNamespace(queue=collections.deque([1, 2, 3]), pair=()),
        array=np.ones(2),
        tensor=tensor(1.0),
        other=tensor(2.0),
        generator=torch.Generator().manual_seed(0),
        numpy=np.random.default_rng(0),
        numbers=iter(range(1000)),
    )


def final(s):
    return [
        *(s.number, s.flag, s.table, s.history, list(s.inner.queue), s.inner.pair, s.array),
        *(s.tensor, s.other, s.other is s.tensor, s.generator.get_state(), s.numpy.random()),
        *(next(s.numbers), torch.get_rng_state()),
    ]


def function(lines, state):
    namespace = {"s": state, "torch": torch, "__name__": "generated"}
    exec("def f(x):\n" + "".join(f"    {line}\n" for line in lines) + "    return x + 0", namespace)
    return namespace["f"]


def history(seed, wrap):
    choose, state = random.Random(seed), new_state()
    lines = choose.choices(READS, k=4) + choose.choices(WRITES, k=seed % 3 == 0)
    choose.shuffle(lines)
    f, results = wrap(function(lines, state)), []
    torch.manual_seed(0)
    for call in range(10):
        x = torch.tensor([call, 1.0], dtype=torch.float64)
        if choose.random() < 0.3:
            function([choose.choice(WRITES)], state)(x)
        results.append(f(x))
    return results, final(state)


@pytest.mark.parametrize(
    "first", [0, 40, *(pytest.param(k, marks=pytest.mark.slow) for k in range(80, 800, 40))]
)
def test_results_state_and_stream_are_those_of_the_plain_function(first):
    with recordings() as messages:
        for seed in range(first, first + 40):
            assert_close(history(seed, jit), history(seed, lambda f: f), msg=f"seed {seed}")
    assert len(messages) < 0.6 * 40 * 10  # so replays were put to the test
