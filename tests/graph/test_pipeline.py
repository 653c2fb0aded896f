"""The printer, the verifier and the driver of the passes."""

import re

import pytest
import torch

import jetfold
from jetfold import _primitives as p
from jetfold._graph import Node, Primitive, Type, graph_pass, leaf, pipeline
from jetfold._graph.show import show
from jetfold._graph.verify import InvalidGraph, verify

MATRIX = Type((2, 3), torch.float32, p.CPU)
PAIR = Primitive("test_pair", lambda x: [x.type, x.type], None)


def test_a_graph_prints_one_node_to_a_line(monkeypatch):
    monkeypatch.setattr(jetfold._graph.source, "line", "model.py:3")
    x = leaf(MATRIX)
    assert show([p.sum_(PAIR(x)[1], 1), x]).splitlines() == [
        "v0: float32[2, 3] = leaf()  # model.py:3",
        "v1: float32[2, 3], float32[2, 3] = test_pair(v0)",
        "v2: float32[2, 3] = part(v1, index=1)",
        "v3: float32[2] = sum(v2, dim=(1,))",
        "return v3, v0",
    ]


def reordered(x):
    node = Node(p.NEG, (x,), {}, x.type)
    node.args = (p.EXP(x),)
    return node


def with_short_rule(x):
    return Primitive("test_short", lambda x: x.type, None, axes=lambda node: [[]])(x)


BROKEN = {
    "have become": lambda x: p.swap(x),
    "no input": lambda x: x + leaf(x.type),
    "is left": lambda x: p.DETACH(x),
    "only `part`": lambda x: p.NEG(PAIR(x)),
    "dtypes differ": lambda x: p.ADD(x, p.convert(x, torch.float64)),
    "should have the type": lambda x: Node(p.SUM, (x,), {"dim": (0,)}, x.type),
    "older": reordered,
    "axis rule": with_short_rule,
}


@pytest.mark.parametrize("message", BROKEN)
def test_the_verifier_names_what_is_broken(message):
    x = leaf(MATRIX)
    verify([x], [p.EXP(x)], {p.DETACH})
    with pytest.raises(InvalidGraph, match=message):
        verify([x], [BROKEN[message](x)], {p.DETACH})


def test_a_pass_may_not_bring_back_what_an_earlier_one_removed(monkeypatch):
    monkeypatch.setattr(pipeline, "_removes", dict(pipeline._removes))

    @graph_pass()
    def fuse_pairs(outputs):
        return [p.DETACH(x) for x in outputs]

    with pytest.raises(InvalidGraph, match=r"after fuse_pairs, <detach .* is left"):
        fuse_pairs([leaf(MATRIX)])


def test_a_pass_must_be_listed():
    with pytest.raises(LookupError, match="place among the passes"):
        graph_pass()(reordered)


def test_explain_prints_the_chosen_plan_after_each_pass(budget):
    budget(1 << 16)
    weight, xs = torch.randn(3, 8), torch.randn(5000, 3)
    loss = lambda xs: jetfold.vmap(jetfold.hessian(lambda x: (x @ weight).tanh().sum()))(xs).sum()
    text = str(jetfold.explain(loss, xs, stages=True))
    graphs = re.findall(r"^# After (\w+):\n(.*?)\n\n", text, re.MULTILINE | re.DOTALL)
    names = [name for name, _ in graphs]
    assert names[0] == "trace" and names[1:] == sorted(names[1:], key=list(pipeline.PASSES).index)
    assert names.count("sink_into_loops") == 1
    assert "= jacobian(" in dict(graphs)["trace"] and "= loop(" in dict(graphs)["cut"]
    assert "# After" not in str(jetfold.explain(loss, xs))
