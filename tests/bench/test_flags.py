"""The command's public surface: its flags, its filters and its refusals."""

import argparse
import subprocess
import sys
from pathlib import Path

import pytest

from jetfold._bench import registry
from jetfold._cli import command_parser

FLAGS = {
    "bench": {
        "files": None,
        "--list": False,
        "--model-filter": "",
        "--task-filter": "",
        "--backend-filter": "",
        "--run-slow-tasks": False,
        "--backward": False,
        "--jit": False,
        "--size": "small",
        "--num-iters": 10,
        "--num-threads": None,
        "--gpu": -2,
        "--seed": 0,
        "--profile": False,
        "--output": [],
        "--plot": None,
        "--trace": None,
    },
    "compare": {
        "--before": "before.txt",
        "--after": "after.txt",
        "--output": None,
        "--threshold": 0.1,
    },
}


def test_flags_and_defaults_are_the_published_ones():
    (commands,) = (
        a for a in command_parser()._actions if isinstance(a, argparse._SubParsersAction)
    )
    found = {
        name: {" ".join(a.option_strings) or a.dest: a.default for a in parser._actions[1:]}
        for name, parser in commands.choices.items()
    }
    assert found == FLAGS


def test_the_manual_names_every_flag():
    manual = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text()
    flags = [flag for flags in FLAGS.values() for flag in flags if flag != "files"]
    assert [flag for flag in flags if flag not in manual] == []


def test_importing_jetfold_leaves_the_benchmark_out():
    program = "import sys, jetfold; print([m for m in sys.modules if '._bench' in m])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def chosen(**filters):
    return [(c.workload.name, c.task) for c in registry.select(registry.workloads(), **filters)]


def test_a_default_run_is_the_nine_models_on_three_back_ends():
    contests = registry.select(registry.workloads())
    assert len({contest.workload.name for contest in contests}) == 9
    assert len(contests) == 39
    assert {contest.backends for contest in contests} == {("autograd", "torch.func", "jetfold")}


@pytest.mark.parametrize(
    ("filters", "backends"),
    [
        ({"jit": True}, ("autograd", "torch.func", "jetfold", "jetfold-jit")),
        ({"backend_filter": "jetfold"}, ("jetfold",)),
        ({"backend_filter": "jetfold-jit,autograd"}, ("autograd", "jetfold-jit")),
        ({"backend_filter": "autograd", "jit": True}, ("autograd", "jetfold-jit")),
    ],
)
def test_choice_of_back_ends(filters, backends):
    assert registry.select(registry.workloads(), **filters)[0].backends == backends


@pytest.mark.parametrize(
    ("text", "tasks"),
    [
        ("hessian_fwdrev", ["hessian_fwdrev"]),
        ("hessian", ["hessian"]),
        ("jvp, vjp", ["vjp", "jvp"]),
        ("vjp|hessian_fwdrev", ["vjp", "hessian", "hessian_fwdrev"]),
    ],
)
def test_an_exact_name_selects_itself_and_other_text_what_it_contains(text, tasks):
    assert [task for _, task in chosen(model_filter="ppl_simple_reg", task_filter=text)] == tasks


def test_model_filter_takes_names_and_families():
    assert chosen(model_filter="bilaplacian") == [("bilaplacian", "forward")]
    assert chosen(model_filter="sparse", backward=True) == [
        (name, "backward") for name in ("sampled_addmm", "sddmm", "spmm")
    ]


def test_slow_tasks_include_the_ones_that_pytorch_gives_up_for_deepspeech():
    assert chosen(model_filter="deepspeech") == [("deepspeech", "vjp")]
    tasks = [task for _, task in chosen(model_filter="deepspeech", slow=True)]
    assert tasks[:3] == ["vjp", "vhp", "jvp"]


def test_list_gives_the_number_of_parameters(command):
    status, out, _ = command("bench", "--list", "--model-filter", "multiheadattn,pinn_hessian_relu")
    assert status == 0
    assert [line.split()[:3] for line in out.splitlines()[1:]] == [
        ["multiheadattn", "models", "400"],
        ["pinn_hessian_relu", "operators", "1,316,355"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model-filter resnet19", "models: resnet18, fcn_resnet"),
        ("--model-filter detr,nonesuch", "unknown model 'nonesuch'"),
        ("--model-filter ,", "unknown model"),
        ("--task-filter jacobean", "vjp, vhp, jvp"),
        ("--backend-filter numpy", "autograd, torch.func"),
        ("--model-filter resnet18 --task-filter hvp", "--run-slow-tasks"),
        ("--backward", "--backward applies to"),
        ("--num-iters 0", "positive integer"),
        ("--seed 99999999999999999999", "64 bits"),
        ("--gpu 99", "no such CUDA device"),
        ("--output nowhere/x.md", "no folder nowhere"),
        ("--output .", "is a folder"),
        ("--plot x.gif", ".png"),
        ("resnet18", "--model-filter"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(command, arguments, message):
    status, out, err = command("bench", *arguments.split())
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("mine", "x = 1", "no function named `workload`"),
        ("mine", "1 / 0", "mine.py:2: ZeroDivisionError"),
        ("mine", "def workload(:", "SyntaxError"),
        ("mine", "sys.exit(3)", "mine.py:2: SystemExit"),
        ("detr", "def workload(device): ...", "the name detr is taken"),
    ],
)
def test_a_bad_workload_file_is_refused(command, workload_file, name, source, message):
    status, _, err = command("bench", workload_file(source, name))
    assert status == 2
    assert message in err
