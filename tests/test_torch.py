"""What `_torch` assumes of PyTorch. After an upgrade, a failure here names the cause."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

import jetfold
from jetfold import _torch
from jetfold._backends.inductor import private

aten = torch.ops.aten
SOURCE = Path(_torch.__file__)


class Spy(_torch.DispatchMode):
    """Both modes at once. It notes what it sees, and lets it run."""

    def __init__(self):
        self.functions, self.ops = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.functions.append(func)
        return func(*args, **(kwargs or {}))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def recording(spy):
    return _torch.Recording(spy, spy, spy)


class Shell(_torch.Wrapper):
    refusal = classmethod(lambda cls: LookupError("no memory"))


def shell():
    return _torch.make_wrapper(Shell, (2, 3), (1, 2), 0, None, torch.float32, torch.strided, "cpu")


def test_modes_need_no_base_class_and_see_composites_whole():
    x, spy = torch.ones(2, 2, requires_grad=True), Spy()
    with recording(spy):
        assert _torch.is_tracing() and _torch.is_observed() and _torch.has_function_modes()
        assert _torch.records_plainly(spy) and not _torch.records_plainly(None)
        y = torch.matmul(x, x)
    assert (spy.functions, spy.ops, y.requires_grad) == (
        [torch.matmul],
        [aten.matmul.default],
        False,
    )
    assert not (_torch.is_tracing() or _torch.is_observed() or _torch.has_function_modes())


def test_autocast_comes_before_the_recorder_and_can_be_switched_off():
    x, spy = torch.ones(2, 2), Spy()
    assert not _torch.autocast_is_on()
    with torch.autocast("cpu"):
        assert _torch.autocast_is_on()
        with recording(spy):
            assert (x @ x).dtype == torch.bfloat16
        for context in (_torch.bare_kernels, _torch.no_autocast):
            with context():
                assert (x @ x).dtype == torch.float32


def test_suspension_hides_operations_and_ordinary_dispatch_restores_autograd():
    x, spy = torch.ones(2, requires_grad=True), Spy()
    with recording(spy):
        with _torch.Suspended():
            assert not _torch.is_tracing() and not x.sin().requires_grad
            with _torch.ordinary_dispatch():
                assert x.sin().requires_grad
        with _torch.Unobserved():
            x.cos()
    assert (spy.functions, spy.ops) == ([], [aten.cos.default])


def test_a_function_mode_can_be_pushed_alone():
    x, spy = torch.ones(2), Spy()
    with _torch.function_mode(spy):
        _torch.all_true(x > 0)
    assert spy.functions[-1] is _torch.all_true


def test_a_composite_can_be_expanded_into_the_same_mode():
    class Expanding(Spy):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if (kernel := _torch.composite_kernel(op)) is not None:
                return _torch.redispatch(self, kernel, args, kwargs or {})
            return super().__torch_dispatch__(op, types, args, kwargs)

    x, spy = torch.ones(2, 2), Expanding()
    with recording(spy):
        torch.matmul(x, x)
    assert spy.ops == [aten.mm.default]


def test_operations_describe_themselves():
    x = torch.randn(3)
    assert _torch.schema(aten.add_.Tensor).is_mutable
    assert aten.add.Tensor in _torch.sibling(aten.add_.Tensor, "add")
    assert aten.add.int not in _torch.overloads(aten.add)
    assert_close(_torch.kernel_of(aten.sin.default)(x), x.sin())
    assert_close(_torch.stock_decomposition(aten.silu.default)(x), nn.functional.silu(x))


def test_a_wrapper_has_strides_but_no_memory():
    wrapper = shell()
    assert (wrapper.stride(), _torch.intercepts_kernels(wrapper)) == ((1, 2), True)
    assert not _torch.intercepts_kernels(torch.ones(1))
    with pytest.raises(LookupError):
        wrapper.sin()
    _torch.restride(wrapper, (4, 5), (5, 1))
    assert (wrapper.shape, wrapper.stride()) == ((4, 5), (5, 1))
    with pytest.raises(RuntimeError) as caught, torch._C._DisableTorchDispatch():
        wrapper[0, 0].item()
    assert _torch.lacks_memory(caught.value)


def test_a_wrapper_can_become_an_ordinary_tensor():
    wrapper, x = shell(), torch.ones(2, requires_grad=True)
    _torch.become(wrapper, x * 3)
    wrapper.sum().backward()
    assert type(wrapper) is torch.Tensor
    assert_close(x.grad, torch.full((2,), 3.0))


def test_a_parameter_made_of_a_wrapper_is_only_marked():
    marks = []

    def f(x):
        parameter = nn.Parameter(x.detach())
        marks.extend(_torch.unmark_parameter(parameter) for _ in range(2))
        return x.sum()

    jetfold.grad(f)(torch.ones(2))
    assert marks == [True, False]


def test_versions_and_storages():
    x = torch.ones(3)
    assert _torch.storage_id(x[1:]) == _torch.storage_id(x) != _torch.storage_id(x.clone())
    x[1:].add_(1)
    _torch.count_write(x)
    assert _torch.version(x) == 2
    with torch.inference_mode():
        assert _torch.version(torch.ones(1)) == 0


class Twice(torch.autograd.Function):
    retained = None
    forward = staticmethod(lambda ctx, x: 2 * x)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        Twice.retained = _torch.graph_is_retained()
        return 2 * g


def test_custom_functions_describe_themselves():
    assert _torch.defines(Twice, "backward") and not _torch.defines(Twice, "jvp")
    assert _torch.is_once_differentiable(Twice.backward)
    assert not _torch.is_once_differentiable(Twice.forward)
    assert issubclass(_torch.DirichletDraw, torch.autograd.Function)
    for retain in (True, False):
        Twice.apply(torch.ones((), requires_grad=True)).backward(retain_graph=retain)
        assert Twice.retained is retain


def test_patches_catch_names_that_were_bound_before():
    patches, x = _torch.Patches(), torch.ones(2)
    patches.function = lambda *_: "function"
    patches.transforms = tuple(lambda *_, i=i, **__: (i, i) for i in range(4))
    apply, mapped, slope = Twice.apply, torch.vmap(torch.sin), torch.func.grad(torch.sum)
    with patches:
        assert_close((apply(x), slope(x)), (2 * x, x))
        with recording(Spy()):
            assert (apply(x), mapped(x), slope(x)) == ("function", (0, 0), 1)
            assert (torch.func.vjp(torch.sin, x), torch.func.jvp(torch.sin, x, x)) == (
                (2, 2),
                (3, 3),
            )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorchs_own_transforms_can_be_noticed():
    x, seen = torch.ones(2), []
    torch.vmap(lambda t: seen.append((_torch.is_inside_func(), _torch.is_ordinary(t))) or t)(x)
    assert seen == [(True, False)]
    assert _torch.is_ordinary(x) and not _torch.is_inside_func()
    with forward_ad.dual_level():
        assert [_torch.is_dual(t) for t in (x, forward_ad.make_dual(x, x))] == [False, True]


def test_a_batch_of_gradients_can_be_taken_apart():
    seen = []

    def hook(g):
        one = lambda given: seen.append(_torch.is_batched_grad(given[0])) or {0: 2 * given[0]}
        seen.append(_torch.is_batched_grad(g))
        return _torch.over_batched_grads(one, [g])[0]

    x = torch.ones(2, requires_grad=True)
    y = x * 1
    y.register_hook(hook)
    assert_close(
        torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)[0], 2 * torch.eye(2)
    )
    assert seen == [True, False, False]


def test_dynamo_skips_a_hidden_function_and_its_callees():
    graphs = []
    callee = lambda x: x.sin()
    hidden = _torch.hidden_from_dynamo(lambda x: callee(x))
    torch.compile(hidden, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert not graphs


def test_trees():
    leaves, spec = _torch.tree_flatten((1, {"a": [2, 3]}))
    assert _torch.tree_unflatten(leaves, spec) == _torch.tree_map(int, (1, {"a": [2, 3]}))
    assert _torch.broadcast_prefix((0, None), spec) == [0, None, None]
    assert _torch.broadcast_prefix((0, 0, 0), spec) is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_onednn_multiplies_ordinary_tensors():
    x, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    assert_close(_torch.onednn_linear(x, weight, bias), x @ weight.T + bias)


def test_the_stored_parts_of_an_uncoalesced_tensor():
    indices, values = torch.tensor([[1, 1], [0, 0]]), torch.tensor([2.0, 3.0])
    matrix = torch.sparse_coo_tensor(indices, values, (2, 2), check_invariants=True)
    assert _torch.stored_count(matrix) == 2
    assert_close((_torch.stored_indices(matrix), _torch.stored_values(matrix)), (indices, values))


def test_a_modules_tables_are_its_own():
    module = nn.Sequential(nn.BatchNorm1d(2))
    parameters, buffers, _ = (vars(module[0])[name] for name in _torch.MODULE_TABLES)
    assert parameters["weight"] is module[0].weight and "running_mean" in buffers
    assert vars(module)[_torch.MODULE_TABLES[2]]["0"] is module[0]


def test_operators_are_pure_and_a_generators_methods_are_not():
    pure = (torch.sin, torch.ones(1).add, nn.functional.gelu, torch.linalg.solve, torch.fft.fft)
    assert all(map(_torch.is_pure_call, pure))
    assert _torch.is_pure_call(torch.default_generator.manual_seed) is False
    assert _torch.is_pure_call(len) is None


@pytest.mark.parametrize("fake", [True, False])
def test_a_traced_graph_keeps_its_assertions(fake):
    def f(x):
        _torch.assert_all(x > 0, "negative")
        return x.sin()

    module = private.to_fx(f, (torch.ones(2),), fake)
    assert_close(module(torch.ones(2)), torch.ones(2).sin())
    with pytest.raises(RuntimeError, match="negative"):
        module(-torch.ones(2))


def test_inductor_compiles_a_graph_on_its_own(tmp_path):
    if private.cpp_compiler() is None:
        pytest.skip("no C++ compiler")
    x = torch.ones(2, 2)
    compiled = private.inductor_compile(private.to_fx(lambda t: (t @ t,), (x,)), [x], tmp_path)
    assert_close(compiled(x)[0], x @ x)


def test_threads_start_once_for_many_sums_beside_a_short_axis(threads, tmp_path):
    from torch._inductor.utils import run_and_get_code

    threads(2)
    x = torch.randn(500, 20, 6)
    module = private.to_fx(lambda t: (t.sin().sum(1),), (x,))
    compiled, (code,) = run_and_get_code(private.inductor_compile, module, [x], tmp_path)
    assert_close(compiled(x)[0], x.sin().sum(1))
    assert re.search(r"#pragma omp for\s+for\(int64_t x0=", code)


HOOKS = {
    name: path
    for path in sorted(SOURCE.parent.glob("*.py"))
    for name in re.findall(r"\b_C\.(_\w+)", path.read_text("utf-8"))
}


@pytest.mark.parametrize("name", sorted(HOOKS))
def test_a_missing_hook_gives_one_clear_error(name, monkeypatch):
    monkeypatch.delattr(torch._C, name)
    with pytest.raises(ImportError, match=rf"private hook that PyTorch .* lacks .*{name}"):
        runpy.run_path(str(HOOKS[name]))


def test_only_the_patches_import_pytorchs_transforms():
    paths = SOURCE.parents[1].rglob("*.py")
    assert [x.name for x in paths if "torch._functorch" in x.read_text("utf-8")] == ["patches.py"]


def test_no_other_module_reaches_into_pytorch():
    private = re.compile(r"(?<![\"\w])torch(\.(?!ops\b)\w+)*\._[a-zA-Z]|from torch\S* import _")
    others = [path for path in SOURCE.parents[1].rglob("*.py") if path.parent != SOURCE.parent]
    found = {path.name for path in others if private.search(path.read_text("utf-8"))}
    assert found == {"private.py"}  # it drives Inductor


UNTOUCHED = """
import sys, torch, torch.func

def snapshot():
    modules = [m for name, m in sys.modules.items() if name.split(".")[0] == "torch"]
    owners = modules + [x for m in modules for x in vars(m).values() if issubclass(type(x), type)]
    return {(id(o), k): v for o in owners for k, v in vars(o).items()}

def changes(before):
    after, owners = snapshot(), {owner for owner, _ in before}
    added = [k for k in after.keys() - before if k[0] in owners and type(after[k]) is classmethod]
    return added + [k for k in before if callable(before[k]) and after.get(k) is not before[k]]

before, state = snapshot(), torch.get_rng_state()
import jetfold
assert not changes(before), changes(before)
jetfold.vmap(jetfold.hessian(lambda x: x.tanh().prod()))(torch.ones(2, 3))
assert not changes(before), changes(before)
assert torch.equal(state, torch.get_rng_state())
assert not {"torch._dynamo", "torch._inductor", "sympy"} & sys.modules.keys()
"""


def test_outside_a_transform_pytorch_is_untouched_and_its_compiler_not_imported():
    finished = subprocess.run([sys.executable, "-c", UNTOUCHED], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
