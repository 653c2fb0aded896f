"""`jit(f)` returns what `f` returns, and leaves the state that `f` leaves."""

import collections
import contextvars
import copy
import cProfile
import dataclasses
import datetime
import functools
import gc
import itertools
import operator
import os
import pickle
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from programs import script
from replaying import recordings
from torch import nn
from torch.testing import assert_close

import jetfold
from jetfold import grad, jit, vmap

pytestmark = pytest.mark.usefixtures("compiled")
ONE = torch.ones((), dtype=torch.float64)
COUNT = 0


def seed():
    for library in (random.seed, np.random.seed, torch.manual_seed):
        library(0)


def assert_jit_changes_nothing(make, calls=6):
    """`make()` gives a function of one tensor, in the same state each time."""
    found = []
    for wrap in (lambda f: f, jit):
        seed()
        f = wrap(make())
        found.append([*(f(k * ONE) for k in range(1, calls + 1)), torch.rand(())])
    assert_close(*found)


def _on(make_state, use):
    return lambda: functools.partial(use, make_state())


def _count_globally(x):
    global COUNT
    COUNT = 0 if x is None else COUNT + 1
    return x if x is None else x * COUNT


def _count_in_a_cell():
    count = 0

    def f(x):
        nonlocal count
        count += 1
        return x * count

    return f


def _count_in_a_default():
    def f(x, seen=[]):  # noqa: B006
        seen.append(None)
        return x * len(seen)

    return f


def _count_on_a_class():
    class Counter:
        count = 0

        def __call__(self, x):
            type(self).count += 1
            return x * self.count

    return Counter()


class Annealed(nn.Module):
    step = 0

    def forward(self, x):
        self.step += 1
        return x * min(1, self.step / 4)


class Relative(nn.Module):
    first = None

    def forward(self, x):
        if self.first is None:
            self.first = x.detach().square()
        return x.square() / self.first


class Scripted(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.scales, self.step = [1.0, 2.0], step

    def forward(self, x):
        self.scales[0] += self.step
        return x * self.scales[0]


def _momentum():
    weight = nn.Parameter(torch.ones((), dtype=torch.float64))
    return weight, torch.optim.SGD([weight], 0.1, momentum=0.9)


def _adam():
    weight = nn.Parameter(torch.ones((), dtype=torch.float64))
    return weight, torch.optim.Adam([weight], 0.1)


def _step(state, x):
    weight, optimiser = state
    weight.grad = grad(lambda w: (w * x).square())(weight.detach())
    optimiser.step()
    return weight.detach().clone()


def _fall_back_on_failure(x):
    try:
        return torch.linalg.cholesky((x - 2.5).abs().sub(1).reshape(1, 1)).sum() + torch.rand(())
    except torch.linalg.LinAlgError:
        return -x


def _grow(array, x):
    array += 1
    return x * torch.from_numpy(array).sum()


STATEFUL = {
    "random": lambda: lambda x: x * random.random(),
    "random through partial": _on(lambda: functools.partial(random.random), lambda r, x: x * r()),
    "numpy.random": lambda: lambda x: x * torch.from_numpy(np.random.rand(3)).sum(),
    "a generator of NumPy's": _on(lambda: np.random.default_rng(0), lambda g, x: x * g.random()),
    "an iterator": _on(itertools.count, lambda count, x: x * next(count)),
    "its bound __next__": _on(lambda: itertools.count().__next__, lambda step, x: x * step()),
    "a generator": _on(lambda: (k for k in range(99)), lambda numbers, x: x * next(numbers)),
    "a loader": _on(
        lambda: iter(torch.utils.data.DataLoader(torch.arange(20.0), batch_size=2)),
        lambda batches, x: x * next(batches).sum(),
    ),
    "a cached generator": _on(
        lambda: functools.cache(lambda: np.random.default_rng(0)), lambda g, x: x * g().random()
    ),
    "a cached list": _on(
        lambda: functools.lru_cache(lambda: []), lambda f, x: f().append(1) or x * len(f())
    ),
    "a global": lambda: _count_globally(None) or _count_globally,
    "a cell": _count_in_a_cell,
    "a default": _count_in_a_default,
    "a class attribute": _count_on_a_class,
    "a step counter": Annealed,
    "a scripted counter": lambda: script(Scripted(1.0)),
    "a first value": Relative,
    "a queue": _on(lambda: collections.deque(range(5)), lambda q, x: q.rotate() or x * q[0]),
    "a set": _on(set, lambda seen, x: seen.add(len(seen)) or x * len(seen)),
    "an array": _on(lambda: np.zeros(2), _grow),
    "a history": _on(list, lambda history, x: history.append(x * 2) or sum(history)),
    "momentum": _on(_momentum, _step),
    "Adam": _on(_adam, _step),
    "a seed": lambda: lambda x: torch.manual_seed(0) and x * torch.rand(4),
    "a new generator": lambda: lambda x: x * torch.rand(4, generator=torch.Generator()),
    "a generator of PyTorch's": _on(torch.Generator, lambda g, x: x * torch.rand(4, generator=g)),
    "Sobol points": _on(lambda: torch.quasirandom.SobolEngine(2), lambda e, x: x * e.draw(2)),
    "a new Sobol engine": lambda: lambda x: x * torch.quasirandom.SobolEngine(2).draw(3),
    "item": lambda: lambda x: x * x.item(),
    "tolist": lambda: lambda x: x * x.tolist(),
    "a list of tensors": lambda: lambda x: torch.tensor([x, x]),
    "a legacy constructor": lambda: lambda x: torch.Tensor([x]),
    "a formatted tensor": lambda: lambda x: x * float(f"{x:.1f}"),
    "a printed tensor": lambda: lambda x: x * int(repr(x)[7]),
    "a mask": lambda: lambda x: torch.arange(9)[torch.arange(9) < x].sum(),
    "a caught error": lambda: _fall_back_on_failure,
    "bincount past its length": lambda: lambda x: torch.bincount(x.long().view(1), minlength=3),
    "poisson": lambda: lambda x: torch.poisson(x.expand(9)),
    "two computed draws": lambda: lambda x: torch.poisson(torch.bernoulli(1 / x.expand(9)) + x),
    "a mapped draw": lambda: lambda x: vmap(torch.poisson, randomness="different")(x.expand(5)),
    "rrelu": lambda: lambda x: nn.functional.rrelu(torch.arange(-4, 4) + x, training=True),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_function_with_state_behaves_as_without_jit(kind):
    assert_jit_changes_nothing(STATEFUL[kind])


@pytest.mark.parametrize(
    "read",
    [
        time.time,
        datetime.datetime.now,
        lambda: np.datetime64("now"),
        lambda: hash(object()),
        os.getpid,
        lambda: print(end=""),
        lambda: warnings.warn("careful", stacklevel=1),
        functools.partial(contextvars.ContextVar("scale").get, 1),
    ],
)
@pytest.mark.filterwarnings("ignore:careful")
def test_a_function_that_reaches_outside_python_runs_on_every_call(read):
    f = jit(lambda x: (read(), x + 1)[1])
    with recordings() as messages:
        assert [f(ONE) for _ in range(6)] == [2] * 6
    assert len(messages) == 6


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Attributed(dict):
    pass


class Sized:
    def __len__(self):
        return int(self.value)


class Forwarding:
    def __getattr__(self, name):
        return vars(self)[name.lower()]


NAME = "val"
READS = {
    "slots": (Slotted, lambda x: x.value),
    "a dict's attribute": (Attributed, lambda x: x.value),
    "a function's attribute": (lambda: lambda: None, lambda x: x.value),
    "a tensor's attribute": (lambda: torch.ones(()), lambda x: x.value),
    "a thread's attribute": (threading.local, lambda x: x.value),
    "a module of Python": (lambda: types.ModuleType("settings"), lambda x: x.value),
    "a special method": (Sized, len),
    "a computed name": (types.SimpleNamespace, lambda x: getattr(x, "value".strip())),
    "vars": (types.SimpleNamespace, lambda x: sum(vars(x).values())),
    "attrgetter": (Slotted, lambda x: operator.attrgetter("value")(x)),
    "astuple": (Slotted, lambda x: dataclasses.astuple(x)[0]),
    "__getattr__": (Forwarding, lambda x: x.VALUE),
    "a name in pieces": (types.SimpleNamespace, lambda x: getattr(x, NAME + "ue")),
    "a dotted path": (Slotted, lambda x: functools.reduce(getattr, ["eulav"[::-1]], x)),
    "a copy": (Slotted, lambda x: copy.copy(x).value),
}


@pytest.mark.parametrize("kind", READS)
def test_a_changed_attribute_is_noticed(kind):
    make, read = READS[kind]
    item = make()
    f = jit(lambda x: x * read(item))
    for item.value in (1.0, 1.0, 1.0, 2.0):
        assert f(ONE) == item.value


def test_changes_from_outside_are_noticed(tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    weights, nested, path = np.ones(2), {"a": {"b": [{"c": 1.0}]}}, tmp_path / "weight"
    extra, table = [torch.zeros(0)], {"scale": 1}
    lookup = functools.lru_cache(lambda: table["scale"])
    changes = {
        lambda: torch.tensor(weights).sum(): lambda: weights.fill(3),
        lambda: torch.as_tensor(weights).sum(): lambda: weights.fill(4),
        lambda: weights[0] * 2: lambda: weights.fill(5),
        lambda: nested["a"]["b"][0]["c"]: lambda: nested["a"]["b"][0].update(c=2.0),
        lambda: len(extra[0]): lambda: operator.setitem(extra, 0, torch.zeros(2)),
        lambda: extra[0].requires_grad: lambda: extra[0].requires_grad_(),
        lambda: extra[0].grad is None: lambda: extra[0].sum().backward(),
        lambda: extra[0].grad.sum(): lambda: setattr(extra[0], "grad", torch.zeros(2)),
        lambda: extra[0].is_leaf: lambda: operator.setitem(extra, 0, extra[0] * 2),
        lambda: path.exists(): path.touch,
        lambda: int(os.environ.get("JETFOLD_TEST", 0)): lambda: monkeypatch.setenv(
            "JETFOLD_TEST", "3"
        ),
        lambda: lookup(): lambda: (table.update(scale=2), lookup.cache_clear()),
        lambda: torch.get_float32_matmul_precision() == "high": lambda: (
            torch.set_float32_matmul_precision("high")
        ),
    }
    for read, change in changes.items():
        f = jit(lambda x, read=read: x * read())
        before = [f(ONE) for _ in range(3)][-1]
        change()
        assert before != f(ONE) == ONE * read()


def test_a_scripted_modules_attributes_are_noticed():
    module = script(nn.Sequential(Scripted(0.0)))
    f = jit(lambda x: module(x))
    with recordings() as messages:
        assert [f(ONE) for _ in range(5)] == [1] * 5
    getattr(module, "0").scales = [3.0]
    assert f(ONE) == 3 and len(messages) <= 2


def test_a_global_hook_with_state_runs_on_every_call():
    numbers, f = itertools.count(), jit(nn.Identity())
    with nn.modules.module.register_module_forward_hook(lambda _, x, y: y * next(numbers)):
        assert [f(ONE) for _ in range(4)] == [0, 1, 2, 3]
    assert f(ONE) == 1


def test_a_modules_settings_are_noticed_however_it_is_found(monkeypatch):
    settings = types.ModuleType("some_settings")
    monkeypatch.setitem(sys.modules, "some_settings", settings)
    late = jit(lambda x: x * getattr(settings, "scale", 1))
    assert late(ONE) == 1
    by_name = jit(lambda x: x * sys.modules["some_settings"].scale)
    for settings.scale in (2, 3):
        assert late(ONE) == by_name(ONE) == settings.scale


def test_modes_are_part_of_the_signature():
    f = jit(lambda: torch.zeros(1) + torch.is_inference_mode_enabled())
    with torch.no_grad():
        assert f() == 0
    with torch.inference_mode():
        assert f() == 1
    with torch.no_grad(), torch.device("meta"):
        assert f().is_meta


def test_a_mode_that_the_function_sets_is_set_on_every_call():
    f = jit(lambda: torch.set_grad_enabled(False) and None)
    for _ in range(3):
        with torch.enable_grad():
            f()
            assert not torch.is_grad_enabled()


def test_requires_grad_is_set_on_each_argument():
    def slope(x):
        x.requires_grad_()
        return torch.autograd.grad(x.square().sum(), x, create_graph=True)[0]

    f = jit(slope)
    with recordings() as messages:
        for k in range(3):
            f(x := torch.full((2,), float(k))).square().sum().backward()
            assert x.grad.tolist() == [8 * k] * 2
    assert len(messages) == 1


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x[:]], ids=["the same", "a view"])
def test_arguments_that_share_memory_only_in_a_later_call(second):
    f = jit(lambda a, b: a.mul_(2) + b)
    f(torch.ones(1), torch.ones(1))
    x = torch.ones(1)
    assert f(x, second(x)) == 4


def test_arguments_that_are_related_only_in_a_later_call():
    flux = jit(lambda u, x: torch.autograd.grad((u * x).sum(), x, create_graph=True)[0])
    x = torch.tensor([3.0], requires_grad=True)
    assert flux(torch.tensor([9.0], requires_grad=True), x) == 9
    assert flux(x.square(), x) == 27


def test_a_derivative_under_no_grad_raises():
    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin(), x, allow_unused=True)

    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        jit(slope)(ONE)


def test_a_hook_reads_the_object_of_its_own_call():
    def f(x, settings):
        y = x * 1
        y.register_hook(lambda gradient: gradient * settings.scale)
        return y

    g, x = jit(f), ONE.clone().requires_grad_()
    for scale in (2, 3):
        assert torch.autograd.grad(g(x, types.SimpleNamespace(scale=scale)), x)[0] == scale


def test_a_result_that_the_function_keeps_is_the_same_object():
    state = {"latest": None}

    def f(x):
        state["latest"] = x * 2
        return state

    g = jit(f)
    for k in range(4):
        assert g(k * ONE) is state and state["latest"] == 2 * k


def test_a_returned_argument_stays_in_the_graph_and_shares_no_memory_otherwise():
    f = jit(lambda x, y: (x.square(), x, y, y.view(1)))
    for _ in range(3):
        square, x, *copies = f(3 * ONE.clone().requires_grad_(), y := ONE.clone())
        assert torch.autograd.grad(square, x)[0] == 6
        assert len({z.data_ptr() for z in (y, *copies)}) == 3


def test_a_returned_function_has_the_tensors_of_its_own_call():
    f = jit(lambda x: functools.partial(torch.mul, x + 1))
    assert [f(k * ONE)(2) for k in range(3)] == [2, 4, 6]


def test_a_tensor_that_was_cached_before_an_interrupt_stays_usable():
    cache = []

    def f(x):
        if not cache:
            cache.append(torch.arange(1.0, 3.0))
            raise KeyboardInterrupt
        return (x * cache[0]).sum()

    with pytest.raises(KeyboardInterrupt):
        grad(f)(torch.ones(2))
    assert grad(f)(torch.ones(2)).tolist() == [1, 2]


def test_another_profiler_is_left_alone():
    f = jit(Annealed())
    with cProfile.Profile() as profile:
        assert [f(4 * ONE) for _ in range(3)] == [1, 2, 3]
    (entry,) = (x for x in profile.getstats() if x.code is Annealed.forward.__code__)
    assert entry.callcount == 3


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.compiled = nn.Parameter(torch.ones(())), jit(self.loss)

    def loss(self, x):
        return self.weight * x

    @jit
    def forward(self, x):
        return self.compiled(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_computes_with_its_own_weights(duplicate):
    model = Holder()
    model(ONE), model.compiled(ONE)
    best = duplicate(model)
    nn.init.constant_(model.weight, 5)
    assert (best(ONE), best.compiled(ONE), model(ONE)) == (1, 1, 5)
    assert duplicate(Holder.forward) is Holder.forward


def test_no_batch_or_model_is_kept_alive():
    loss, references = jit(lambda model, batch: model(batch.x).sum()), []
    for _ in range(3):
        model, batch = nn.Linear(2, 2), types.SimpleNamespace(x=torch.ones(2))
        references += map(weakref.ref, (model, model.weight, batch.x))
        loss(model, batch).backward()
    del model, batch
    gc.collect()
    assert [reference() for reference in references] == [None] * 9


def test_recording_at_every_call_is_said_once_with_its_cause():
    f = jit(Annealed())
    with pytest.warns(jetfold.RetraceWarning, match=r"changes Annealed\.step") as caught:
        for _ in range(20):
            f(ONE)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_retrace_runs_the_python_without_a_warning_and_compiles_once(compiled):
    f = jit(torch.sin, retrace=True)
    with recordings() as messages:
        for _ in range(12):
            f(ONE), jit(lambda x: x)
    assert (len(messages), len(compiled)) == (12, 1)


@pytest.mark.filterwarnings("ignore::jetfold.RetraceWarning")
def test_a_function_that_settles_late_is_replayed_again():
    state = types.SimpleNamespace(warm_up=20)

    def f(x):
        state.warm_up = max(state.warm_up - 1, 0)
        return x * state.warm_up

    g = jit(f)
    with recordings() as messages:
        assert [g(ONE) for _ in range(100)] == [max(19 - k, 0) for k in range(100)]
    assert len(messages) == 32
