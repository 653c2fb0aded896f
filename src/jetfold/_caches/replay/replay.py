"""A recording that stands in for the function: it finds the inputs, runs, and leaves the state."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jetfold import _torch
from jetfold._caches.programs import prepared
from jetfold._caches.replay import places, purity
from jetfold._caches.replay.draws import Draws
from jetfold._caches.replay.reachable import Path, UnvouchedError
from jetfold._caches.replay.templates import Parts, Template, Templates
from jetfold._caches.replay.watching import Watcher
from jetfold._runtime.executable import Compiler
from jetfold._tracing.aliasing.captured import without_subclass
from jetfold._tracing.session import Session, protected, write_back
from jetfold._tracing.sparse.trees import Reader
from jetfold._tracing.tape import EXTERNAL
from jetfold._tracing.user_rules.autograd import edge_of, edges_behind
from jetfold._tracing.user_rules.rules import state_of

ROOTS = ("args", "kwargs", "f")
"""The guard's parameters. It checks them in this order, since arguments differ most often."""


class Stale:
    """What a replay gives when it cannot stand in for this call. Nothing has happened then."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


class Replay:
    def __init__(
        self, session: Session, watcher: Watcher, result: object, compiler: Compiler
    ) -> None:
        """Made before the recording's own run, while its results are still placeholders.

        Raises `UnvouchedError` if a later call could differ in a way that no guard would notice.
        """
        job, notes = session.job, session.notes
        finder = _Finder(watcher)
        positions = {value: i for i, value in enumerate(session.inputs)}
        originals = [notes.origins.get(v, x) for v, x in zip(positions, job.tensors, strict=True)]
        by_id = {id(tensor): i for i, tensor in enumerate(originals)}

        self._draws = Draws(notes.draws, job, positions) if notes.draws else None
        drawn = {id(originals[i]): i for i in (self._draws.positions if self._draws else ())}
        finder.check_generators([draw.generator for draw in notes.draws])
        self._readers = [
            (finder.require(source.matrix), Reader(source, by_id))
            for source in session.sparse_inputs
        ]
        filled = {*drawn.values(), *(i for _, reader in self._readers for i in reader.places)}
        made = set(map(id, notes.made))
        self._inputs: list[Any] = [None] * len(originals)
        self._places: list[tuple[int, int]] = []
        for value, i in positions.items():
            is_literal = id(originals[i]) in made and not job.tensors[i].requires_grad
            if is_literal or not watcher.trace.flags[value] & EXTERNAL:
                self._inputs[i] = job.tensors[i]
            elif i not in filled:
                self._places.append((i, finder.require(originals[i])))
        self._subclassed = [
            i for i, _ in self._places if type(originals[i]) not in (Tensor, nn.Parameter)
        ]

        self._targets = [finder.require(target, as_target=True) for target in session.targets]
        self._overlaps = _overlaps(session.targets, finder.objects)
        self._compared = len(finder.objects)
        self._independent = [
            (positions[x], [positions[other] for other in others])
            for x, others in notes.independent
        ]
        self._switched = finder.switched()

        templates = Templates(session, finder.find, drawn)
        self._result = templates.of(result, "its result")
        self._stores = finder.stores(templates)
        _check_escaped(session, templates)
        self._guard = finder.finish(notes.held)
        self._outputs = session.outputs
        self._tracked, self._verdicts = session.tracked, session.verdicts
        self._program = prepared(job, compiler)

    def __call__(self, args: object, kwargs: object, f: object) -> Any:
        with _torch.Unobserved():
            found = self._guard(args, kwargs, f)
            if isinstance(found, str):
                return Stale(f"{found} has changed")
            inputs = self._inputs.copy()
            for position, place in self._places:
                inputs[position] = found[place]
            targets = [found[place] for place in self._targets]
            if targets and not _overlaps(targets, found[: self._compared]) <= self._overlaps:
                return Stale("a tensor that it changes shares memory with another")
            if self._independent and self._depends(inputs):
                return Stale("it differentiates by a tensor from which another was computed")
        for place, reader in self._readers:
            if not reader(found[place], inputs):
                return Stale("a sparse tensor has another number of entries")
        if self._tracked:
            with torch.enable_grad():
                return self._run(found, inputs, targets)
        return self._run(found, inputs, targets)

    def _depends(self, inputs: Sequence[Tensor]) -> bool:
        for variable, others in self._independent:
            computed = [x.grad_fn for i in others if (x := inputs[i]) is not None and x.grad_fn]
            if computed and edge_of(inputs[variable]) in edges_behind(computed):
                return True
        return False

    def _run(self, found: Sequence[Any], inputs: list[Tensor], targets: list[Tensor]) -> Any:
        for place, flag in self._switched:
            found[place].requires_grad_(flag)
        for position in self._subclassed:
            inputs[position] = without_subclass(inputs[position])
        if self._verdicts or (self._draws and self._draws.may_raise):
            results = self._run_checked(inputs, targets)
            if results is None:
                for place, flag in self._switched:
                    found[place].requires_grad_(not flag)
                return Stale("a check of its tensors has turned out otherwise")
        else:
            results = self._run_program(inputs, targets)
        if targets:
            write_back(targets, results[self._outputs.updates])
        parts = Parts(found, inputs, results[self._outputs.escaped])
        for place, setter, key, template in self._stores:
            setter(found[place], key, template(parts))
        return self._result(parts)

    def _run_program(self, inputs: list[Tensor], targets: list[Tensor]) -> list[Tensor]:
        if self._draws is not None:
            self._draws.fill(inputs)
        return self._program(protected(inputs, targets) if targets else inputs)

    def _run_checked(self, inputs: list[Tensor], targets: list[Tensor]) -> list[Tensor] | None:
        """The function may catch the error of a check, so only a recording can tell what follows.

        Past a failed check the program runs on values that it was not made for, and may raise.
        """
        rewind = self._draws.rewinder() if self._draws else None
        with contextlib.suppress(RuntimeError, IndexError):
            results = self._run_program(inputs, targets)
            if all(x.tolist() == self._verdicts for x in results[self._outputs.checks]):
                return results
        if rewind is not None:
            rewind()
        return None


def _overlaps(targets: Sequence[Tensor], objects: Sequence[object]) -> set[tuple[int, int]]:
    """Each pair of a target and another tensor on the same memory, by their places."""
    changing = {_torch.storage_id(target): (i, target) for i, target in enumerate(targets)}
    pairs = set()
    for place, x in enumerate(objects):
        if isinstance(x, Tensor) and x.layout is torch.strided:
            index, target = changing.get(_torch.storage_id(x), (0, x))
            if target is not x:
                pairs.add((index, place))
    return pairs


def _check_escaped(session: Session, templates: Templates) -> None:
    """A traced tensor that outlives the call was put somewhere. A replay must know where."""
    rules = filter(None, map(state_of, session.job.tensors))
    captured = {id(tensor()) for state in rules for tensor in state.captures.tensors}
    alive = {id(x) for x in session.escaped} | {id(x) for x, _, _ in session.aliases}
    if alive - templates.used - captured:
        raise UnvouchedError("it keeps a tensor where that cannot be repeated")


class _Finder:
    """Completes the guard, and numbers the objects that a replay wants from it."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._crawl = watcher, watcher.crawl
        self._wanted: dict[str, int] = {}
        self.objects: list[object] = []
        """What the guard would find for the recorded call."""

    def _want(self, expression: str, item: object) -> int:
        if expression not in self._wanted:
            self._wanted[expression] = len(self._wanted)
            self.objects.append(item)
        return self._wanted[expression]

    def find(self, item: object) -> int | None:
        variable = self._crawl.variable(item)
        return None if variable is None else self._want(variable, item)

    def require(self, tensor: Tensor, as_target: bool = False) -> int:
        if (place := self.find(tensor)) is None:
            what = f"a tensor of shape {list(tensor.shape)}"
            raise UnvouchedError(f"it uses {what}, to which no path could be found")
        if as_target and tensor.requires_grad:  # PyTorch refuses some writes to a leaf
            self._crawl.require(
                self._crawl.reached[id(tensor)][1], "@.is_leaf is {}", tensor.is_leaf
            )
        return place

    def check_generators(self, generators: Sequence[torch.Generator | None]) -> None:
        reached = [x for x, _ in self._crawl.reached.values() if isinstance(x, torch.Generator)]
        known = set(map(_torch.generator_id, [*reached, torch.default_generator]))
        if any(x is not None and _torch.generator_id(x) not in known for x in generators):
            raise UnvouchedError("it makes a generator")

    def switched(self) -> list[tuple[int, bool]]:
        """The tensors whose `requires_grad` the function has set."""
        tensors = [x for x, before in self._crawl.tensors if x.requires_grad != before]
        return [(self.require(x), x.requires_grad) for x in tensors]

    def stores(self, templates: Templates) -> list[tuple[int, places.Setter, object, Template]]:
        """Putting tensors where something stood can be repeated. Any other change cannot.

        A number that changes would fail the guard of the next call anyway.
        """
        found = []
        for change in (change for held in self._crawl.places for change in held.changes()):
            if _is_dead(change.before) and _is_dead(change.value):
                continue
            if change.owner is None or purity.is_value(change.value):
                raise UnvouchedError(f"it changes {change.subject}")
            template = templates.of(change.value, change.subject)
            found.append((self._want(change.owner, None), change.setter, change.key, template))
        return found

    def finish(self, held: set[int]) -> Callable[..., tuple[Any, ...] | str]:
        crawl = self._crawl
        for key in crawl.unpinned:
            item, path = crawl.reached[key]
            if key in held:  # a hook or a rule on the tape refers to this very object
                crawl.require_same(path, item)
            elif self._watcher.takes_ids or key in self._watcher.identified:
                crawl.require(path, f"id(@) == {key}")
        variables = ", ".join(f"id({crawl.reached[key][1].expression})" for key in crawl.unpinned)
        if len(crawl.unpinned) > 1:
            condition = f"len({{{variables}}}) == {len(crawl.unpinned)}"
            crawl.writer.require(condition, "which of its objects are the same")
        for getter in self._watcher.settings:
            crawl.require(Path("", getter.__name__), "{}() == {}", getter, _setting(getter))
        for cache in crawl.caches:  # clearing a cache is the way to say that it is out of date
            crawl.require(crawl.reached[id(cache)][1], "{}(@)", _still_holds(cache))
        return crawl.writer.finish(ROOTS, list(self._wanted))


def _still_holds(cache: object) -> Callable[[object], bool]:
    """A test that an `lru_cache` has lost none of its entries."""
    kept = {id(x): x for x in places.cached(cache)}
    return lambda cache: not kept.keys() - map(id, places.cached(cache))


def _setting(getter: Callable[[], object]) -> object:
    try:
        value = getter()
    except TypeError:
        value = getter
    if not purity.is_value(value):
        raise UnvouchedError(f"it calls {getter.__name__}")
    return value


def _is_dead(item: object) -> bool:
    """Whether it is a sample that has outlived its `vmap`. Nothing can be done with one."""
    ref = vars(item).get("ref") if isinstance(item, _torch.Wrapper) else None
    return ref is not None and bool(ref.trace.flags[ref.value] & ref.trace.closed)
