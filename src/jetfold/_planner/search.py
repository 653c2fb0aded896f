"""Choosing how the staged transforms of a graph are carried out.

The planner brings the graph into a few *forms*. In each, every point of differentiation has some
methods, and a *candidate* is the whole graph for one method at each point. For the Laplacian of a
network by 50 inputs, the candidates and their costs are about

    Taylor, stacked   1      adjoint   1.1      as written   2

Each method is first tried at every point that has it, since like passes merge. Then the best
candidate changes one point at a time. Whatever its estimate rules out is never built.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from jetfold._autodiff.staged import JACOBIAN, PULL, PUSH
from jetfold._graph import Graph, Node, Nodes, ancestors, between
from jetfold._planner import limits, wide
from jetfold._planner.candidates import Candidate, build, with_backward
from jetfold._planner.derivative import DERIVATIVE, split
from jetfold._planner.forms.directions import along_values
from jetfold._planner.forms.nesting import nest
from jetfold._planner.forms.sites import gather_sites
from jetfold._planner.forms.transforms import as_jacobians, batch_probes, batch_uses
from jetfold._planner.methods import Method
from jetfold._planner.methods.method import Declined
from jetfold._planner.problems import AS_WRITTEN, Choice, choices_of
from jetfold._planner.rows.mapping import map_derivatives
from jetfold._planner.uses.constants import Constants
from jetfold._primitives import VARIABLE
from jetfold._sparsity.planning import colour_jacobians
from jetfold._targets import target_of
from jetfold._targets.limits import device_of

_SLACK = 3
"""A method is not built if it has this many times the vectors of another."""
_MOST_CHANGES = 8
_LONE_MARGIN = 1.6
"""A whole Jacobian in the other mode comes out transposed, so that has to gain clearly."""
_UNTILED_MARGIN = 4
"""So has a method that holds very many directions at once, where another runs them in tiles."""
_ROWS_MARGIN = 1.15
"""Costs do not count that whole-batch code is tiled once mapped, so that wins a close contest."""
_DEAR_LAUNCH = 10_000_000
"""Where a launch costs this many operations, as on a GPU, taking the levels one by one may win. It
ignores symmetry, so it does more arithmetic, but it gathers nothing and needs fewer kernels."""
_FINALIST = 1.6
"""Candidates within this factor of the best are costed again with their backward pass."""


class Plan(NamedTuple):
    candidates: list[Candidate]
    """The best is first."""
    assumed: list[Node]
    """The inputs whose values it took for constants."""
    skipped: Sequence[str] = ()
    """What was not built, with the reason."""
    limits: Sequence[str] = ()
    obstacles: Sequence[str] = ()
    """Why derivatives of a whole batch could not be mapped."""


class _Form(NamedTuple):
    label: str
    outputs: Nodes
    choices: list[Choice]
    singular: bool = False

    def vectors(self) -> float:
        """For the most costly chain of nested derivatives, each by its likeliest method."""
        own: dict[Node, float] = {}
        for problem, (method, *_) in self.choices:
            own[problem.node] = own.get(problem.node, 0) + method.vectors + method.overhead
        return _nested_vectors(self.outputs, own)


def as_written(outputs: Nodes) -> list[Node]:
    return build(AS_WRITTEN, outputs, {}).outputs


def plan(
    staged: Graph,
    given: Mapping[Node, torch.Tensor] | None = None,
    *,
    backward: bool = False,
    exhaustive: bool = False,
) -> Plan:
    """`given` holds the inputs that may be taken for constants, if that gives a cheaper plan.

    `backward` says that a backward pass will follow. With `exhaustive`, no estimate is trusted.
    """
    rows = map_derivatives(staged.outputs)
    whole = _plan(staged, given, backward, exhaustive)._replace(obstacles=rows.notes)
    if rows.outputs is None:
        return whole
    mapped = _plan(Graph(staged.inputs, rows.outputs), given, backward, exhaustive)
    by_rows = [
        x._replace(
            name=f"by rows, {x.name}".removesuffix(f", {AS_WRITTEN}"),
            checked=x.checked or rows.singular,
        )
        for x in mapped.candidates
    ]
    if by_rows[0].cost > _ROWS_MARGIN * whole.candidates[0].cost:
        return whole._replace(candidates=[*whole.candidates, *by_rows])
    return mapped._replace(candidates=[*by_rows, *whole.candidates], obstacles=rows.notes)


def _plan(
    staged: Graph, given: Mapping[Node, torch.Tensor] | None, backward: bool, exhaustive: bool
) -> Plan:
    if not any(x.op is JACOBIAN for x in ancestors(staged.outputs)):
        return Plan([build(AS_WRITTEN, staged.outputs, {})], [])
    found = _searched(staged, given or {}, backward, exhaustive)
    coloured = colour_jacobians(staged.outputs, given or {}, found.candidates[0].cost)
    if coloured is None:
        return found
    # The coloured graph is an ordinary staged one, whose other transforms are planned as usual.
    inner = _searched(Graph(staged.inputs, coloured.outputs), given or {}, False, exhaustive)
    best = inner.candidates[0]
    name, checked = f"colouring ({coloured.description})", best.checked or coloured.checked
    best = best._replace(name=name, checked=checked)
    if best.cost >= found.candidates[0].cost:
        return found._replace(candidates=[*found.candidates, best])
    assumed = list(dict.fromkeys([*coloured.assumed, *inner.assumed]))
    return found._replace(candidates=[best, *found.candidates], assumed=assumed)


def _searched(
    staged: Graph, given: Mapping[Node, torch.Tensor], backward: bool, exhaustive: bool
) -> Plan:
    with limits.collecting() as met:
        forms, assumed = _forms_assuming(staged.outputs, given)
        search = _Search([x for x in staged.inputs if x.inexact] if backward else [], exhaustive)
        candidates = search.run(staged.outputs, forms)
    assumed = [] if candidates[0].name == AS_WRITTEN else assumed
    return Plan(candidates, assumed, list(search.skipped), list(met))


def _forms_assuming(
    outputs: Nodes, given: Mapping[Node, torch.Tensor]
) -> tuple[list[_Form], list[Node]]:
    assuming = Constants(given)
    forms = _forms(outputs, assuming)
    if not assuming.read:
        return forms, []
    general = _forms(outputs, Constants({}))

    def least(found: Sequence[_Form]) -> tuple[float, int]:
        """Methods with equally few vectors differ in cost, so a wider choice of them is a gain."""
        totals = (
            (
                sum(c.methods[0].vectors for c in form.choices),
                -sum(x.vectors <= c.methods[0].vectors for c in form.choices for x in c.methods),
            )
            for form in found
        )
        return min(totals, default=(float("inf"), 0))

    return (forms, list(assuming.read)) if least(forms) < least(general) else (general, [])


def _forms(staged: Nodes, constants: Constants) -> list[_Form]:
    """Those in which every point has a method."""
    outputs = batch_uses(staged)
    nested = nest(outputs, constants, eager=False)
    graphs = [("", nested.outputs, nested.singular)]
    if nested.hesitated:
        eager = nest(outputs, constants, eager=True)
        graphs.append((", all by the chain rule", eager.outputs, eager.singular))
    nodes = ancestors(outputs)
    if nested.outputs != outputs or any(x.op in (PUSH, PULL) for x in nodes):
        spelt = batch_probes(as_jacobians(outputs))
        products = nested if spelt == outputs else nest(spelt, constants, eager=False)
        if (along := along_values(products.outputs)) != products.outputs:
            graphs.append((", along values", along, products.singular))
    forms = []
    for label, graph, singular in graphs:
        gathered = gather_sites(graph)
        forms.append(_Form(label, gathered, choices_of(gathered, constants), singular))
    complete = [form for form in forms if all(choice.methods for choice in form.choices)]
    dear = target_of(device_of(outputs)).costs.per_call >= _DEAR_LAUNCH
    if (dear and nested.outputs != outputs) or not complete or complete[0] is not forms[0]:
        complete.append(_Form(", level by level", outputs, choices_of(outputs, constants)))
    return complete


def _nested_vectors(outputs: Nodes, own: Mapping[Node, float]) -> float:
    total: dict[Node, float] = {}
    for node in (x for x in ancestors(outputs) if x.op in (JACOBIAN, DERIVATIVE)):
        results, axes = split(node)
        path = between([x for x in axes if x.op is VARIABLE], results)
        inner = max((total.get(x, 1) for x in path), default=1)
        total[node] = inner * (own.get(node) or 1 + wide.directions_of(node))
    return max(total.values(), default=1)


@dataclass(eq=False)
class _Built:
    candidate: Candidate
    margin: float
    form: _Form | None = None
    methods: tuple[Method, ...] = ()

    @property
    def rank(self) -> float:
        return self.candidate.cost * self.margin


class _Search:
    def __init__(self, trained: Nodes, exhaustive: bool) -> None:
        self.trained, self.exhaustive = trained, exhaustive
        self.built: list[_Built] = []
        self.skipped: dict[str, None] = {}
        self._tried: set[tuple[int, ...]] = set()

    def run(self, staged: Nodes, forms: Sequence[_Form]) -> list[Candidate]:
        least = min((form.vectors() for form in forms), default=float("inf"))
        for form in forms:
            if self._may_win(form.label.strip(", ") or "without directions", form.vectors(), least):
                for methods in self._uniform(form):
                    self._build(form, methods)
        if not self.built or self._may_win(AS_WRITTEN, _nested_vectors(staged, {}), least):
            self.built.insert(0, _Built(build(AS_WRITTEN, staged, {}), 1))  # it wins a tie
        self._refine(self._best())
        self._best()
        return [built.candidate for built in self.built]

    def _may_win(self, name: str, vectors: float, least: float) -> bool:
        if vectors > _SLACK * least and not self.exhaustive:
            self.skipped[f"{name}: about {vectors / least:,.0f} × the vectors"] = None
            return False
        return True

    def _methods(self, choice: Choice) -> list[Method]:
        least = choice.methods[0].vectors + choice.methods[0].overhead
        return [x for x in choice.methods if self._may_win(x.name, x.vectors, least)]

    def _uniform(self, form: _Form) -> Iterator[tuple[Method, ...]]:
        options = [self._methods(choice) for choice in form.choices]
        for name in dict.fromkeys(method.name for own in options for method in own):
            yield tuple(next((x for x in own if x.name == name), own[0]) for own in options)

    def _refine(self, best: _Built) -> None:
        if best.form is None:
            return
        options = [self._methods(choice) for choice in best.form.choices]
        changes = [(k, x) for k, own in enumerate(options) for x in own if x is not best.methods[k]]
        if len(changes) > _MOST_CHANGES:
            limits.note("there are too many points of differentiation to try each on its own")
            return
        for k, method in changes:
            if best.form is not None:
                self._build(best.form, (*best.methods[:k], method, *best.methods[k + 1 :]))
                best = self._best()

    def _build(self, form: _Form, methods: tuple[Method, ...]) -> None:
        changed = [method for method in methods if method.build is not None]
        if not changed or (key := tuple(map(id, methods))) in self._tried:
            return
        self._tried.add(key)
        by_node: dict[Node, list[Method]] = {}
        for choice, method in zip(form.choices, methods, strict=True):
            by_node.setdefault(choice.problem.node, []).append(method)
        name = " + ".join(dict.fromkeys(method.name for method in changed)) + form.label
        with contextlib.suppress(Declined):
            candidate = build(name, form.outputs, by_node, form.singular)
            self.built.append(_Built(candidate, _margin(form, methods), form, methods))

    def _best(self) -> _Built:
        """It also sorts them all, with the finalists first."""
        least = min(built.rank for built in self.built)
        finalists = [built for built in self.built if built.rank <= _FINALIST * least]
        for built in finalists if self.trained and len(finalists) > 1 else ():
            if built.candidate.training is None:
                built.candidate = with_backward(built.candidate, self.trained)
        self.built.sort(key=lambda x: (x not in finalists, x.margin * x.candidate.total))
        return self.built[0]


def _margin(form: _Form, methods: Sequence[Method]) -> float:
    for (problem, _), method in zip(form.choices, methods, strict=True):
        demand = problem.demand
        if method.build is None or method.tiled:
            continue
        if problem.outermost and wide.is_wide(method.vectors, demand.path):
            return _UNTILED_MARGIN
        if problem.alone and demand.order == 1 and demand.is_whole:
            return _LONE_MARGIN
    return 1
